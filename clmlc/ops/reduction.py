"""Ops that combine the elements along some axes."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from attrs import field, frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.expr import INDEX, Expr
from clmlc.graph import Array, Index, Kind, Node, Op, Operand, Prologue, Shape, TensorType
from clmlc.graph.type_rules import check, normalize_axis
from clmlc.graph.types import replace_at

T = TypeVar("T")
LOWEST_PEAK = float(np.finfo(np.float32).min)
"""Exponentials are relative to at least this, since minus infinity less itself is a NaN."""
PAIRWISE = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
"""The elementwise function that is one step of each reduction."""


Summary = tuple[Expr, ...]
"""All that an op needs to know of some elements of a row."""
Combine = Callable[[str, str, Callable[[T, Expr], Expr]], Expr]
"""`combine(kind, label, term)` reduces a term of each element and its position, or of each part's
summary and its size. Reductions that nest need different labels."""


class RowOp(Op):
    """An op that sums up whole rows, and makes its result from their summaries.

    The parts of a row can be summed up apart, and then merged.
    """

    __slots__ = ()
    axes: tuple[int, ...]
    keeps_shape = True
    summary_types: tuple[str, ...] = ("float32", "float32")
    """For a float operand."""

    @property
    def kind(self) -> Kind:
        return Kind.ANCHOR

    @property
    def prologue(self) -> Prologue:
        return Prologue.ANY

    def summarise(self, combine: Combine[Expr], count: Expr, x: TensorType) -> Summary:
        raise NotImplementedError

    def merge(self, combine: Combine[Summary], count: int) -> Summary:
        raise NotImplementedError

    def conclude(self, summary: Summary, count: int, x: Operand, index: Index) -> Expr:
        raise NotImplementedError

    def pooled_rows(self, shape: Shape) -> int:
        """How many rows share one summary."""
        return 1

    def pooled_row(self, index: Index, number: Expr, shape: Shape) -> Index:
        return index

    def row_length(self, shape: Shape) -> int:
        return math.prod(shape[axis] for axis in self.axes)

    def pooled_length(self, shape: Shape) -> int:
        """How many elements share one summary."""
        return self.row_length(shape) * self.pooled_rows(shape)

    def element_of(self, index: Index, position: Expr, shape: Shape) -> Index:
        """In the operand, of the row of the result's `index`."""
        return replace_at(index, self.axes, expr.unravel(position, [shape[a] for a in self.axes]))

    def lower(self, index: Index, *operands: Operand) -> Expr:
        (x,) = operands
        sides = (self.pooled_rows(x.shape), self.row_length(x.shape))

        def combine(kind: str, label: str, term: Callable[[Expr, Expr], Expr]) -> Expr:
            def body(turn: Index) -> Expr:
                number, position = (
                    expr.unravel(turn[0], sides) if sides[0] > 1 else (turn[0] * 0, *turn)
                )
                row = self.pooled_row(index, number, x.shape)
                return term(x[self.element_of(row, position, x.shape)], position)

            # One flat loop, which the items of a work-group can share out.
            return expr.reduce(kind, label, [math.prod(sides)], body)

        summary = self.summarise(combine, expr.const(math.prod(sides)), x)
        return self.conclude(summary, math.prod(sides), x, index)


class _Collapsing(RowOp):
    __slots__ = ()
    keeps_shape = False
    keepdims: bool

    def result_shape(self, x: TensorType) -> tuple[int, ...]:
        kept = (1 if axis in self.axes else extent for axis, extent in enumerate(x.shape))
        return tuple(n for axis, n in enumerate(kept) if self.keepdims or axis not in self.axes)

    def element_of(self, index: Index, position: Expr, shape: Shape) -> Index:
        whole = list(index)
        for axis in () if self.keepdims else self.axes:
            whole.insert(axis, position)
        return super().element_of(tuple(whole), position, shape)

    def carries_axis(self, axis: int, source: TensorType, result: TensorType) -> int | None:
        return axis if self.keepdims and axis not in self.axes else None


