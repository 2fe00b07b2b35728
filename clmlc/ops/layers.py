"""Layers that are built from other ops."""

import math
from collections.abc import Sequence

from clmlc.errors import ModelError
from clmlc.graph import Node, elementwise
from clmlc.ops import gather, movement, reduction
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.matmul import matmul
from clmlc.ops.normalization import normalize


def attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    scale: float | None = None,
    causal: bool = False,
) -> Node:
    """PyTorch's `scaled_dot_product_attention`, on (..., heads, tokens, features).

    A bool mask says what may be seen, and a float mask is added. A query that sees nothing gives
    zeros. Keys and values may have fewer heads than queries.
    """
    key, value = (_share_heads(x, query) for x in (key, value))
    scores = matmul(query, movement.swap_last_axes(key))
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    bias = None
    if mask is not None:
        bias = cast(where(mask, 0, -math.inf) if mask.dtype == "bool" else mask, scores.dtype)
    if causal:
        past = elementwise("less_equal", *(gather.iota(scores.shape, axis) for axis in (-1, -2)))
        bias = cast(where(past, 0 if bias is None else bias, -math.inf), scores.dtype)
    result = matmul(reduction.softmax(scores if bias is None else scores + bias, -1), value)
    if mask is None or bias is None:
        return result
    peak = reduction.reduce("max", bias, [-1] if bias.shape else [], keepdims=True)
    return where(elementwise("equal", peak, -math.inf), 0, result)


def _share_heads(x: Node, query: Node) -> Node:
    if min(x.type.rank, query.type.rank) < 3 or not 1 < x.shape[-3] < query.shape[-3]:
        return x
    *batch, heads, tokens, features = x.shape
    shape = (*batch, heads, query.shape[-3] // heads, tokens, features)
    spread = movement.broadcast_to(movement.unsqueeze(x, [-3]), shape)
    return movement.reshape(spread, (*batch, heads * shape[-3], tokens, features))


def group_norm(x: Node, groups: int, epsilon: float) -> Node:
    """On (batch, channels, ...), without scale and bias."""
    if x.type.rank < 2 or groups < 1 or x.shape[1] % groups:
        raise ModelError(f"group_norm: the channels of {x.shape} do not form {groups} groups.")
    rows = movement.reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    return movement.reshape(normalize(rows, [2], epsilon), x.shape)


def log_sum_exp(x: Node, axes: Sequence[int] | None, keepdims: bool = False) -> Node:
    peak = reduction.reduce("max", x, axes, keepdims=True)
    shift = where(elementwise("isinf", peak), 0, peak)
    total = reduction.reduce("sum", elementwise("exp", x - shift), axes, keepdims)
    return elementwise("log", total) + movement.reshape(shift, total.shape)
