"""How an item walks a window over its tile of pixels, and which reads the taps share."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from attrs import frozen

from clmlc import expr
from clmlc.backends.cost.needs import Count, Counts
from clmlc.backends.opencl.kernel import Kernel
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates.base import Config, Knobs
from clmlc.expr import Expr
from clmlc.graph import Index, Shape
from clmlc.ops.window import WindowOp

_LONGEST_UNROLLED_SIDE, _RUN_OF_A_LONG_SIDE = 7, 4


def window_of(spec: KernelSpec) -> WindowOp:
    assert isinstance(spec.anchor.op, WindowOp)
    return spec.anchor.op


def spatial_tile(op: WindowOp, config: Config) -> Shape:
    rank = len(op.strides)
    return ((1,) * rank + (config["tile_y"], config["tile_x"]))[-rank:]


def tile_knobs(spec: KernelSpec, longest: int) -> Knobs:
    """Tiles no larger than the result."""
    height, width = (1, *window_of(spec).split(spec.anchor.shape)[2])[-2:]
    return {
        "tile_x": list(range(1, min(width, longest) + 1)),
        "tile_y": list(range(1, min(height, longest) + 1)),
    }


def walk_taps(kernel: Kernel, taps: Shape, tile: Shape, unroll_all: bool) -> Iterator[Index]:
    """Writes the loops over a window, and yields each tap that is written out inside them."""

    def walk(axis: int, chosen: list[Sequence[Expr]]) -> Iterator[Index]:
        if axis == len(taps):
            yield from itertools.product(*chosen)
            return
        run = int(runs[axis])
        turns, rest = divmod(taps[axis], run)
        with kernel.loop(f"tap{axis}", turns, unroll=1) as turn:
            yield from walk(axis + 1, [*chosen, [turn * run + n for n in range(run)]])
        if rest:
            yield from walk(axis + 1, [*chosen, [expr.const(turns * run + n) for n in range(rest)]])

    runs = _runs(taps, tile, unroll_all)
    return walk(0, [])


@frozen
class WindowReads:
    """Of one item, for one slice."""

    reads: Count
    turns: Count
    fresh: Count
    step: Count
    """The pixels between neighbouring items."""


def window_reads(
    taps: Shape, strides: Shape, dilation: Shape, tile: Counts, unroll_all: Count
) -> WindowReads:
    reads, covered, turns = [], [], []
    for axis, run in enumerate(_runs(taps, tile, unroll_all)):

        def touched(count: Count, axis: int = axis) -> Count:
            span = (tile[axis] - 1) * strides[axis] + (count - 1) * dilation[axis] + 1
            return np.minimum(tile[axis] * count, span)

        covered.append(touched(taps[axis]))
        reads.append(touched(run) * taps[axis] / run)
        turns.append(np.ceil(taps[axis] / run))
    # Along a row, the neighbour brings the rest of the window.
    own = math.prod(covered[:-1]) * tile[-1] * min(strides[-1], taps[-1])
    total = math.prod(reads)
    return WindowReads(total, math.prod(turns), own / total, tile[-1] * strides[-1])


def _runs(taps: Shape, tile: Counts, unroll_all: Count) -> list[Count]:
    """How many taps in a row are written out on each axis.

    At least the axis with the longest tile has several, since there they share reads.
    """
    sides = enumerate(zip(taps, tile, strict=True))
    merits = [
        (((side > 1) & (count > 1)) * 64 + side) * len(taps) + a for a, (count, side) in sides
    ]
    best = functools.reduce(np.maximum, merits)
    return [
        np.where((unroll_all > 0) | (merit == best), count, 1)
        if count <= _LONGEST_UNROLLED_SIDE
        else np.where(merit == best, _RUN_OF_A_LONG_SIDE, 1)
        for count, merit in zip(taps, merits, strict=True)
    ]
