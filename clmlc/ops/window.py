"""The geometry that convolutions and pools share, for any number of spatial axes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from attrs import frozen

from clmlc import expr
from clmlc.expr import Expr
from clmlc.graph import Array, Index, Kind, Op, Shape, TensorType
from clmlc.graph.type_rules import check

T = TypeVar("T")
_LONGEST_STEP = 2**24
"""Positions are `int`, also in the padding and under a tile that overhangs."""


@frozen(kw_only=True)
class WindowOp(Op):
    """Data is (batch, channels, *space), or (batch, *space, channels) with `channels_last`."""

    kind = Kind.ANCHOR
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    channels_last: bool = False

    @property
    def channel_axis(self) -> int:
        return len(self.strides) + 1 if self.channels_last else 1

    def split(self, values: Sequence[T]) -> tuple[T, T, tuple[T, ...]]:
        """The batch, channel and spatial parts of a shape or an index."""
        space = values[1:-1] if self.channels_last else values[2:]
        return values[0], values[self.channel_axis], tuple(space)

    def join(self, batch: T, channel: T, space: Sequence[T]) -> tuple[T, ...]:
        return (batch, *space, channel) if self.channels_last else (batch, channel, *space)

    def blocks_axis(self, *types: TensorType) -> int | None:
        return self.channel_axis if len(self.strides) <= 2 else None

    def check_geometry(self, data: TensorType, kernel: Shape) -> None:
        rank = len(self.strides)
        check(self, rank > 0 and data.rank == rank + 2, f"{data.shape} has not {rank} spatial axes")
        lengths = {len(kernel), len(self.padding), len(self.dilation), rank}
        check(self, len(lengths) == 1, "kernel, strides, padding and dilation differ in length")
        positive = min(*kernel, *self.strides, *self.dilation) > 0
        check(self, positive, "kernel, strides and dilation must be positive")
        steps = (
            *self.strides,
            *self.spans(kernel),
            *(abs(n) for pair in self.padding for n in pair),
        )
        check(
            self, max(steps) <= _LONGEST_STEP, f"a stride, window or pad is over {_LONGEST_STEP:,}"
        )

    def spans(self, kernel: Shape) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(kernel, self.dilation, strict=True))

    def output_space(self, space: Shape, kernel: Shape, ceil_mode: bool = False) -> Shape:
        check(self, min(map(min, self.padding)) >= 0, "the padding is negative")
        extents = []
        for extent, span, stride, (before, after) in zip(
            space, self.spans(kernel), self.strides, self.padding, strict=True
        ):
            room = extent + before + after - span
            count = (room + (stride - 1) * ceil_mode) // stride + 1
            # A last window that would start in the padding is dropped.
            if ceil_mode and (count - 1) * stride >= extent + before:
                count -= 1
            check(self, count > 0, f"the window {kernel} is larger than the padded input {space}")
            extents.append(count)
        return tuple(extents)

    def source(self, position: Index, tap: Index) -> Index:
        """The input position under one tap of the window."""
        return tuple(
            p * stride + t * dilation - before
            for p, t, stride, dilation, (before, _) in zip(
                position, tap, self.strides, self.dilation, self.padding, strict=True
            )
        )

    def not_padding(self, source: Index, space: Shape) -> Expr:
        return expr.all_of(map(expr.inside, source, space))

    def tap_slices(self, kernel: Shape, counts: Shape) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
        """Each tap, with the part of the padded, channels-first input that it sees."""
        for tap in itertools.product(*map(range, kernel)):
            cuts = (
                slice(t * d, t * d + (count - 1) * s + 1, s)
                for t, d, s, count in zip(tap, self.dilation, self.strides, counts, strict=True)
            )
            yield tap, (slice(None), slice(None), *cuts)

    def channels_first(self, data: Array) -> Array:
        return np.moveaxis(data, self.channel_axis, 1)

    def own_order(self, channels_first: Array) -> Array:
        return np.moveaxis(channels_first, 1, self.channel_axis)


def same_padding(
    space: Shape, kernel: Shape, strides: Shape, dilation: Shape, extra_first: bool = False
) -> tuple[tuple[int, int], ...]:
    """The padding that gives ceil(extent / stride) outputs. An odd unit goes last by default."""
    pairs = []
    for extent, size, stride, step in zip(space, kernel, strides, dilation, strict=True):
        total = max((-(-extent // stride) - 1) * stride + (size - 1) * step + 1 - extent, 0)
        before = (total + extra_first) // 2
        pairs.append((before, total - before))
    return tuple(pairs)
