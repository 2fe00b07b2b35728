"""Converters for the ops of dynamic quantisation, which finds a tensor's scale as it runs."""

from attrs import evolve

from clmlc.errors import ModelError
from clmlc.frontends.onnx import fused_norms, layers, recurrent
from clmlc.frontends.onnx.attention import multi_head
from clmlc.frontends.onnx.quantized.grids import (
    along,
    of_matrices,
    real,
    real_matrices,
    scale_at,
    zero_at,
)
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.graph import Node, constant, elementwise
from clmlc.ops import gather, movement, reduction
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.integer_products import Factor, exact_product
from clmlc.ops.matmul import matmul
from clmlc.ops.quantization import dequantize, quantize

_EXACT = "[Exact](onnx.md#quantised-models)"
_IN_FLOAT = "[In float](onnx.md#quantised-models)"


def _in_bytes(x: Node) -> list[Node]:
    """The steps, the scale and the zero point."""
    low = elementwise("minimum", _extreme("min", x), 0)
    span = elementwise("maximum", _extreme("max", x), 0) - low
    scale = where(elementwise("equal", span, 0), 1, span / 255)
    zero_point = quantize(-low, scale, constant(0, "uint8"))
    return [quantize(x, scale, zero_point), scale, zero_point]


def _extreme(function: str, x: Node) -> Node:
    # Row by row first, since a reduction to one value has only one work-group.
    has_rows = x.type.rank > 1 and x.type.size != x.shape[-1]
    return reduction.reduce(function, reduction.reduce(function, x, [-1]) if has_rows else x, None)


def _rounded(x: Node) -> Node:
    return dequantize(*_in_bytes(x))


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: OnnxNode) -> list[Node]:
    return _in_bytes(node[0])


@converts("MatMulInteger", remark=_EXACT)
def _matmul_integer(node: OnnxNode) -> Node:
    def factor(position: int, axis: int, summed: int) -> Factor:
        x = node[position]
        zero = of_matrices(zero_at(node, position + 2, x.dtype), x, axis, "zero point")
        return Factor(x, zero, [summed])

    return exact_product(matmul, factor(0, -2, -1), factor(1, -1, max(node[1].type.rank - 2, 0)))


@converts("ConvInteger", remark=_EXACT)
def _conv_integer(node: OnnxNode) -> Node:
    def factor(position: int, axis: int) -> Factor:
        x = node[position]
        zero = along(zero_at(node, position + 2, x.dtype), x, axis, "zero point")
        return Factor(x, zero, range(1, x.type.rank))

    def convolve(x: Node, weights: Node) -> Node:
        return layers.convolve(node, x, weights, None)

    return exact_product(convolve, factor(0, 1), factor(1, 0), node.attribute("group", 1))


def _biased(product: Node, bias: Node | None) -> Node:
    return product if bias is None else product + cast(bias, "float32")


@converts("com.microsoft.DynamicQuantizeMatMul", remark=_IN_FLOAT)
def _dynamic_quantize_matmul(node: OnnxNode) -> Node:
    node.allow_only(5)
    return _biased(matmul(_rounded(node[0]), real_matrices(node, 1, 2, 3, -1)), node.optional(4))


@converts("com.microsoft.MatMulIntegerToFloat", remark=_IN_FLOAT)
def _matmul_integer_to_float(node: OnnxNode) -> Node:
    node.allow_only(7)
    # onnxruntime's optimizer cannot always tell the two scales apart, and may swap them.
    is_swapped = node[2].type.size > 1 and node[3].type.size == 1 and node[2].type.rank == 1
    left, right = (3, 2) if is_swapped else (2, 3)
    product = matmul(real_matrices(node, 0, left, 4, -2), real_matrices(node, 1, right, 5, -1))
    return cast(_biased(product, node.optional(6)), node[2].dtype)


@converts("com.microsoft.QAttention", remark="Not `do_rotary`, or a mask of four axes")
def _attention(node: OnnxNode) -> list[Node]:
    node.allow_only(9, *multi_head.ATTRIBUTES, "do_rotary", "past_present_share_buffer")
    if node.attribute("past_present_share_buffer", 0):
        raise ModelError("It shares its cache's buffer, but has no input for the cache's length.")
    x, weights = (cast(y, node[2].dtype) for y in (real(node, 0, 3, 6), real(node, 1, 4, 7, 1)))
    inputs = [x, weights, node[2], node.optional(5), node.optional(8)]
    return multi_head.projected_attention(evolve(node, inputs=inputs))


@converts("com.microsoft.QEmbedLayerNormalization")
def _embed_layer_norm(node: OnnxNode) -> list[Node]:
    node.allow_only(18, "epsilon")
    tables = (node.optional(n) and real(node, n, n + 6, n + 11) for n in range(2, 7))
    inputs = [node[0], node.optional(1), *tables, node.optional(7)]
    return fused_norms.embedded_and_normed(evolve(node, inputs=inputs))[:2]


@converts("com.microsoft.DynamicQuantizeLSTM", remark="[Unrolled](onnx.md#control-flow)")
def _lstm(node: OnnxNode) -> list[Node]:
    x, lengths = node[0], node.optional(4)
    if lengths is not None:
        # The steps that no sequence reaches do not widen the range.
        times, longest = gather.iota(x.shape, 0, lengths.dtype), _extreme("max", lengths)
        x = where(elementwise("less", times, longest), x, 0)
    weights = _gate_weights(node, 1, 8), _gate_weights(node, 2, 10)
    inputs = [_rounded(x), *weights, *node.inputs[3:8]]
    return recurrent.unrolled(evolve(node, inputs=inputs), "LSTM", _rounded)


def _gate_weights(node: OnnxNode, position: int, scale: int) -> Node:
    """They are stored as (directions, inputs, gates), which is the transpose of an LSTM's."""
    codes = node[position]
    if codes.type.rank != 3:
        raise ModelError(f"Its weights must have three axes, not the shape {codes.shape}.")
    directions, _, gates = codes.shape

    def spread(values: Node, what: str) -> Node:
        if values.shape not in ((directions,), (directions, gates)):
            raise ModelError(
                f"Its {what}s must have the shape {(directions,)} or {(directions, gates)}, "
                f"not {values.shape}."
            )
        return movement.reshape(values, (directions, 1, -1))

    scales = spread(scale_at(node, scale), "scale")
    zeros = spread(zero_at(node, scale + 1, codes.dtype), "zero point")
    return movement.swap_last_axes(dequantize(codes, scales, zeros))
