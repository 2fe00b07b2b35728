"""Converters for quantised ops. Integers are what is stored; most arithmetic is in float."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from clmlc.errors import ModelError
from clmlc.frontends.onnx import layers
from clmlc.frontends.onnx.reading import dtype_of
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.frontends.onnx.stand_ins import NARROW_INTEGERS, stand_in
from clmlc.graph import Node, constant, elementwise
from clmlc.graph.type_rules import normalize_axis
from clmlc.ops import gather, movement, reduction
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.matmul import matmul
from clmlc.ops.quantization import dequantize, quantize

_WIDEST_BYTE = 255
_LARGEST_EXACT_FLOAT = 2**24
_IN_FLOAT = "[In float](onnx.md#quantised-models)"
_EXACT = "[Exact](onnx.md#quantised-models)"


def _note_float(node: OnnxNode) -> None:
    node.note(
        "The model is quantised, but clmlc computes in float between a dequantise and a quantise, "
        "and inside QLinear ops. Each result is within a step of the integer one."
    )


def _spread(values: Node, x: Node, axis: int, block: int = 0) -> Node:
    """Scales or zero points of a tensor, an axis or blocks, shaped to broadcast against `x`."""
    if values.type.size == 1:
        return movement.reshape(values, ())
    axis = normalize_axis(axis, x.type.rank)
    if block:
        return gather.take(values, gather.iota(x.shape[axis : axis + 1], 0) / block, axis)
    if values.type.rank > 1:
        return values
    return movement.reshape(values, (x.shape[axis], *(1,) * (x.type.rank - axis - 1)))


def _parameters(node: OnnxNode, x: Node, first: int, dtype: str, axis: int) -> list[Node]:
    """The scale at input `first`, and the zero point after it."""
    pair = (node[first], node.optional(first + 1) or constant(np.zeros((), dtype)))
    return [_spread(values, x, axis, node.attribute("block_size", 0)) for values in pair]


def real(node: OnnxNode, position: int, axis: int = 1) -> Node:
    """A quantised input in float32. Its scale and zero point follow it."""
    _note_float(node)
    x = node[position]
    scale, zero_point = _parameters(node, x, position + 1, x.dtype, axis)
    return dequantize(x, cast(scale, "float32"), zero_point)


def requantized(node: OnnxNode, result: Node, position: int, dtype: str) -> Node:
    return quantize(result, *_parameters(node, result, position, dtype, 1))


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear", remark="To integers of 2 to 16 bits")
def _quantize(node: OnnxNode) -> Node:
    dtype = dtype_of(node.attribute("output_dtype", 0) or 2)
    scale, zero_point = _parameters(node, node[0], 1, dtype, node.attribute("axis", 1))
    if (dtype := zero_point.dtype) not in NARROW_INTEGERS:
        return quantize(node[0], scale, zero_point)
    low, high = NARROW_INTEGERS[dtype]
    steps = quantize(node[0], scale, cast(zero_point, stand_in(dtype)))
    return cast(elementwise("minimum", elementwise("maximum", steps, low), high), dtype)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear", remark=_IN_FLOAT)
def _dequantize(node: OnnxNode) -> Node:
    element_type = node.attribute("output_dtype", 0)
    values = real(node, 0, node.attribute("axis", 1))
    return cast(values, dtype_of(element_type) if element_type else node[1].dtype)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: OnnxNode) -> list[Node]:
    x = node[0]
    low = elementwise("minimum", _extreme("min", x), 0)
    span = elementwise("maximum", _extreme("max", x), 0) - low
    scale = where(elementwise("equal", span, 0), 1, span / 255)
    zero_point = quantize(-low, scale, constant(0, "uint8"))
    return [quantize(x, scale, zero_point), scale, zero_point]


def _extreme(function: str, x: Node) -> Node:
    # Row by row first, since a reduction to one value has only one work-group.
    rows = reduction.reduce(function, x, [-1]) if x.type.rank > 1 else x
    return reduction.reduce(function, rows, None)


def _centred(node: OnnxNode, position: int, axis: int, dtype: str) -> Node:
    x, zero_point = cast(node[position], dtype), node.optional(position + 2)
    return x - cast(_spread(zero_point, x, axis), dtype) if zero_point else x


def _integer_product(
    node: OnnxNode, axes: tuple[int, int], summed: Sequence[int], product: Callable[..., Node]
) -> Node:
    """In the fast float kernels, if float32 holds every partial sum exactly; else in int32.

    `axes` are those of the zero points, and `summed` the weights' axes that the product removes.
    """
    weights = _centred(node, 1, axes[1], "int16")
    if not node.context.is_static(weights):
        heaviest = _WIDEST_BYTE * math.prod(node[1].shape[axis] for axis in summed)
    else:
        heaviest = (
            np.abs(node.context.evaluate_once(weights)).sum(tuple(summed), np.int64).max(initial=0)
        )
    dtype = "float32" if heaviest * _WIDEST_BYTE <= _LARGEST_EXACT_FLOAT else "int32"
    result = product(*(_centred(node, n, axis, dtype) for n, axis in enumerate(axes)))
    return cast(elementwise("round", result), "int32") if dtype == "float32" else result


@converts("MatMulInteger", remark=_EXACT)
def _matmul_integer(node: OnnxNode) -> Node:
    return _integer_product(node, (-2, -1), [max(node[1].type.rank - 2, 0)], matmul)


@converts("ConvInteger", remark=_EXACT)
def _conv_integer(node: OnnxNode) -> Node:
    if node.attribute("group", 1) == 1 and math.prod(node[1].shape[2:]) > 1:
        # In float, such a filter may get Winograd's transform, which rounds.
        x, weights = _centred(node, 0, 1, "int32"), _centred(node, 1, 0, "int32")
        return layers.convolve(node, x, weights, None)
    summed = range(1, node[1].type.rank)
    return _integer_product(node, (1, 0), summed, lambda x, w: layers.convolve(node, x, w, None))


@converts("QLinearMatMul", remark=_IN_FLOAT)
def _qlinear_matmul(node: OnnxNode) -> Node:
    return requantized(node, matmul(real(node, 0, -2), real(node, 3, -1)), 6, node[0].dtype)


def _real_bias(node: OnnxNode, position: int) -> Node | None:
    bias = node.optional(position)
    return bias and cast(bias, "float32") * movement.reshape(node[1] * node[4], [-1])


@converts("QLinearConv", remark=_IN_FLOAT)
def _qlinear_conv(node: OnnxNode) -> Node:
    result = layers.convolve(node, real(node, 0), real(node, 3, 0), _real_bias(node, 8))
    return requantized(node, result, 6, node[0].dtype)


@converts("com.microsoft.QGemm", remark=_IN_FLOAT)
def _qgemm(node: OnnxNode) -> Node:
    left, right = real(node, 0), real(node, 3, 0 if node.attribute("transB", 0) else 1)
    product = matmul(
        movement.transpose(left) if node.attribute("transA", 0) else left,
        movement.transpose(right) if node.attribute("transB", 0) else right,
    )
    bias = _real_bias(node, 6)
    result = (product + bias if bias else product) * node.attribute("alpha", 1.0)
    return requantized(node, result, 7, node[0].dtype) if node.optional(7) else result


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul", remark=_IN_FLOAT)
def _qlinear_binary(node: OnnxNode) -> Node:
    function = "add" if node.op_type == "QLinearAdd" else "multiply"
    return requantized(node, elementwise(function, real(node, 0), real(node, 3)), 6, node[0].dtype)


@converts("com.microsoft.QLinearConcat", remark=_IN_FLOAT)
def _qlinear_concat(node: OnnxNode) -> Node:
    parts = [real(node, position) for position in range(2, len(node.inputs), 3)]
    return requantized(node, movement.concatenate(parts, node.attribute("axis")), 0, node[2].dtype)


_UNARY: dict[str, Callable[[OnnxNode, Node], Node]] = {
    "QLinearSigmoid": lambda _, x: elementwise("sigmoid", x),
    "QLinearLeakyRelu": lambda node, x: elementwise(
        "leaky_relu", x, parameters=(node.attribute("alpha", 0.01),)
    ),
    "QLinearAveragePool": lambda node, x: layers.pool_op(node, "avg")(x),
    "QLinearGlobalAveragePool": lambda _, x: reduction.reduce(
        "mean", x, range(2, x.type.rank), keepdims=True
    ),
}


@converts(*(f"com.microsoft.{name}" for name in _UNARY), remark=_IN_FLOAT)
def _qlinear_unary(node: OnnxNode) -> Node:
    if node.attribute("channels_last", 0):
        raise ModelError("channels_last is not supported. Use the model before ORT optimised it.")
    return requantized(node, _UNARY[node.op_type](node, real(node, 0)), 3, node[0].dtype)


@converts("com.microsoft.QLinearSoftmax", remark=_IN_FLOAT)
def _qlinear_softmax(node: OnnxNode) -> Node:
    x, axis = real(node, 0), node.attribute("axis", -1)
    rows, axis = (movement.flatten(x, axis), 1) if node.attribute("opset") < 13 else (x, axis)
    result = movement.reshape(reduction.softmax(rows, axis), x.shape)
    return requantized(node, result, 3, node[0].dtype)
