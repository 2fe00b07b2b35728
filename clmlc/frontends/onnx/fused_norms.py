"""Converters for the norms that onnxruntime's optimizers fuse with the ops around them."""

from clmlc.errors import ModelError, unknown
from clmlc.frontends.onnx.norms import statistics
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.graph import Node, constant, elementwise
from clmlc.ops import movement
from clmlc.ops.cast_and_select import cast
from clmlc.ops.gather import iota, take
from clmlc.ops.layers import group_norm
from clmlc.ops.normalization import along_axis, normalize
from clmlc.ops.reduction import reduce

_BERT_EPSILON = 1e-12
_GATES = ("sigmoid", "silu", "swish")


@converts(
    "com.microsoft.SkipLayerNormalization",
    "com.microsoft.SkipSimplifiedLayerNormalization",
    statistics=(1, 2),
)
def _skip_layer_norm(node: OnnxNode) -> list[Node]:
    centre, epsilon = "Simplified" not in node.op_type, node.attribute("epsilon", _BERT_EPSILON)
    shift, bias = (node.optional(3), node.optional(4)) if centre else (None, node.optional(3))
    # The bias goes first, where it joins the matrix product that it came from.
    total = (node[0] if bias is None else node[0] + bias) + node[1]
    scaled = normalize(total, [-1], epsilon, centre) * node[2]
    result = scaled if shift is None else scaled + shift
    return [result, *statistics(total, [-1], epsilon, centre), total]


@converts("com.microsoft.EmbedLayerNormalization")
def _embed_layer_norm(node: OnnxNode) -> list[Node]:
    return embedded_and_normed(node)


def embedded_and_normed(node: OnnxNode) -> list[Node]:
    """Of a node with the inputs of `EmbedLayerNormalization`."""

    def embedded(table: Node, ids: Node, what: str) -> Node:
        node.guards.between(ids, 0, table.shape[0] - 1, what)
        return take(table, ids, 0)

    batch, tokens = node[0].shape
    positions = node.optional(8) or iota((tokens,), 0)
    total = embedded(node[2], node[0], "A token") + embedded(node[3], positions, "A position")
    if node.optional(1) or node.optional(4):
        total = total + embedded(node[4], node[1], "A segment")
    result = normalize(total, [-1], node.attribute("epsilon", _BERT_EPSILON)) * node[5] + node[6]
    if (mask := node.optional(7)) is None:
        return [result, movement.broadcast_to(constant(0, "int32"), [batch]), total]
    return [result, reduce("sum", cast(elementwise("equal", mask, 1), "int32"), [1]), total]


@converts("com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm")
def _group_norm(node: OnnxNode) -> list[Node]:
    axis = -1 if node.attribute("channels_last", 1) else 1
    total = movement.move_axis(node[0], axis, 1)
    if (bias := node.optional(4)) is not None:
        total = total + along_axis(bias, total, 1)
    if node.op_type == "SkipGroupNorm":
        is_per_channel = node[3].type.rank == 2
        skip = movement.move_axis(node[3], axis, 1)
        total = total + (movement.unsqueeze(skip, [2, 3]) if is_per_channel else skip)
    x = group_norm(total, node.attribute("groups"), node.attribute("epsilon", 1e-5))
    # They may be float32 in a float16 model.
    scale, shift = (along_axis(cast(node[n], x.dtype), x, 1) for n in (1, 2))
    x = x * scale + shift
    if (activation := node.attribute("activation")) not in (0, 1):
        raise ModelError(f"Its activation must be 0, or 1 for SiLU, not {activation}.")
    result = x * elementwise("sigmoid", x) if activation else x
    return [movement.move_axis(y, 1, axis) for y in (result, total)]


@converts("com.microsoft.GatedRMSNorm")
def _gated_rms_norm(node: OnnxNode) -> Node:
    if (activation := node.attribute("activation", "silu")) not in _GATES:
        raise ModelError(unknown("activation", activation, _GATES))
    rows = movement.reshape(node[0], (*node[0].shape[:-1], -1, node[1].type.size))
    scaled = normalize(rows, [-1], node.attribute("epsilon", 1e-5), centre=False) * node[1]
    gated = movement.reshape(scaled, node[0].shape) * elementwise("sigmoid", node[2])
    return gated if activation == "sigmoid" else gated * node[2]
