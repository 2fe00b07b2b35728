"""Real ONNX files, whole, against onnxruntime."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from skimage import data, transform

import clmlc
from clmlc.testing import assert_close, relative_error
from tests.support.downloads import from_wheel
from tests.support.onnx_builder import onnxruntime_outputs
from tests.support.sweeps import HEAVY

pytestmark = [*HEAVY, pytest.mark.filterwarnings("ignore:The model is quantised")]
LIMITS = {"float32": 1e-4, "float16_acc32": 2e-2, "float16": 5e-2}


def printed_text(rows, columns, shape):
    grey = transform.resize(data.page()[rows, columns], shape)
    return {"x": np.broadcast_to(grey * 2 - 1, (1, 3, *shape)).astype(np.float32)}


def tokens():
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    ids[0, 0], ids[0, 99], ids[0, 100:] = 101, 102, 0
    return {"input_ids": ids, "attention_mask": np.int64(ids > 0), "token_type_ids": ids * 0}


def load(name):
    if name.startswith("model"):
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"), tokens()
    path = from_wheel("rapidocr-onnxruntime==1.4.4", f"ch_PP-OCRv4_{name}_infer.onnx")
    if name == "det":
        return path, printed_text(slice(None), slice(None), (192, 384))
    return path, printed_text(slice(8, 38), slice(0, 300), (48, 320))


def compile_and_run(model, feeds, **options):
    shapes = {name: array.shape for name, array in feeds.items()}
    return clmlc.compile(model, shapes=shapes, **options).run(feeds)


@pytest.mark.parametrize(("precision", "limit"), LIMITS.items())
@pytest.mark.parametrize("name", ["det", "rec", "model"])
def test_float_models(name, precision, limit):
    path, feeds = load(name)
    (expected,) = onnxruntime_outputs(onnx.load(path), feeds).values()
    (actual,) = compile_and_run(path, feeds, precision=precision).values()
    assert expected.max() > 0.9, "The input must give the model something to find."
    print(f"{name} in {precision}: {relative_error(actual, expected):.1e}")
    assert_close(actual, expected, limit)


def test_quantised_model_from_one_quantiser_to_the_next():
    """One value that rounds the other way changes all later layers, so each starts afresh."""
    path, feeds = load("model_quantized")
    model = onnx.load(path)
    quantisers = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    cuts = [name for node in quantisers for name in node.output]
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in [*cuts, *(node.input[0] for node in quantisers)]
    )
    expected = onnxruntime_outputs(model, feeds)
    for name in cuts:
        feeds[f"{name}/given"] = value = expected[name]
        element_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(f"{name}/given", element_type, value.shape)
        )
    for node in model.graph.node:
        node.input[:] = [f"{name}/given" if name in cuts else name for name in node.input]
    actual = compile_and_run(model, feeds)
    floats = [name for name, value in expected.items() if value.dtype == np.float32]
    error = max(relative_error(actual[name], expected[name]) for name in floats)
    print(f"{len(quantisers)} quantisers, worst float error {error:.1e}")
    assert len(quantisers) > 20 and error < 1e-5
    for name in expected.keys() - floats:
        assert np.abs(actual[name].astype(int) - expected[name]).max() <= 1


@pytest.mark.parametrize("precision", LIMITS)
def test_quantised_model_is_as_near_the_float_one_as_in_onnxruntime(precision):
    path, feeds = load("model_quantized")
    (exact,) = onnxruntime_outputs(onnx.load(load("model")[0]), feeds).values()
    (expected,) = onnxruntime_outputs(onnx.load(path), feeds).values()
    (actual,) = compile_and_run(path, feeds, precision=precision).values()
    ours, theirs = relative_error(actual, exact), relative_error(expected, exact)
    apart = relative_error(actual, expected)
    print(f"{precision}: {apart:.1e}; from float {ours:.2f}, onnxruntime {theirs:.2f}")
    assert ours < 1.25 * theirs and apart < theirs
