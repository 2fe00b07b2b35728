"""Quantised models, as onnxruntime's quantiser writes them."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import clmlc
from tests.frontends.onnx.quantized_builder import QuantizedModel
from tests.support.comparing import assert_same
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.packed_layers import bits_of_weights
from tests.support.sweeps import one_in


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.batches = iter([feeds])

    def get_next(self):
        return next(self.batches, None)


@one_in(3, "form, weights", [("QDQ", "QUInt8"), ("QOperator", "QUInt8"), ("QOperator", "QInt8")])
def test_static_quantisation_is_within_a_step(tmp_path, form, weights):
    m = Model()
    stem = m.LeakyRelu(m.conv(m.input(2, 3, 9, 7), 3, 6), alpha=0.1)
    y = m.Add(m.Mul(m.Sigmoid(m.conv(stem, 6, 6)), stem), stem)
    y = m.AveragePool(m.Concat(y, stem, axis=1), kernel_shape=[2, 2])
    y = m.Gemm(m.Flatten(m.GlobalAveragePool(y)), m.weight(7, 12), m.weight(7), transB=1)
    y = m.Softmax(m.MatMul(y, m.weight(7, 5)))
    onnx.save(onnx.shape_inference.infer_shapes(m.proto(y)), tmp_path / "float.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx",
        tmp_path / "q.onnx",
        Calibration(m.feeds),
        quant_format=quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType[weights],
    )
    model = onnx.load(tmp_path / "q.onnx")
    quantised = [n.input[0] for n in model.graph.node if n.op_type == "DequantizeLinear"]
    quantised += [n.output[0] for n in model.graph.node if n.op_type.startswith("Q")]
    made = {n.output[0] for n in model.graph.node}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in sorted(made & set(quantised)))
    assert bits_of_weights(model) == [8] * 4
    module = clmlc.compile(model)
    actual, expected = module.run(m.feeds), onnxruntime_outputs(model, m.feeds)
    assert len(expected) > 10
    for name, wanted in expected.items():
        step = 1 if wanted.dtype == np.uint8 else 1.01 / 255
        np.testing.assert_allclose(actual[name].astype(float), wanted, 0, step, err_msg=name)


@pytest.mark.parametrize("precision", ["float32", "float16_acc32", "float16"])
def test_integer_products_are_exact_at_every_precision(rng, precision):
    def bytes_(*shape, low=0):
        return rng.integers(low, 256, shape, np.uint8)

    m = Model()
    zero = m.input(value=np.uint8(3))
    image, filters = m.input(value=bytes_(1, 5, 6, 7)), m.const(bytes_(6, 5, 3, 3))
    module = m.check(
        m.MatMulInteger(
            m.input(value=bytes_(3, 203)), m.const(bytes_(203, 6)), zero, m.const(bytes_(6))
        ),
        m.MatMulInteger(m.input(value=bytes_(3, 7)), m.input(value=bytes_(7, 5))),
        # Beyond the integers that a float32 holds.
        m.MatMulInteger(m.input(value=bytes_(3, 999, low=200)), m.const(bytes_(999, 6, low=200))),
        m.ConvInteger(image, filters, zero, m.const(130, np.uint8), pads=[1, 1, 0, 2]),
        m.ConvInteger(image, m.const(bytes_(5, 1, 3, 3)), zero, group=5, pads=[1, 1, 1, 1]),
        m.ConvInteger(image, m.const(bytes_(6, 5, 1, 1)), zero),
        precision=precision,
    )
    assert {step.template for step in module.steps if "matmul" in step.ops} <= {"matmul", "matvec"}


def test_dynamic_quantisation_of_zeros_and_of_one_sign():
    m = Model()
    inputs = (m.input(3, 5), m.input(3, 5, low=2, high=3), m.input(value=np.zeros(4, "f")))
    m.check(*(y for x in inputs for y in m.DynamicQuantizeLinear(x, outputs=3)))


def test_a_choice_between_two_grids():
    m = QuantizedModel()
    sides = [(m.input(value=m.draw("uint8", 3, 5)), m.scales(), m.codes("uint8")) for _ in "ab"]
    condition, grid = m.input(value=m.rng.random((3, 1)) < 0.5), (m.scales(), m.codes("uint8"))
    m.check_import(m.own("QLinearWhere", condition, *sides[0], *sides[1], *grid))


@pytest.mark.parametrize(("form", "symmetric"), [("QOperator", False), ("QDQ", True)])
def test_files_from_the_quantiser_of_blocks(form, symmetric):
    tool = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    m = Model(opset=21)
    x = m.Gather(m.weight(19, 80), m.input(value=np.int64([[3, 18, 0]])))
    y = m.MatMul(m.Relu(m.Add(m.MatMul(x, m.weight(80, 45)), m.weight(45))), m.weight(45, 7))
    ops = ("MatMul", "Gather") if form == "QOperator" else ("MatMul",)
    settings = tool.DefaultWeightOnlyQuantConfig(
        32, symmetric, quant_format=quantization.QuantFormat[form], op_types_to_quantize=ops
    )
    quantiser = tool.MatMulNBitsQuantizer(m.proto(y), algo_config=settings)
    quantiser.process()
    model = quantiser.model.model
    assert bits_of_weights(model) == [4, 4, 4 if "Gather" in ops else None]
    assert_same(clmlc.compile(model).run(m.feeds), onnxruntime_outputs(model, m.feeds), 1e-5)


@pytest.mark.parametrize("types", [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_verify_has_an_exact_reference_for_products_of_mixed_signs(tmp_path, rng, types):
    """Left as they are, onnxruntime saturates these on CPUs without VNNI, or refuses them."""

    def draw(dtype, *shape):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    m, (left, right) = Model(), types
    rows, image = m.input(value=draw(left, 5, 63)), m.input(value=draw(left, 1, 7, 6, 5))
    matrix, filters = m.const(draw(right, 63, 6)), m.const(draw(right, 6, 7, 3, 3))
    # Powers of two, so that no rounding tips.
    scale, zero, weight_zero = m.const(1 / 64, np.float32), m.const(3, left), m.const(5, right)
    result_grid = m.const(2, np.float32), m.const(60, left)
    model = m.proto(
        m.MatMulInteger(rows, matrix),
        m.MatMulInteger(m.Identity(rows), m.input(value=draw(right, 63, 6)), zero, weight_zero),
        m.ConvInteger(image, filters, zero),
        m.QLinearMatMul(rows, scale, zero, matrix, scale, weight_zero, *result_grid),
        m.QLinearConv(image, scale, zero, filters, scale, weight_zero, *result_grid),
    )
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=100)
    result = clmlc.verify(tmp_path / "m.onnx", m.feeds, tolerance=0)
    assert result.reference == "onnxruntime" and result.ok


def test_products_of_mixed_signs_inside_a_branch(rng):
    m = Model()
    x, w = rng.integers(200, 256, (3, 9), np.uint8), rng.integers(100, 128, (9, 5), np.int8)
    product = onnx.helper.make_node("MatMulInteger", [m.input(value=x), m.const(w)], ["product"])
    result = onnx.helper.make_tensor_value_info("product", onnx.TensorProto.INT32, (3, 5))
    branch = onnx.helper.make_graph([product], "branch", [], [result])
    y = m.If(m.input(value=True), then_branch=branch, else_branch=branch)
    np.testing.assert_array_equal(onnxruntime_outputs(m.proto(y), m.feeds)[y], np.int32(x) @ w)
    m.check(y)
