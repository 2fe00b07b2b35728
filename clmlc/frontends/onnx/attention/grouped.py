"""The converter for onnxruntime's GroupQueryAttention."""

import math

from attrs import frozen

from clmlc.errors import ModelError
from clmlc.frontends.onnx.attention.caches import appended, cleared, over_cache, past_of, written
from clmlc.frontends.onnx.attention.heads import Heads, for_each_sequence, merge_heads, split_heads
from clmlc.frontends.onnx.attention.positions import angles_at
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.graph import Node, constant, elementwise
from clmlc.ops import movement
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.gather import iota
from clmlc.ops.normalization import normalize
from clmlc.ops.rotary import rotate

_PAST, _LAST_KEYS, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS, _SINKS = 3, 5, 6, 7, 8, 9, 10, 11
_QUERY_NORM, _KEY_NORM, _QUERY_COUNTS = 14, 15, 16
_ATTRIBUTES = (
    "causal", "do_rotary", "k_norm_epsilon", "k_quant_type", "kv_cache_bit_width", "kv_num_heads",
    "local_window_size", "num_heads", "q_norm_epsilon", "qk_norm_epsilon", "qk_output",
    "rotary_interleaved", "scale", "sliding_window_cache", "smooth_softmax", "softcap",
    "v_quant_type",
)  # fmt: skip


@frozen
class _Places:
    """Where the tokens of a run lie in the cache."""

    capacity: int
    total: Node
    is_prompt: Node
    """Whether the cache starts anew. Shorter sequences of a prompt are padded on the right."""
    first: Node
    length: Node
    """These two are for each sequence: its first query's position, and its number of real keys."""


@converts(
    "com.microsoft.GroupQueryAttention",
    remark="Not a quantised or sliding cache. One that grows needs a constant total length",
)
def _group_query_attention(node: OnnxNode) -> list[Node]:
    node.allow_only(_QUERY_COUNTS + 1, *_ATTRIBUTES)
    if any(node.attribute(f"{side}_quant_type", "NONE") != "NONE" for side in "kv"):
        raise ModelError("Its cache is quantised. Export the model with a float cache.")
    if node.attribute("sliding_window_cache", 0):
        raise ModelError("It has sliding_window_cache. Export the model with a full cache.")
    (query, key, value), past = _new_heads(node), past_of(node, _PAST)
    places = _places(node, query, key.shape[2], past[0].shape[2] if past else 0)
    if node.attribute("do_rotary", 0):
        cos, sin = angles_at(_positions(node, places, query.shape[2]), node[_COS], node[_SIN])
        interleaved = node.attribute("rotary_interleaved", 0)
        query = rotate(query, cos, sin, interleaved)
        key = rotate(key, cos, sin, interleaved) if key.shape[2] else key
    key, value = _present(node, past, [key, value], places)
    if (bias := node.optional(_BIAS)) is not None:
        bias = over_cache(node, bias, places.capacity, places.total)
    is_causal, window = node.attribute("causal", 1), node.attribute("local_window_size", -1)
    if window >= 0 and not is_causal:
        raise ModelError("Its local_window_size needs causal=1.")
    smooth = constant([0], "float32") if node.attribute("smooth_softmax", 0) == 1 else None
    heads = Heads(
        query, key, value, bias, node.attribute("scale", 0) or None,
        before=window - 1 if window >= 0 else None, after=0 if is_causal else None,
        first=places.first, length=places.length, cap=max(node.attribute("softcap", 0), 0),
        sinks=node.optional(_SINKS) or smooth,
    )  # fmt: skip
    results = [merge_heads(cast(heads.result(), query.dtype)), key, value]
    return [*results, cast(_scores(node, heads), query.dtype)] if node.wants_output(3) else results


def _new_heads(node: OnnxNode) -> list[Node]:
    counts = [node.attribute("num_heads"), *[node.attribute("kv_num_heads")] * 2]
    if node.optional(1) is None:
        parts = movement.split(split_heads(node[0], sum(counts)), counts, 1)
    else:
        parts = [split_heads(node[n], count) for n, count in enumerate(counts)]
    if node.optional(_QUERY_NORM) or node.optional(_KEY_NORM):
        shared = node.attribute("qk_norm_epsilon", 1e-6)
        for n, side in enumerate("qk"):
            epsilon = node.attribute(f"{side}_norm_epsilon", shared)
            parts[n] = normalize(parts[n], [-1], epsilon, centre=False) * node[_QUERY_NORM + n]
    return parts