@frozen
class Reduce(_Collapsing):
    function: str = field(repr=False)
    """`sum`, `mean`, `prod`, `max` or `min`."""
    axes: tuple[int, ...]
    keepdims: bool = False
    summary_types = ("float32",)

    @property
    def name(self) -> str:
        return self.function

    def infer(self, *types: TensorType) -> TensorType:
        (x,) = types
        check(self, x.dtype != "bool" or self.function in ("max", "min"), "cast bool to a number")
        return TensorType(self.result_shape(x), x.dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        (x,) = arrays
        if self.function in ("max", "min"):
            start = expr.identity(self.function, "float32" if x.dtype.kind == "f" else x.dtype.name)
            pick = np.max if self.function == "max" else np.min
            return pick(x, self.axes, keepdims=self.keepdims, initial=start.value)
        wide = np.float64 if x.dtype.kind == "f" else None
        if self.function == "prod":
            return x.prod(self.axes, wide, keepdims=self.keepdims)
        total = x.sum(self.axes, wide, keepdims=self.keepdims)
        return total / math.prod(x.shape[a] for a in self.axes) if self.name == "mean" else total

    @property
    def _step(self) -> str:
        return "sum" if self.function == "mean" else self.function

    def summarise(self, combine: Combine[Expr], count: Expr, x: TensorType) -> Summary:
        widens = self.function == "mean" and not x.is_float
        return (combine(self._step, "r", lambda v, _: expr.cast(v, "int64") if widens else v),)

    def merge(self, combine: Combine[Summary], count: int) -> Summary:
        return (combine(self._step, "r", lambda part, _: part[0]),)

    def conclude(self, summary: Summary, count: int, x: Operand, index: Index) -> Expr:
        if self.function != "mean":
            return summary[0]
        return summary[0] / count if x.is_float else expr.cast(summary[0] / count, x.dtype)


@frozen
class ArgReduce(_Collapsing):
    """The position of the first (or last) extreme along one axis. NaN counts as the extreme."""

    function: str = field(repr=False)
    """`max` or `min`."""
    axes: tuple[int]
    keepdims: bool = False
    last: bool = False
    summary_types = ("float32", "int32")

    @property
    def name(self) -> str:
        return f"arg{self.function}"

    def infer(self, *types: TensorType) -> TensorType:
        check(self, types[0].shape[self.axes[0]] > 0, "the axis is empty")
        return TensorType(self.result_shape(types[0]), "int64")

    def reference(self, *arrays: Array) -> ArrayLike:
        (x,), (axis,) = arrays, self.axes
        find = np.argmax if self.function == "max" else np.argmin
        found = np.asarray(find(np.flip(x, axis) if self.last else x, axis, keepdims=self.keepdims))
        return x.shape[axis] - 1 - found if self.last else found

    def summarise(self, combine: Combine[Expr], count: Expr, x: TensorType) -> Summary:
        best = combine(self.function, "v", lambda value, _: value)
        end = x.shape[self.axes[0]] - 1
        return best, combine(self._pick, "p", lambda v, at: self._offer(v, best, at, end))

    def merge(self, combine: Combine[Summary], count: int) -> Summary:
        best = combine(self.function, "v", lambda part, _: part[0])

        def offer(part: Summary, _: Expr) -> Expr:
            return self._offer(part[0], best, expr.cast(part[1], INDEX), count - 1)

        return best, combine(self._pick, "p", offer)

    def conclude(self, summary: Summary, count: int, x: Operand, index: Index) -> Expr:
        return expr.cast(summary[1], "int64")

    @property
    def _pick(self) -> str:
        return "max" if self.last else "min"

    def _offer(self, value: Expr, best: Expr, position: Expr, end: int) -> Expr:
        is_best = value.equals(best)
        is_best = is_best | ~value.equals(value) if value.dtype == "float32" else is_best
        return expr.select(is_best, position, 0 if self.last else end)


@frozen
class Softmax(RowOp):
    axis: int
    log: bool = field(default=False, repr=False)

    @property
    def name(self) -> str:
        return "log_softmax" if self.log else "softmax"

    @property
    def axes(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.axis,)

    @property
    def summary_types(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("float32",) * (2 + self.log)

    def infer(self, *types: TensorType) -> TensorType:
        check(self, types[0].is_float, "the operand must be a float tensor")
        return types[0]

    def reference(self, *arrays: Array) -> ArrayLike:
        shifted = arrays[0].astype(np.float64) - arrays[0].max(self.axis, keepdims=True)
        total = np.exp(shifted).sum(self.axis, keepdims=True)
        return np.asarray(shifted - np.log(total) if self.log else np.exp(shifted) / total)

    def summarise(self, combine: Combine[Expr], count: Expr, x: TensorType) -> Summary:
        peak = expr.maximum(combine("max", "m", lambda value, _: value), LOWEST_PEAK)
        if not self.log:
            return peak, combine("sum", "s", lambda value, _: expr.call("exp", value - peak))
        # Added to the peak's 1, a small rest would vanish, and with it the peak's log-probability.
        one = expr.const(1, "float32")
        rest = combine("sum", "s", lambda v, _: _at_peak(v, peak, 0, expr.call("exp", v - peak)))
        return peak, rest, combine("sum", "n", lambda v, _: _at_peak(v, peak, one, 0))

    def merge(self, combine: Combine[Summary], count: int) -> Summary:
        peak = combine("max", "m", lambda part, _: part[0])

        def faded(part: Summary, _: Expr) -> Expr:
            fading = expr.call("exp", part[0] - peak)
            if not self.log:
                return part[1] * fading
            return _at_peak(part[0], peak, part[1], (part[1] + part[2]) * fading)

        rest = combine("sum", "s", faded)
        if not self.log:
            return peak, rest
        return peak, rest, combine("sum", "n", lambda p, _: _at_peak(p[0], peak, p[2], 0))

    def conclude(self, summary: Summary, count: int, x: Operand, index: Index) -> Expr:
        peak, rest, *peaks = summary
        if not self.log:
            return expr.call("exp", x[index] - peak) * (1 / rest)
        return x[index] - peak - expr.call("log1p", rest + (peaks[0] - 1))


def _at_peak(value: Expr, peak: Expr, there: Expr | int, below: Expr | int) -> Expr:
    return expr.select((value - peak).equals(0), there, below)


def reduce(function: str, x: Node, axes: Sequence[int] | None, keepdims: bool = False) -> Node:
    """`axes=None` reduces all of them."""
    rank = x.type.rank
    chosen = range(rank) if axes is None else {normalize_axis(axis, rank) for axis in axes}
    return Reduce(function, tuple(sorted(chosen)), bool(keepdims))(x) if chosen else x


def arg_reduce(function: str, x: Node, axis: int, keepdims: bool, last: bool = False) -> Node:
    return ArgReduce(function, (normalize_axis(axis, x.type.rank),), bool(keepdims), bool(last))(x)


def softmax(x: Node, axis: int, log: bool = False) -> Node:
    return Softmax(normalize_axis(axis, x.type.rank), log)(x)
