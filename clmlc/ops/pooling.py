"""Windowed pooling. Global pooling is a reduction."""

import functools
import math
import operator

import numpy as np
from attrs import field, frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.expr import Expr
from clmlc.graph import Array, Index, Kind, Op, Operand, Shape, TensorType
from clmlc.graph.type_rules import check
from clmlc.ops.window import WindowOp


@frozen(kw_only=True)
class Pool(WindowOp):
    function: str = field(repr=False)
    """`max` or `avg`."""
    size: tuple[int, ...]
    ceil_mode: bool = False
    count_include_pad: bool = False

    @property
    def name(self) -> str:
        return f"{self.function}_pool{len(self.size)}d"

    def infer(self, *types: TensorType) -> TensorType:
        (data,) = types
        self.check_geometry(data, self.size)
        check(self, data.is_float or self.function == "max", "an average needs a float tensor")
        batch, channels, space = self.split(data.shape)
        counts = self.output_space(space, self.size, self.ceil_mode)
        return TensorType(self.join(batch, channels, counts), data.dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        data = self.channels_first(arrays[0])
        counts = self.output_space(data.shape[2:], self.size, self.ceil_mode)
        declared = [(0, 0), (0, 0), *self.padding]
        # With ceil_mode a window can pass the padding too. That part never counts.
        beyond = [(0, 0), (0, 0), *((0, stride) for stride in self.strides)]

        def over_windows(values: Array, border: float, rest: float, combine: np.ufunc) -> Array:
            padded = np.pad(values, declared, constant_values=border)
            padded = np.pad(padded, beyond, constant_values=rest)
            taps = (padded[seen] for _, seen in self.tap_slices(self.size, counts))
            return functools.reduce(combine, taps)

        if self.function == "max":
            low = expr.identity("max", "float32" if data.dtype.kind == "f" else data.dtype.name)
            return self.own_order(over_windows(data, low.value, low.value, np.maximum))
        cells = over_windows(np.ones((1, 1, *data.shape[2:])), self.count_include_pad, 0, np.add)
        return self.own_order(over_windows(data.astype(np.float64), 0, 0, np.add) / cells)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        (data,) = operands
        batch, channel, position = self.split(index)
        space = self.split(data.shape)[2]
        kind = "max" if self.function == "max" else "sum"

        def element(tap: Index) -> Expr:
            source = self.source(position, tap)
            value = data[self.join(batch, channel, source)]
            neutral = expr.identity(kind, value.dtype)
            return expr.select(self.not_padding(source, space), value, neutral)

        total = expr.reduce(kind, "w", self.size, element)
        if self.function == "max":
            return total
        counts = (self._counted_taps(axis, p, space[axis]) for axis, p in enumerate(position))
        return total * (1 / expr.cast(functools.reduce(operator.mul, counts), "float32"))

    def reached_padding(self, shape: Shape) -> tuple[tuple[int, int], ...]:
        """The padding, with what the last windows of `ceil_mode` overhang."""
        space = self.split(shape)[2]
        counts = self.output_space(space, self.size, self.ceil_mode)
        sides = zip(self.padding, space, counts, self.strides, self.spans(self.size), strict=True)
        return tuple(
            (before, max((count - 1) * stride + span - extent - before, 0))
            for (before, _), extent, count, stride, span in sides
        )

    def _counted_taps(self, axis: int, position: Expr, extent: int) -> Expr:
        before, after = self.padding[axis]
        low, high = (-before, extent + after) if self.count_include_pad else (0, extent)
        start, step = position * self.strides[axis] - before, self.dilation[axis]
        first = expr.maximum((low - start + step - 1) // step, 0)
        end = expr.minimum((high - start + step - 1) // step, self.size[axis])
        return expr.maximum(end - first, 0)


@frozen
class PeakPositions(Op):
    """Where in the flattened, channels-first input each window of a max pool first peaks."""

    name = "max_pool_indices"
    kind = Kind.ANCHOR
    pool: Pool
    column_major: bool = False

    def infer(self, *types: TensorType) -> TensorType:
        return TensorType(self.pool.infer(*types).shape, "int64")

    def reference(self, *arrays: Array) -> ArrayLike:
        (data,), pool = arrays, self.pool
        peaks, space = np.asarray(pool.reference(data)), data.shape[2:]
        within = np.arange(math.prod(space)).reshape(space, order="F" if self.column_major else "C")
        numbers = np.add.outer(np.arange(0, data.size, within.size).reshape(data.shape[:2]), within)
        widths = [(0, 0), (0, 0), *pool.reached_padding(data.shape)]
        data, numbers = np.pad(data, widths), np.pad(numbers, widths, constant_values=-1)
        found = np.full(peaks.shape, -1)
        for _, seen in pool.tap_slices(pool.size, peaks.shape[2:]):
            is_peak = (data[seen] == peaks) | (data[seen] != data[seen])
            found = np.where((found < 0) & is_peak, numbers[seen], found)
        return found

    def lower(self, index: Index, *operands: Operand) -> Expr:
        (data,), pool = operands, self.pool
        peak, space, taps = pool.lower(index, data), data.shape[2:], math.prod(pool.size)

        def tap_if_peak(tap: Index) -> Expr:
            source = pool.source(index[2:], tap)
            value = data[*index[:2], *source]
            is_peak = pool.not_padding(source, space) & (value.equals(peak) | ~value.equals(value))
            return expr.select(is_peak, expr.ravel(tap, pool.size), taps - 1)

        first = expr.reduce("min", "p", pool.size, tap_if_peak)
        source = pool.source(index[2:], expr.unravel(first, pool.size))
        order = -1 if self.column_major else 1
        flat = expr.ravel((*index[:2], *source[::order]), (*data.shape[:2], *space[::order]))
        return expr.cast(flat, "int64")