def _places(node: OnnxNode, query: Node, added: int, held: int) -> _Places:
    """A layer that shares another's cache adds no keys."""
    (batch, _, tokens, _), guards = query.shape, node.guards
    if added not in (0, tokens):
        raise ModelError(f"It has {tokens} queries for {added} new keys.")
    total = movement.reshape(cast(node[_TOTAL], "int32"), ())
    capacity = _capacity(node, total, added, held)
    guards.between(node[_LAST_KEYS], 0, capacity - 1, "A length in seqlens_k")
    length = for_each_sequence(cast(node[_LAST_KEYS], "int32"), batch) + 1
    if (counts := node.optional(_QUERY_COUNTS)) is None:
        is_prompt = elementwise("equal", total, tokens)
        if (known := node.evaluate(is_prompt)) is not None and known.item():
            first = constant([[0]], "int32")
        else:
            first = where(is_prompt, 0, length - tokens)
    else:
        guards.between(counts, 0, tokens, "A length in query_seqlens")
        guards.require(elementwise("less_equal", length, total), "Its seqlens_k pass its total.")
        is_prompt, first = constant(False), length - for_each_sequence(cast(counts, "int32"), batch)
    if added:
        guards.between(first, 0, min(held, capacity - added), "The number of past tokens")
    return _Places(capacity, total, is_prompt, first, length)


def _capacity(node: OnnxNode, total: Node, added: int, held: int) -> int:
    """A cache either grows by the new tokens, or is a buffer with room for them."""
    known = node.evaluate(total)
    grows = held < added if known is None else known.item() > held
    if grows and node.optional(_QUERY_COUNTS) and known is not None:
        return int(known.item())
    least, most = (held + added, held + added) if grows else (max(added, 1), held)
    advice = (
        "" if grows or known is not None else " For a cache that grows, freeze it with params=."
    )
    sides = elementwise("greater_equal", total, least), elementwise("less_equal", total, most)
    problem = f"Its total_sequence_length must be from {least} to {most}.{advice}"
    node.guards.require(elementwise("logical_and", *sides), problem)
    return most


def _positions(node: OnnxNode, places: _Places, tokens: int) -> Node:
    steps, rows = iota((tokens,), 0), node[_COS].shape[0]
    if (given := node.optional(_POSITIONS)) is None:
        node.guards.between(places.total, 0, rows, "For its cosines, total_sequence_length")
        node.guards.between(places.length, 0, rows, "For its cosines, the number of keys")
        return elementwise("minimum", places.first + steps, rows - 1)
    if given.shape != (places.length.shape[0], tokens):
        raise ModelError(f"Its position_ids must be (batch, {tokens}), not {given.shape}.")
    # A prompt counts on from the very first.
    start = movement.slice_axes(given, {0: slice(1), 1: slice(1)})
    positions = where(places.is_prompt, start + cast(steps, given.dtype), given)
    node.guards.between(positions, 0, rows - 1, "A position")
    return positions


def _present(node: OnnxNode, past: list[Node], new: list[Node], places: _Places) -> list[Node]:
    """Zeros follow the new tokens, so that what a buffer held there cannot reach the result."""
    added, known = new[0].shape[2], node.evaluate(places.first)
    counts_queries = node.optional(_QUERY_COUNTS) is not None
    if added and not counts_queries and known is not None and known.min() == known.max():
        kept = [movement.slice_axes(x, {2: slice(int(known.max()))}) for x in past]
        return [_with_capacity(x, places.capacity) for x in appended(kept, new)]
    end = places.first + added if added and not counts_queries else places.length
    buffers = (_with_capacity(x, places.capacity) for x in past or new)
    pairs = zip(buffers, new, strict=True)
    return [cleared(written(buffer, x, places.first), end) for buffer, x in pairs]


def _with_capacity(cache: Node, capacity: int) -> Node:
    return movement.pad_axis(cache, 2, (0, capacity - cache.shape[2]))


def _scores(node: OnnxNode, heads: Heads) -> Node:
    """Before the softmax or after it, with zeros for the keys that a query may not see."""
    if (step := node.attribute("qk_output", 0)) not in (1, 2):
        raise ModelError("Its fourth output needs a qk_output of 1 or 2.")
    scores = heads.scores() if step == 1 else heads.weights()
    scores = where(elementwise("equal", scores, -math.inf), 0, scores)
    return movement.slice_axes(scores, {3: slice(node.constant(_TOTAL).item())})
