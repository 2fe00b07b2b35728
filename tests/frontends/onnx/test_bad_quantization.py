"""Bad scales, zero points and block sizes are refused, by the name of their node."""

import numpy as np
import pytest

import clmlc
from clmlc.frontends import import_model
from tests.frontends.onnx.quantized_builder import QuantizedModel


def f32(value, *shape):
    return np.full(shape, value, np.float32)


def u8(*shape):
    return np.ones(shape, np.uint8)


def with_one(value, *shape):
    array = f32(0.1, *shape)
    array.flat[-1] = value
    return array


ROWS, CODES, BYTES = f32(1, 2, 40), u8(40, 6), u8(2, 40)
GRID = f32(0.1), u8()
SIZES = {"K": 40, "N": 6, "block_size": 16}
NBITS = ROWS, u8(6, 3, 8), f32(0.1, 6, 3)
TABLE = u8(6, 20), np.int32([1]), f32(0.1, 6, 3)
LSTM = f32(1, 3, 1, 5), u8(1, 5, 8), u8(1, 2, 8), *[None] * 5
BY_16 = {"axis": 0, "block_size": 16}
CASES = [
    ("DequantizeLinear", (CODES, f32(np.nan)), {}, "scale that is NaN or infinite"),
    ("DequantizeLinear", (CODES, with_one(np.inf, 6)), {}, "scale that is NaN or infinite"),
    ("DequantizeLinear", (CODES, np.int32(2)), {}, "scale must be a float, not int32"),
    ("DequantizeLinear", (CODES, f32(1, 5)), {}, r"takes one scale or 6, not .* \(5,\)"),
    ("DequantizeLinear", (CODES, f32(1, 0)), {}, r"takes one scale or 6, not .* \(0,\)"),
    ("DequantizeLinear", (CODES, f32(1, 6), u8(40)), {}, "takes one zero point or 6"),
    ("DequantizeLinear", (CODES, f32(1, 6)), {"axis": 2}, "Axis 2 is out of range"),
    ("DequantizeLinear", (CODES, f32(1), np.int8(1)), {}, "zero point is int8, but .* are uint8"),
    ("DequantizeLinear", (CODES, f32(1), np.int32(300)), {}, "zero point is int32"),
    ("DequantizeLinear", (CODES, f32(1, 3, 6)), {"axis": 0}, "need a positive block_size"),
    (
        "DequantizeLinear",
        (CODES, f32(1, 3, 6)),
        {"block_size": -16},
        "must be a positive integer, not -16",
    ),
    ("DequantizeLinear", (CODES, f32(1, 2, 6)), BY_16, r"scales of the shape \(3, 6\), not \(2, 6"),
    ("DequantizeLinear", (CODES, f32(1, 3, 6), u8(3)), BY_16, "takes zero points of the shape"),
    ("QuantizeLinear", (ROWS, f32(0)), {}, "scale that is zero or negative"),
    ("QuantizeLinear", (ROWS, with_one(-1, 40)), {}, "scale that is zero or negative"),
    ("QuantizeLinear", (ROWS, f32(np.inf)), {}, "NaN or infinite"),
    ("QuantizeLinear", (ROWS, *GRID), {"output_dtype": 3}, "zero point is uint8, but .* are int8"),
    ("QuantizeLinear", (ROWS, f32(1, 2, 4)), {"block_size": 16}, r"shape \(2, 3\), not \(2, 4\)"),
    ("QLinearMatMul", (BYTES, *GRID, CODES, *GRID, f32(0), u8()), {}, "zero or negative"),
    ("QLinearMatMul", (BYTES, *GRID, CODES, f32(1, 40), u8(), *GRID), {}, "one scale or 6"),
    ("QLinearMatMul", (BYTES, *GRID, CODES, f32(1, 40, 1), u8(), *GRID), {}, r"not fit \(1, 6\)"),
    ("QLinearConv", (u8(1, 3, 5), *GRID, u8(4, 3, 2), f32(1, 3), u8(), *GRID), {}, "scale or 4"),
    ("MatMulInteger", (BYTES, CODES, u8(), u8(5)), {}, "one zero point or 6"),
    ("MatMulInteger", (BYTES, CODES, np.int32(300)), {}, "zero point is int32"),
    ("ConvInteger", (u8(1, 3, 5), u8(4, 3, 2), u8(), u8(3)), {}, "one zero point or 4"),
    (".DynamicQuantizeMatMul", (ROWS, CODES, with_one(np.nan, 6)), {}, "NaN or infinite"),
    (".MatMulIntegerToFloat", (BYTES, CODES, f32(1), f32(1, 7)), {}, "one scale or 6"),
    (".DynamicQuantizeLSTM", (*LSTM, f32(1, 1, 7), u8(1), f32(1, 1), u8(1)), {}, r"or \(1, 8\)"),
    (
        ".MatMulNBits",
        NBITS,
        {**SIZES, "block_size": 0},
        "block_size must be a positive integer, not 0",
    ),
    (".MatMulNBits", NBITS, {**SIZES, "block_size": 16.0}, "positive integer, not 16.0"),
    (".MatMulNBits", NBITS, {**SIZES, "block_size": -16}, "a positive integer"),
    (".MatMulNBits", NBITS, {**SIZES, "block_size": 32}, r"weights of the shape \(6, 2, 16\)"),
    (".MatMulNBits", NBITS, {**SIZES, "block_size": 15}, "does not fill whole bytes"),
    (".MatMulNBits", NBITS, {**SIZES, "bits": 3}, "bits must be 2, 4 or 8, not 3"),
    (".MatMulNBits", NBITS, {**SIZES, "K": 41}, r"K is 41, but its input has the shape \(2, 40\)"),
    (".MatMulNBits", NBITS, {**SIZES, "N": 0}, "N and K must be positive"),
    (".MatMulNBits", NBITS, {**SIZES, "accuracy_level": 5}, "accuracy_level must be from 0 to 4"),
    (".MatMulNBits", NBITS, {**SIZES, "weight_prepacked": 1}, "laid out for CUDA"),
    (".MatMulNBits", (*NBITS[:2], f32(1, 17)), SIZES, r"scales of the shape \(6, 3\), not \(17,"),
    (".MatMulNBits", (*NBITS[:2], f32(1, 3, 6)), SIZES, r"scales of the shape \(6, 3\)"),
    (".MatMulNBits", (*NBITS[:2], with_one(np.nan, 18)), SIZES, "scale that is NaN"),
    (".MatMulNBits", (*NBITS, u8(6, 3)), SIZES, r"zero points of the shape \(6, 2\)"),
    (".MatMulNBits", (*NBITS, np.ones((6, 2), np.int8)), SIZES, "zero points must be uint8"),
    (".MatMulNBits", (*NBITS, with_one(np.inf, 6, 3)), SIZES, "zero point that is NaN or inf"),
    (".MatMulNBits", (*NBITS, None, np.full(40, 3, np.int32)), SIZES, "g_idx is out of range"),
    (".MatMulNBits", (*NBITS, None, np.zeros(39, np.int32)), SIZES, "g_idx must have 40 values"),
    (".MatMulNBits", (*NBITS, None, None, f32(1, 5)), SIZES, r"a bias of the shape \(6,\)"),
    (".GatherBlockQuantized", TABLE, {"block_size": 0}, "a positive integer"),
    (".GatherBlockQuantized", TABLE, {"block_size": 32}, r"scales of the shape \(6, 2\)"),
    (".GatherBlockQuantized", TABLE, {"quantize_axis": 0}, "quantize_axis must be the last"),
    (".GatherBlockQuantized", (*TABLE, u8(6, 3)), {"block_size": 16}, r"the shape \(6, 2\)"),
    (".GatherBlockQuantized", (*TABLE[:2], f32(np.nan, 6, 1)), {}, "scale that is NaN"),
    (".GatherBlockQuantized", (np.int8(TABLE[0]), *TABLE[1:]), {}, "Its table is int8"),
]


