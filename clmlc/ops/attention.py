"""Attention: its spelling in small ops, and the op that the compiler makes of any such spelling."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.expr import INDEX, Expr
from clmlc.graph import (
    Array,
    Index,
    Kind,
    Node,
    Op,
    Operand,
    Prologue,
    TensorType,
    constant,
    elementwise,
)
from clmlc.graph.type_rules import broadcast_shape, check
from clmlc.graph.types import broadcast_index
from clmlc.ops import movement, reduction
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.matmul import MatMul, matmul
from clmlc.ops.reduction import LOWEST_PEAK

_LONGEST_SEARCH = 32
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


@frozen
class Attention(Op):
    """`softmax(scores) @ value`. Its kernel computes the scores as it goes, and stores none."""

    name = "attention"
    kind = Kind.ANCHOR
    prologue = Prologue.ANY
    zeroes: str = ""
    """Which rows of weights are zero instead of NaN: the `blind` that see nothing, or `all`."""

    def infer(self, *types: TensorType) -> TensorType:
        scores, value = types
        return MatMul().infer(TensorType(scores.shape, value.dtype), value)

    def reference(self, *arrays: Array) -> ArrayLike:
        scores, value = arrays
        weights = np.asarray(reduction.Softmax(scores.ndim - 1).reference(scores))
        if self.zeroes:
            is_blind = np.isneginf(scores).all(-1, keepdims=True)
            weights = np.where(
                is_blind if self.zeroes == "blind" else np.isnan(weights), 0, weights
            )
        return weights @ value

    def lower(self, index: Index, *operands: Operand) -> Expr:
        scores, value = operands
        row, batch = broadcast_index(index[:-1], scores.shape[:-1]), index[:-2]
        batch, keys = broadcast_index(batch, value.shape[:-2]), scores.shape[-1:]
        peak = expr.reduce("max", "m", keys, lambda key: scores[*row, *key])

        def weight(key: Index) -> Expr:
            return expr.call("exp", scores[*row, *key] - expr.maximum(peak, LOWEST_PEAK))

        mixed = expr.reduce("sum", "k", keys, lambda k: weight(k) * value[*batch, *k, index[-1]])
        return self.normalised(mixed, expr.reduce("sum", "s", keys, weight))

    def normalised(self, mixed: Expr, total: Expr) -> Expr:
        """`total` is the sum of the weights."""
        quotient = mixed * (1 / total)
        if not self.zeroes:
            return quotient
        return expr.select(total.equals(0) if self.zeroes == "blind" else ~(total > 0), 0, quotient)


def product_behind(scores: Node, index: Index) -> tuple[Node, Index] | None:
    """The product of queries and keys that the scores are a function of, and its element there."""
    for node, inner in _same_elements(scores, index):
        if isinstance(node.op, MatMul) and node.type.is_float:
            return node, inner
    return None


def score_product(scores: Node) -> Node | None:
    found = product_behind(scores, movement.any_index(scores.shape))
    return found[0] if found else None


def key_axis(scores: Node) -> int | None:
    """Of `product_behind`: -1, or -2 where the keys are its left side. None if it mixes them up."""
    *_, query, key = index = movement.any_index(scores.shape)
    if key.is_const or not (found := product_behind(scores, index)):
        return None
    *batch, row, column = found[1]
    for axis, own, other in ((-1, column, row), (-2, row, column)):
        is_apart = not (movement.depends([*batch, other], key) or movement.depends(batch, query))
        if own is key and is_apart:
            return axis
    return None


def _same_elements(node: Node, index: Index) -> Iterator[tuple[Node, Index]]:
    """What the node is computed from one element at a time, nearest first."""
    pending, seen = deque([(node, index)]), {node}
    while pending and len(seen) <= _LONGEST_SEARCH:
        node, index = pending.popleft()
        yield node, index
        if isinstance(node.op, movement.Reshape | movement.Transpose):
            sources, index = node.args, movement.source_index(node, index)
        elif node.op.kind is Kind.ELEMENTWISE or isinstance(node.op, Band):
            sources = tuple(arg for arg in node.args if arg.type.size == node.type.size)
        else:
            continue
        pending += ((x, index[len(index) - x.type.rank :]) for x in sources if x not in seen)
        seen.update(sources)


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
