"""Converters for the activations and products that onnxruntime's optimizers fuse."""

from attrs import evolve

from clmlc.errors import ModelError
from clmlc.frontends.onnx.layers import convolve
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.graph import Node, elementwise
from clmlc.ops import movement
from clmlc.ops.matmul import matmul

_GELUS = {"BiasGelu": "gelu", "FastGelu": "gelu_tanh", "Gelu": "gelu"}
BROADCASTING = tuple(f"com.microsoft.{name}" for name in (*_GELUS, "BiasAdd", "QuickGelu"))


def _biased(x: Node, bias: Node | None) -> Node:
    return x if bias is None else x + bias


@converts(*(f"com.microsoft.{name}" for name in _GELUS))
def _gelu(node: OnnxNode) -> Node:
    return elementwise(_GELUS[node.op_type], _biased(node[0], node.optional(1)))


@converts("com.microsoft.QuickGelu")
def _quick_gelu(node: OnnxNode) -> Node:
    return node[0] * elementwise("sigmoid", node[0] * node.attribute("alpha", 1.702))


@converts("com.microsoft.BiasSplitGelu")
def _bias_split_gelu(node: OnnxNode) -> Node:
    values, gates = movement.split(node[0] + node[1], [node[0].shape[-1] // 2] * 2, -1)
    return values * elementwise("gelu", gates)


@converts("com.microsoft.BiasAdd")
def _bias_add(node: OnnxNode) -> Node:
    return node[0] + node[1] + node[2]


@converts("com.microsoft.GemmFastGelu")
def _gemm_fast_gelu(node: OnnxNode) -> Node:
    return elementwise("gelu_tanh", _biased(matmul(node[0], node[1]), node.optional(2)))


@converts("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_matmul(node: OnnxNode) -> Node:
    def operand(x: Node, side: str) -> Node:
        if node.attribute(f"transBatch{side}", 0):
            if x.type.rank < 3 or node[0].type.rank != node[1].type.rank:
                raise ModelError(f"Its transBatch{side} needs inputs of one rank, 3 or more.")
            x = movement.move_axis(x, 0, -2)
        swaps = node.attribute(f"trans{side}", 0) and x.type.rank > 1
        return movement.swap_last_axes(x) if swaps else x

    product, alpha = (
        matmul(operand(node[0], "A"), operand(node[1], "B")),
        node.attribute("alpha", 1),
    )
    return product if alpha == 1 else product * alpha


@converts("com.microsoft.NhwcConv")
def _nhwc_conv(node: OnnxNode) -> Node:
    x, weight = (movement.move_axis(node[n], -1, 1) for n in (0, 1))
    # Automatic padding goes by the node's first input.
    result = convolve(evolve(node, inputs=[x]), x, weight, node.optional(2))
    return movement.move_axis(result, 1, -1)
