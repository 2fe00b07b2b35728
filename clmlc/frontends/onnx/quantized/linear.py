"""Converters for QuantizeLinear, DequantizeLinear, and the QLinear ops, which lie between them."""

from collections.abc import Callable

from clmlc.errors import ModelError
from clmlc.frontends.onnx import layers
from clmlc.frontends.onnx.quantized import grids
from clmlc.frontends.onnx.quantized.grids import Grid, real_matrices, requantized, scale_at, zero_at
from clmlc.frontends.onnx.reading import dtype_of
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.graph import Node, elementwise
from clmlc.ops import movement, reduction
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.matmul import matmul

_IN_FLOAT = "[In float](onnx.md#quantised-models)"


def real(node: OnnxNode, position: int, axis: int = 1) -> Node:
    """A quantised input in float32. Its scale and zero point follow it."""
    return grids.real(node, position, position + 1, position + 2, axis)


def _grid(node: OnnxNode, scale: Node, dtype: str) -> Grid:
    axis, block = node.attribute("axis", 1), node.attribute("block_size", 0)
    if scale.type.rank > 1 and scale.type.size > 1 and not block:
        raise ModelError(f"Its scales of the shape {scale.shape} need a positive block_size.")
    return grids.grid_for(node[0], scale, zero_at(node, 2, dtype), axis, block)


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear", remark="To integers of 2 to 16 bits")
def _quantize(node: OnnxNode) -> Node:
    stated, zero = node.attribute("output_dtype", 0), node.optional(2)
    dtype = dtype_of(stated) if stated else zero.dtype if zero else "uint8"
    # The scale of a weight's dead channel is 0.
    scale = scale_at(node, 1, divides=not node.context.is_static(node[0]))
    return _grid(node, scale, dtype).steps(node[0])


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear", remark=_IN_FLOAT)
def _dequantize(node: OnnxNode) -> Node:
    element_type = node.attribute("output_dtype", 0)
    values = _grid(node, scale_at(node, 1), node[0].dtype).real(node[0])
    return cast(values, dtype_of(element_type) if element_type else node[1].dtype)


@converts("QLinearMatMul", remark=_IN_FLOAT)
def _qlinear_matmul(node: OnnxNode) -> Node:
    product = matmul(real_matrices(node, 0, 1, 2, -2), real_matrices(node, 3, 4, 5, -1))
    scale = grids.of_matrices(scale_at(node, 6, divides=True), product, -2, "scale")
    return Grid(scale, grids.of_matrices(node[7], product, -2, "zero point")).steps(product)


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


@converts("com.microsoft.QLinearWhere", remark=_IN_FLOAT)
def _qlinear_where(node: OnnxNode) -> Node:
    return requantized(node, where(node[0], real(node, 1), real(node, 4)), 7, node[1].dtype)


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
