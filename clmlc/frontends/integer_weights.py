"""Finds the weights that a model spells as 8-bit integers, such as `(w.float() - zero) * scale`.

Only the cast and the subtraction are restated. Folding takes the scale and any moves from there.
"""

from clmlc.graph import Function, Node, constant, post_order
from clmlc.graph.quantized import CODE_TYPES
from clmlc.graph.rewriting import adopt
from clmlc.ops.cast_and_select import Cast, cast
from clmlc.ops.convolution import Filter
from clmlc.ops.matmul import MatMul
from clmlc.ops.movement import Reshape, Take, reshape
from clmlc.ops.quantization import dequantize_blocks
from clmlc.ops.statics import Statics

_WIDER = ("int16", "int32", "int64", "float32")


def with_quantised_weights(function: Function) -> Function:
    is_static = Statics().is_static
    layers = (node for node in function.nodes() if isinstance(node.op, Filter | MatMul | Take))
    weights = [arg for layer in layers for arg in layer.args if is_static(arg)]
    found = {
        node: _dequantized(node, *parts)
        for node in post_order(weights)
        if node.dtype == "float32" and node.type.size > 1 and (parts := _codes_and_zeros(node))
    }
    return function.substituted(found) if found else function


def _codes_and_zeros(node: Node) -> tuple[Node, Node | None] | None:
    """Such that it is their difference."""
    while isinstance(node.op, Cast) and node.dtype in _WIDER and not node.args[0].type.is_float:
        node = node.args[0]
    if node.dtype in CODE_TYPES:
        return node, None
    is_reshape = isinstance(node.op, Reshape)
    if node.dtype not in _WIDER or not (is_reshape or node.op.name == "subtract"):
        return None
    if not (inner := _codes_and_zeros(node.args[0])) or inner[1]:
        return None
    if is_reshape:
        return reshape(inner[0], node.shape), None
    zeros = node.args[1]
    return (
        (inner[0], zeros) if 2 * zeros.type.size <= inner[0].type.size == node.type.size else None
    )


def _dequantized(node: Node, codes: Node, zeros: Node | None) -> Node:
    zeros = cast(zeros, "float32") if zeros else constant(0, "float32")
    grid = (1,) * (node.type.rank - zeros.type.rank) + zeros.shape
    blocks = [extent // count for extent, count in zip(node.shape, grid, strict=True)]
    one = constant(1, "float32")
    result = dequantize_blocks(reshape(codes, node.shape), one, reshape(zeros, grid), blocks)
    adopt(result, node.name, node.origins, lambda operand: bool(operand.name))
    return result