@pytest.mark.parametrize(("op", "inputs", "attributes", "message"), CASES)
def test_refusals(op, inputs, attributes, message):
    """An op whose name starts with a dot is onnxruntime's."""
    m = QuantizedModel(opset=21)
    names = ["" if value is None else m.const(value) for value in inputs]
    names[0] = m.input(value=inputs[0]) if op == "QuantizeLinear" else names[0]
    domain = {"domain": "com.microsoft"} if op.startswith(".") else {}
    y = getattr(m, op.lstrip("."))(*names, name="culprit", **domain, **attributes)
    with pytest.raises(clmlc.ModelError, match=f"{message}.*Nodes: 'culprit'"):
        import_model(m.proto(y))


def test_packed_weights_that_are_an_input_must_be_frozen():
    m = QuantizedModel()
    x, weights = m.input(2, 40), m.input(value=m.draw("uint8", 6, 3, 8))
    y = m.own("MatMulNBits", x, weights, m.scales(6, 3), **SIZES)
    m.check_refusal(y, r"Freeze \['x1'\] with params=")
    assert import_model(m.proto(y), params={weights: m.feeds[weights]}).outputs[y].shape == (2, 6)


def test_a_weight_may_have_a_scale_of_zero_or_a_negative_one():
    m = QuantizedModel()
    weights = m.DequantizeLinear(m.codes("int8", 9, 3), m.const([0, -0.1, 0.2], "f"))
    m.check_import(m.MatMul(m.input(2, 9), weights))
