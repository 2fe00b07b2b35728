"""Converters for onnxruntime's Attention and MultiHeadAttention."""

import numpy as np
from attrs import evolve

from clmlc.errors import ModelError
from clmlc.frontends.onnx.attention.caches import appended, over_cache, past_of, written
from clmlc.frontends.onnx.attention.heads import Heads, for_each_sequence, merge_heads, split_heads
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.graph import Node, constant, elementwise
from clmlc.ops import movement
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.gather import iota
from clmlc.ops.matmul import matmul
from clmlc.ops.reduction import reduce

ATTRIBUTES = ("mask_filter_value", "num_heads", "scale", "unidirectional")
_USUAL_FILTER = -10000.0
"""What a mask adds to a score. From here down, a masked key has no weight beside a seen one."""
_LOWEST = float(np.finfo(np.float32).min)
"""What `unidirectional` adds, whatever the filter is."""


@converts("com.microsoft.Attention", remark="Not `do_rotary`, or a mask of four axes")
def _attention(node: OnnxNode) -> list[Node]:
    own = ("do_rotary", "past_present_share_buffer", "qkv_hidden_sizes", "rotary_embedding_dim")
    node.allow_only(7, *ATTRIBUTES, *own)
    return projected_attention(node)


def projected_attention(node: OnnxNode) -> list[Node]:
    """Of a node with the inputs of `com.microsoft.Attention`."""
    if node.attribute("do_rotary", 0):
        raise ModelError("It has do_rotary. Export it as RotaryEmbedding and MultiHeadAttention.")
    projected, bias, mask, past = matmul(node[0], node[1]), *map(node.optional, (2, 3, 4))
    projected = projected if bias is None else projected + bias
    sizes = node.attribute("qkv_hidden_sizes", [projected.shape[-1] // 3] * 3)
    parts = movement.split(projected, sizes, -1)
    query, *new = (split_heads(x, node.attribute("num_heads")) for x in parts)
    # A mask of one column would add the same to all the scores of a row, and is ignored.
    if mask is not None and mask.shape[1:] == (1,):
        mask = None
    result, heads = _attend(
        node, query, new, [movement.pick(past, 0, n) for n in (0, 1)] if past else [],
        node[6] if past and node.attribute("past_present_share_buffer", 0) else None, mask,
    )  # fmt: skip
    if not node.wants_output(1):
        return [result]
    return [result, movement.stack([heads.key, heads.value], 0)]


@converts("com.microsoft.MultiHeadAttention", remark="Not `cache_indirection`")
def _multi_head_attention(node: OnnxNode) -> list[Node]:
    node.allow_only(10, *ATTRIBUTES)
    if node.optional(9) is not None:
        raise ModelError("It has cache_indirection. Export the model without beam search.")
    query, *new = _biased_heads(node)
    past = past_of(node, 6)
    if past and node.optional(1) and node[1].type.rank == 4:
        raise ModelError("Its keys are a cache already, so it can take no past keys.")
    filled = node.optional(8) if past else None
    result, heads = _attend(node, query, new, past, filled, node.optional(4))
    if not node.wants_output(3):
        return [result, heads.key, heads.value]
    if filled is not None:
        raise ModelError("With past_sequence_length, the data would set the shape of its scores.")
    scores = elementwise("maximum", heads.scores(), _LOWEST)
    return [result, heads.key, heads.value, cast(scores, query.dtype)]


def _biased_heads(node: OnnxNode) -> list[Node]:
    """The queries, keys and values, from any of the ways in which they may be packed."""
    heads, parts = node.attribute("num_heads"), []
    for x in filter(None, map(node.optional, range(3))):
        if x.type.rank == 5:
            parts += [merge_heads(movement.transpose(y, (0, 2, 1, 3))) for y in _unpacked(x)]
        else:
            parts.append(x)
    if len(parts) != 3:
        raise ModelError("It needs queries, keys and values, apart or packed on a fifth axis.")
    if (bias := node.optional(3)) is not None:
        sizes = [x.shape[-1] * (heads if x.type.rank == 4 else 1) for x in parts]
        # Keys and values that come as heads are a cache, and have had their bias.
        pairs = zip(parts, movement.split(bias, sizes, 0), strict=True)
        parts = [x if x.type.rank == 4 else x + shift for x, shift in pairs]
    return [x if x.type.rank == 4 else split_heads(x, heads) for x in parts]


def _unpacked(x: Node) -> list[Node]:
    return [movement.pick(x, 3, n) for n in range(x.shape[3])]


def _attend(
    node: OnnxNode,
    query: Node,
    new: list[Node],
    past: list[Node],
    filled: Node | None,
    mask: Node | None,
) -> tuple[Node, Heads]:
    """With `filled`, the past is a buffer that holds so many tokens, and keeps its size."""
    tokens, added = query.shape[2], new[0].shape[2]
    is_causal = node.attribute("unidirectional", 0) and tokens > 1
    if is_causal and tokens != added:
        raise ModelError(f"It is unidirectional, but has {tokens} queries for {added} new keys.")
    first: Node | int = past[0].shape[2] if past else 0
    if filled is None:
        (key, value), length = appended(past, new), None
    else:
        node.guards.between(filled, 0, past[0].shape[2] - added, "Its past_sequence_length")
        first = movement.reshape(cast(filled, "int32"), (1, 1))
        key, value = (written(old, x, first) for old, x in zip(past, new, strict=True))
        length = first + added
    if (bias := node.optional(5)) is not None:
        bias = cast(over_cache(node, bias, key.shape[2], first + added), "float32")
    scale = node.attribute("scale", 0) or None
    heads = Heads(query, key, value, bias, scale, None, 0 if is_causal else None, first, length)
    if mask is None:
        return merge_heads(cast(heads.result(), query.dtype)), heads
    seen = _keys_seen(node, mask, heads, first + added)
    heads = _padding_masked(node, heads, seen, mask)
    result = heads.result()
    if is_causal and node.attribute("mask_filter_value", _USUAL_FILTER) == _LOWEST:
        result = _mean_where_blind(result, heads, seen)
    return merge_heads(cast(result, query.dtype)), heads


def _keys_seen(node: OnnxNode, mask: Node, heads: Heads, filled: Node | int) -> Node:
    """Bools of (batch, 1, queries or 1, keys)."""
    batch, keys = heads.key.shape[0], heads.key.shape[2]
    if mask.type.rank in (2, 3):
        seen = elementwise("greater", over_cache(node, mask, keys, filled), 0)
        return movement.unsqueeze(seen, [1, 2] if mask.type.rank == 2 else [1])
    if mask.shape not in ((batch,), (2 * batch,), (3 * batch + 2,)):
        raise ModelError(
            f"Its mask has shape {mask.shape}. It must hold lengths, or be (batch, keys) or "
            "(batch, queries, keys)."
        )
    # Ends, and then starts. The longest form goes on with offsets, which only repeat the ends.
    numbers, places = movement.reshape(cast(mask, "int32"), (-1, 1, 1, 1)), iota((keys,), 0)
    seen = elementwise("less", places, movement.slice_axes(numbers, {0: slice(batch)}))
    if mask.shape != (2 * batch,):
        return seen
    starts = movement.slice_axes(numbers, {0: slice(batch, None)})
    return elementwise("logical_and", seen, elementwise("greater_equal", places, starts))


def _padding_masked(node: OnnxNode, heads: Heads, seen: Node, mask: Node) -> Heads:
    """The filter is finite, so a query whose keys are all masked still attends to them."""
    filter_value, batch = node.attribute("mask_filter_value", _USUAL_FILTER), seen.shape[0]
    is_lengths = mask.shape == (batch,) and filter_value <= _USUAL_FILTER
    if is_lengths and heads.length is None and not node.wants_output(3):
        ends = for_each_sequence(cast(mask, "int32"), batch)
        has_keys = elementwise("greater", ends, 0)
        heads = evolve(heads, length=where(has_keys, ends, heads.key.shape[2]))
        seen = movement.unsqueeze(has_keys, [2, 3])
    added = where(seen, constant(0, "float32"), filter_value)
    return evolve(heads, mask=added if heads.mask is None else heads.mask + added)


def _mean_where_blind(result: Node, heads: Heads, seen: Node) -> Node:
    """A query that sees no key gives all keys the lowest score, even those in its future."""
    places, keys = iota(seen.shape, 3), seen.shape[3]
    earliest = reduce("min", where(seen, places, keys), [3], keepdims=True)
    is_blind = elementwise("greater", earliest, iota(result.shape, 2) + heads.first)
    evenly = evolve(heads, query=movement.slice_axes(heads.query, {2: slice(1)}), scale=0)
    # Only a buffer's length still hides keys. The other kind is a mask's.
    length = heads.length if isinstance(heads.first, Node) else None
    return where(is_blind, evolve(evenly, mask=None, after=None, length=length).result(), result)
