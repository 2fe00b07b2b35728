"""Ops that combine the elements along some axes."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from attrs import field, frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.expr import Expr
from clmlc.graph import Array, Index, Kind, Node, Op, Operand, Prologue, TensorType
from clmlc.graph.type_rules import check, normalize_axis
from clmlc.graph.types import replace_at

PAIRWISE = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
"""The elementwise function that is one step of each reduction."""


class RowOp(Op):
    """An op that reads whole rows, each of them a few times at most."""

    __slots__ = ()

    @property
    def kind(self) -> Kind:
        return Kind.ANCHOR

    @property
    def prologue(self) -> Prologue:
        return Prologue.ANY


class _Collapsing(RowOp):
    __slots__ = ()
    axes: tuple[int, ...]
    keepdims: bool

    def result_shape(self, x: TensorType) -> tuple[int, ...]:
        kept = (1 if axis in self.axes else extent for axis, extent in enumerate(x.shape))
        return tuple(n for axis, n in enumerate(kept) if self.keepdims or axis not in self.axes)

    def source_index(self, index: Index, inner: Index) -> Index:
        if self.keepdims:
            return replace_at(index, self.axes, inner)
        merged = list(index)
        for axis, coordinate in zip(self.axes, inner, strict=True):
            merged.insert(axis, coordinate)
        return tuple(merged)

    def carries_axis(self, axis: int, source: TensorType, result: TensorType) -> int | None:
        return axis if self.keepdims and axis not in self.axes else None

    def row_axes(self, *types: TensorType) -> tuple[int, ...]:
        return ()


@frozen
class Reduce(_Collapsing):
    function: str = field(repr=False)
    """`sum`, `mean`, `prod`, `max` or `min`."""
    axes: tuple[int, ...]
    keepdims: bool = False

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

    def lower(self, index: Index, *operands: Operand) -> Expr:
        (x,) = operands
        extents = [x.shape[axis] for axis in self.axes]
        count = math.prod(extents)

        # One flat loop, which the items of a work-group can share out.
        def element(position: Index) -> Expr:
            return x[self.source_index(index, expr.unravel(position[0], extents))]

        if self.function != "mean":
            return expr.reduce(self.function, "r", [count], element)
        wide = "float32" if x.is_float else "int64"
        mean = expr.reduce("sum", "r", [count], lambda r: expr.cast(element(r), wide)) / count
        return mean if x.is_float else expr.cast(mean, x.dtype)


@frozen
class ArgReduce(_Collapsing):
    """The position of the first (or last) extreme along one axis. NaN counts as the extreme."""

    function: str = field(repr=False)
    """`max` or `min`."""
    axes: tuple[int]
    keepdims: bool = False
    last: bool = False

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

    def lower(self, index: Index, *operands: Operand) -> Expr:
        (x,) = operands
        extent = x.shape[self.axes[0]]
        best = expr.reduce(self.function, "v", [extent], lambda r: x[self.source_index(index, r)])

        def position_if_best(inner: Index) -> Expr:
            value = x[self.source_index(index, inner)]
            is_best = (
                value.equals(best) | ~value.equals(value) if x.is_float else value.equals(best)
            )
            return expr.select(is_best, inner[0], 0 if self.last else extent - 1)

        found = expr.reduce("max" if self.last else "min", "p", [extent], position_if_best)
        return expr.cast(found, "int64")


@frozen
class Softmax(RowOp):
    axis: int
    log: bool = field(default=False, repr=False)

    @property
    def name(self) -> str:
        return "log_softmax" if self.log else "softmax"

    def infer(self, *types: TensorType) -> TensorType:
        check(self, types[0].is_float, "the operand must be a float tensor")
        return types[0]

    def reference(self, *arrays: Array) -> ArrayLike:
        shifted = arrays[0].astype(np.float64) - arrays[0].max(self.axis, keepdims=True)
        total = np.exp(shifted).sum(self.axis, keepdims=True)
        return np.asarray(shifted - np.log(total) if self.log else np.exp(shifted) / total)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        (x,) = operands
        row = [x.shape[self.axis]]
        peak = expr.reduce("max", "m", row, lambda r: x[replace_at(index, [self.axis], r)])

        def total(label: str, term: Callable[[Expr], Expr]) -> Expr:
            return expr.reduce(
                "sum", label, row, lambda r: term(x[replace_at(index, [self.axis], r)] - peak)
            )

        if not self.log:
            return expr.call("exp", x[index] - peak) * (
                1 / total("s", lambda d: expr.call("exp", d))
            )
        # Added to the peak's 1, a small rest would vanish, and with it the peak's log-probability.
        rest = total("s", lambda d: expr.select(d.equals(0), 0, expr.call("exp", d)))
        peaks = total("n", lambda d: expr.select(d.equals(0), expr.const(1, "float32"), 0))
        return x[index] - peak - expr.call("log1p", rest + (peaks - 1))

    def row_axes(self, *types: TensorType) -> tuple[int, ...]:
        return (self.axis,)


def reduce(function: str, x: Node, axes: Sequence[int] | None, keepdims: bool = False) -> Node:
    """`axes=None` reduces all of them."""
    rank = x.type.rank
    chosen = range(rank) if axes is None else {normalize_axis(axis, rank) for axis in axes}
    return Reduce(function, tuple(sorted(chosen)), bool(keepdims))(x) if chosen else x


def arg_reduce(function: str, x: Node, axis: int, keepdims: bool, last: bool = False) -> Node:
    return ArgReduce(function, (normalize_axis(axis, x.type.rank),), bool(keepdims), bool(last))(x)


def softmax(x: Node, axis: int, log: bool = False) -> Node:
    return Softmax(normalize_axis(axis, x.type.rank), log)(x)
