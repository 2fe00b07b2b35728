"""Attention: its spelling in small ops, and the op that the compiler makes of any such spelling."""

import math

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.expr import INDEX, Expr
from clmlc.graph import Array, Index, Node, Op, Operand, TensorType, constant, elementwise
from clmlc.graph.type_rules import broadcast_shape, check
from clmlc.graph.types import broadcast_index
from clmlc.ops import movement, reduction
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.matmul import matmul

_FARTHEST = 2**29
"""Positions are held within this, so that sums of them fit an index."""


@frozen
class Band(Op):
    """Sets the scores (..., queries, keys) that a query may not see to minus infinity.

    Its other operands are int32, and broadcast over the leading axes: the position of the first
    query among the keys, and how many keys are real. None leaves a side open.
    """

    name = "band"
    before: int | None
    after: int | None

    def infer(self, *types: TensorType) -> TensorType:
        scores, *numbers = types
        check(self, scores.is_float and scores.rank >= 2, "the scores must be float matrices")
        batch = broadcast_shape(self, scores.shape[:-2], *(number.shape for number in numbers))
        check(self, batch == scores.shape[:-2], "positions and lengths are one for each matrix")
        return scores

    def reference(self, *arrays: Array) -> ArrayLike:
        scores, (first, length) = arrays[0], (a[..., None, None].astype(int) for a in arrays[1:])
        keys = np.arange(scores.shape[-1])
        ahead = keys - (first + np.arange(scores.shape[-2])[:, None])
        before, after = (math.inf if side is None else side for side in (self.before, self.after))
        return np.where((-before <= ahead) & (ahead <= after) & (keys < length), scores, -np.inf)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        start, end = self.keys_seen(index[:-1], *operands)
        return expr.select((start <= index[-1]) & (index[-1] < end), operands[0][index], -math.inf)

    def keys_seen(self, query: Index, *operands: Operand) -> tuple[Expr, Expr]:
        """The first, and the one after the last."""
        first, length = (_position(x[broadcast_index(query[:-1], x.shape)]) for x in operands[1:])
        own = first + query[-1]
        start = expr.const(0) if self.before is None else own - self.before
        return start, length if self.after is None else expr.minimum(own + self.after + 1, length)


def _position(value: Expr) -> Expr:
    held = expr.const(value.value) if value.is_const else expr.cast(value, INDEX)
    return expr.minimum(expr.maximum(held, -_FARTHEST), _FARTHEST)


def band(
    scores: Node,
    before: int | None,
    after: int | None,
    first: Node | int = 0,
    length: Node | None = None,
) -> Node:
    numbers = (first, scores.shape[-1] if length is None else length)
    nodes = (cast(n, "int32") if isinstance(n, Node) else constant(n, "int32") for n in numbers)
    sides = (side if side is None else min(side, _FARTHEST) for side in (before, after))
    return Band(*sides)(scores, *nodes)


def attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    scale: float | None = None,
    *,
    before: int | None = None,
    after: int | None = None,
    first: Node | int = 0,
    length: Node | None = None,
    cap: float = 0,
) -> Node:
    """On (..., heads, tokens, features). Keys and values may have fewer heads than queries.

    A bool mask says what may be seen, and a float mask is added. `cap` bounds the scores by a tanh
    before that. The rest is as in `Band`, so `after=0` is causal. A query that sees nothing gives
    zeros.
    """
    key, value = (_share_heads(x, query) for x in (key, value))
    scores = matmul(query, movement.swap_last_axes(key))
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if cap:
        scores = elementwise("tanh", scores * (1 / cap)) * cap
    if mask is not None:
        scores = scores + cast(
            where(mask, 0, -math.inf) if mask.dtype == "bool" else mask, key.dtype
        )
    if before is not None or after is not None or length is not None:
        scores = band(scores, before, after, first, length)
    weights = reduction.softmax(scores, -1)
    if mask is not None or isinstance(scores.op, Band):
        peak = reduction.reduce("max", scores, [-1], keepdims=True)
        weights = where(elementwise("equal", peak, -math.inf), 0, weights)
    return matmul(weights, value)


def _share_heads(x: Node, query: Node) -> Node:
    if min(x.type.rank, query.type.rank) < 3 or not 1 < x.shape[-3] < query.shape[-3]:
        return x
    *batch, heads, tokens, features = x.shape
    shape = (*batch, heads, query.shape[-3] // heads, tokens, features)
    spread = movement.broadcast_to(movement.unsqueeze(x, [-3]), shape)
    return movement.reshape(spread, (*batch, heads * shape[-3], tokens, features))
