"""Converters for rotary embeddings and relative position biases."""

import math

import numpy as np

from clmlc.errors import ModelError
from clmlc.frontends.onnx.attention.heads import merge_heads, split_heads
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.graph import Node, constant
from clmlc.graph.interpreter import check_table_size
from clmlc.ops import movement
from clmlc.ops.cast_and_select import where
from clmlc.ops.gather import iota, take
from clmlc.ops.rotary import rotate

_ROTARY_ATTRIBUTES = (
    "interleaved", "is_packed_batching", "num_heads", "rotary_embedding_dim", "scale",
)  # fmt: skip
_NOT_PACKED = "Not `is_packed_batching`"


def angles_at(positions: Node, *tables: Node) -> list[Node]:
    """For positions of (batch, tokens), the tables' rows as (batch, 1, tokens, angles)."""
    if any(table.type.rank != 2 for table in tables):
        raise ModelError("Its cosines and sines must be tables of (positions, angles).")
    return [movement.unsqueeze(take(table, positions, 0), [1]) for table in tables]


def _checked_angles(node: OnnxNode, positions: Node, cos: Node, sin: Node) -> list[Node]:
    expected = (node[0].shape[0], node[0].shape[-2])
    if positions.shape not in (expected, (1, expected[1])):
        raise ModelError(f"Its positions must be of shape {expected}, not {positions.shape}.")
    node.guards.between(positions, 0, cos.shape[0] - 1, "A position")
    return angles_at(positions, cos, sin)


def _rotated(node: OnnxNode, cos: Node, sin: Node) -> Node:
    if node.attribute("is_packed_batching", 0):
        raise ModelError("It has is_packed_batching. Export the model with padded batches.")
    x, width = node[0], node.attribute("rotary_embedding_dim", 0)
    if x.type.rank != 4:
        given = node.attribute("num_heads") if width else node.attribute("num_heads", 0)
        x = split_heads(x, given or x.shape[-1] // (2 * cos.shape[-1]))
    width = width or x.shape[-1]
    if width != 2 * cos.shape[-1]:
        raise ModelError(f"It cannot turn {width} features by {cos.shape[-1]} angles.")
    turned = rotate(x, cos, sin, node.attribute("interleaved", 0))
    return turned if node[0].type.rank == 4 else merge_heads(turned)


@converts("RotaryEmbedding", inlined_for_lengths=True)
def _rotary(node: OnnxNode) -> Node:
    if (positions := node.optional(3)) is None:
        return _rotated(node, *(movement.unsqueeze(node[n], [1]) for n in (1, 2)))
    return _rotated(node, *_checked_angles(node, positions, node[1], node[2]))


@converts("com.microsoft.RotaryEmbedding", remark=_NOT_PACKED)
def _onnxruntime_rotary(node: OnnxNode) -> Node:
    """onnxruntime ignores its `scale`."""
    node.allow_only(4, *_ROTARY_ATTRIBUTES)
    positions, tokens = node[1], node[0].shape[-2]
    if positions.shape in ((), (1,)):
        positions = movement.reshape(positions, (1, 1)) + iota((tokens,), 0, positions.dtype)
    return _rotated(node, *_checked_angles(node, positions, node[2], node[3]))


@converts("com.microsoft.MRotaryEmbedding", remark=_NOT_PACKED)
def _multimodal_rotary(node: OnnxNode) -> Node:
    """Each angle goes by one of three positions: in time, down or across."""
    node.allow_only(4, *_ROTARY_ATTRIBUTES, "mrope_layout", "mrope_section")
    sections, angles = node.attribute("mrope_section"), node[2].shape[-1]
    if node[1].shape[0] != 3 or len(sections) != 3 or min(sections) < 0 or sum(sections) != angles:
        raise ModelError(f"It needs three positions, and three sections of its {angles} angles.")
    axis_of = np.zeros(angles, int)
    for axis in (1, 2):
        in_turns = slice(axis, 3 * sections[axis], 3)
        in_blocks = slice(sum(sections[:axis]), sum(sections[: axis + 1]))
        axis_of[{0: in_blocks, 1: in_turns}[node.attribute("mrope_layout", 0)]] = axis
    by_axis = (
        _checked_angles(node, movement.pick(node[1], 0, n), node[2], node[3]) for n in range(3)
    )
    is_down, is_across, scale = (
        constant(axis_of == 1),
        constant(axis_of == 2),
        node.attribute("scale", 1.0),
    )
    cos, sin = (
        where(is_down, down, where(is_across, across, time)) * scale
        for time, down, across in zip(*by_axis, strict=True)
    )
    return _rotated(node, cos, sin)


@converts("com.microsoft.RelativePositionBias")
def _relative_position_bias(node: OnnxNode) -> Node:
    """T5's: a bucket for each near distance, and then buckets that widen up to `max_distance`."""
    node.require_constants(1, 2)
    (buckets, heads), (queries, keys) = node[0].shape, (node.constant(n).item() for n in (1, 2))
    check_table_size(queries * keys)
    behind = np.arange(queries)[:, None] - np.arange(keys)
    is_bidirectional = node.attribute("is_bidirectional", 0)
    count = buckets // 2 if is_bidirectional else buckets
    distances, near = np.abs(behind) if is_bidirectional else np.maximum(behind, 0), count // 2
    reach = math.log(node.attribute("max_distance") / near)
    # In float32, which decides the distances on the edge of a bucket.
    logarithms = np.log(np.maximum(distances, near).astype(np.float32) / near)
    far = np.minimum(near + (logarithms / reach * (count - near)).astype(int), count - 1)
    chosen = np.where(distances < near, distances, far) + count * (behind < 0) * is_bidirectional
    # The table is stored by columns.
    return take(movement.reshape(node[0], (1, heads, buckets)), constant(chosen, "int32"), 2)
