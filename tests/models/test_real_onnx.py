"""Real ONNX files, whole, against onnxruntime."""

import numpy as np
import onnx
import pytest

import clmlc
from clmlc.testing import assert_close, relative_error
from tests.support.onnx_builder import onnxruntime_outputs
from tests.support.real_onnx import LIMITS, load
from tests.support.sweeps import HEAVY

pytestmark = [*HEAVY, pytest.mark.filterwarnings("ignore:The model is quantised")]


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
