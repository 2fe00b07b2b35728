"""Real ONNX files, whole, against onnxruntime."""

import numpy as np
import onnx
import pytest

import clmlc
from clmlc.testing import assert_close, relative_error
from tests.frontends.onnx.quantized_builder import float32_bytes, weight_bytes
from tests.support.onnx_builder import onnxruntime_outputs
from tests.support.real_onnx import LIMITS, load
from tests.support.sweeps import HEAVY

pytestmark = HEAVY


def compile_for(model, feeds, **options):
    shapes = {name: array.shape for name, array in feeds.items()}
    return clmlc.compile(model, shapes=shapes, **options)


def compile_and_run(model, feeds, **options):
    return compile_for(model, feeds, **options).run(feeds)


def share_of_float32(module, folder):
    """The larger of its weights on the device and its file, against the float MiniLM's weights."""
    module.save(path := folder / "model.clmlc")
    whole = float32_bytes(onnx.load(load("model")[0]))
    on_device, in_file = weight_bytes(module) / whole, path.stat().st_size / whole
    print(f"Of float32's bytes: {on_device:.3f} on the device, {in_file:.3f} in the file")
    return max(on_device, in_file)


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
def test_quantised_model_is_as_near_the_float_one_as_in_onnxruntime(precision, tmp_path):
    path, feeds = load("model_quantized")
    (exact,) = onnxruntime_outputs(onnx.load(load("model")[0]), feeds).values()
    (expected,) = onnxruntime_outputs(onnx.load(path), feeds).values()
    module = compile_for(path, feeds, precision=precision)
    (actual,) = module.run(feeds).values()
    ours, theirs = relative_error(actual, exact), relative_error(expected, exact)
    apart = relative_error(actual, expected)
    print(f"{precision}: {apart:.1e}; from float {ours:.2f}, onnxruntime {theirs:.2f}")
    # Roundings that have nothing in common leave two results √2 times their error apart.
    assert ours < 1.25 * theirs and apart < 1.25 * theirs
    assert share_of_float32(module, tmp_path) < 0.30


def test_one_last_bit_moves_onnxruntimes_own_quantised_result():
    """So no other engine can come nearer to it on every input."""
    path, feeds = load("model_quantized")
    (expected,), errors = onnxruntime_outputs(onnx.load(path), feeds).values(), []
    for seed in range(3):
        model, rng = onnx.load(path), np.random.default_rng(seed)
        for tensor in (t for t in model.graph.initializer if "LayerNorm.weight" in t.name):
            values = onnx.numpy_helper.to_array(tensor)
            nudged = np.nextafter(values, np.float32(rng.choice([-9, 9], values.shape)))
            tensor.CopyFrom(onnx.numpy_helper.from_array(nudged, tensor.name))
        errors.append(relative_error(*onnxruntime_outputs(model, feeds).values(), expected))
    print("onnxruntime against itself:", *(f"{error:.1e}" for error in errors))
    assert max(errors) > 1e-2


@pytest.mark.parametrize(("precision", "limit"), LIMITS.items())
def test_a_model_in_blocks_of_four_bits(precision, limit, tmp_path):
    tool = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    path, feeds = load("model")
    settings = tool.DefaultWeightOnlyQuantConfig(
        32, True, op_types_to_quantize=("MatMul", "Gather")
    )
    floats = onnx.version_converter.convert_version(onnx.load(path), 21)
    (quantiser := tool.MatMulNBitsQuantizer(floats, algo_config=settings)).process()
    (expected,) = onnxruntime_outputs(quantiser.model.model, feeds).values()
    module = compile_for(quantiser.model.model, feeds, precision=precision)
    (actual,) = module.run(feeds).values()
    print(f"{precision}: {relative_error(actual, expected):.1e}")
    assert_close(actual, expected, limit)
    assert share_of_float32(module, tmp_path) < 0.17
