"""Attention over heads of (batch, heads, tokens, features), which each of the ops comes down to."""

import math

from attrs import frozen

from clmlc.errors import ModelError
from clmlc.graph import Node, elementwise
from clmlc.ops import movement, reduction
from clmlc.ops.attention import attention, band
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.matmul import matmul


def split_heads(x: Node, heads: int) -> Node:
    """From (batch, tokens, heads * features)."""
    if x.type.rank != 3 or heads < 1 or x.shape[2] % heads:
        raise ModelError(f"A tensor of shape {x.shape} is not (batch, tokens, {heads} heads).")
    apart = movement.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    return movement.transpose(apart, (0, 2, 1, 3))


def merge_heads(x: Node) -> Node:
    batch, heads, tokens, features = x.shape
    return movement.reshape(movement.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * features))


def for_each_sequence(numbers: Node, batch: int) -> Node:
    """As (batch, 1), which broadcasts over the heads."""
    if numbers.type.size != batch or "int" not in numbers.dtype:
        raise ModelError(f"It needs {batch} integer lengths, not {numbers.type}.")
    return movement.reshape(numbers, (batch, 1))


def _widened(x: Node) -> Node:
    # As in onnxruntime: scores in half would lose accuracy, and can overflow.
    return cast(x, "float32") if x.dtype == "float16" else x


@frozen
class Heads:
    """The arguments of `ops.attention.attention`, and the steps that only a few ops give out.

    From float16 heads, each step is float32.
    """

    query: Node
    key: Node
    value: Node
    mask: Node | None
    scale: float | None
    before: int | None = None
    after: int | None = None
    first: Node | int = 0
    length: Node | None = None
    cap: float = 0
    sinks: Node | None = None
    """For each head, the score of one more key, whose value is zero."""

    def __attrs_post_init__(self) -> None:
        query, key, value = self.query.shape, self.key.shape, self.value.shape
        fits = len(query) == len(key) == len(value) == 4 and key[:3] == value[:3]
        if not fits or (query[0], query[3]) != (key[0], key[3]) or query[1] % key[1]:
            raise ModelError(f"Its queries {query}, keys {key} and values {value} do not fit.")
        scores, mask = (*query[:3], key[2]), self.mask.shape if self.mask else ()
        if len(mask) > 4 or any(mask[-n] not in (1, scores[-n]) for n in range(1, len(mask) + 1)):
            raise ModelError(f"Its mask or bias of shape {mask} does not fit the scores {scores}.")

    def result(self) -> Node:
        query, key = _widened(self.query), _widened(self.key)
        value = cast(self.value, query.dtype)
        if self.sinks is not None:
            return _by_shared_heads(self.weights(), value)
        return attention(
            query, key, value, self.mask, self.scale, before=self.before, after=self.after,
            first=self.first, length=self.length, cap=self.cap,
        )  # fmt: skip

    def products(self) -> Node:
        scale = self.query.shape[-1] ** -0.5 if self.scale is None else self.scale
        return (
            _by_shared_heads(_widened(self.query), movement.swap_last_axes(_widened(self.key)))
            * scale
        )

    def capped(self) -> Node:
        products = self.products()
        return elementwise("tanh", products * (1 / self.cap)) * self.cap if self.cap else products

    def scores(self) -> Node:
        scores = self.capped()
        if (mask := self.mask) is not None:
            added = where(mask, 0, -math.inf) if mask.dtype == "bool" else mask
            scores = scores + cast(added, scores.dtype)
        return band(scores, self.before, self.after, self.first, self.length)

    def weights(self) -> Node:
        scores = self.scores()
        peak = reduction.reduce("max", scores, [-1], keepdims=True)
        if self.sinks is None:
            return where(elementwise("equal", peak, -math.inf), 0, reduction.softmax(scores, -1))
        sinks = movement.reshape(cast(self.sinks, scores.dtype), (-1, 1, 1))
        joined = movement.concatenate([scores, movement.broadcast_to(sinks, peak.shape)], -1)
        return movement.slice_axes(reduction.softmax(joined, -1), {-1: slice(-1)})


def _by_shared_heads(left: Node, right: Node) -> Node:
    """A product in which each head of `right` serves several of `left` in a row."""
    batch, heads, rows, columns = left.shape
    shared = right.shape[1]
    grouped = movement.reshape(left, (batch, shared, heads // shared * rows, columns))
    return movement.reshape(matmul(grouped, right), (batch, heads, rows, right.shape[-1]))
