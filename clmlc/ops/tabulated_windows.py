"""Layers whose input positions along each axis are a table made at compile time."""

import math
from collections.abc import Sequence

import numpy as np

from clmlc.graph import Array, Node, Shape, constant
from clmlc.ops.cast_and_select import cast
from clmlc.ops.gather import take
from clmlc.ops.movement import reshape
from clmlc.ops.pooling import Pool
from clmlc.ops.reduction import arg_reduce, reduce
from clmlc.ops.resize import Nearest, Resample


def nearest(x: Node, axis: int, positions: Array) -> Node:
    """Picks along an axis, and keeps the layout. Positions past the ends are clamped."""
    extent = x.shape[axis]
    positions, repeats = positions.clip(0, extent - 1), len(positions) // extent
    if not np.array_equal(positions, np.arange(extent).repeat(repeats)):
        return Nearest(axis)(x, constant(positions, "int32"))
    return x if repeats == 1 else Nearest(axis, repeats)(x)


def adaptive_pool(function: str, x: Node, counts: Shape) -> Node:
    """`max` or `avg` on (batch, channels, *space), over regions that overlap where they must."""
    space, rank = x.shape[2:], len(counts)
    if space == counts:
        return x
    if set(counts) == {1}:
        return reduce("max" if function == "max" else "mean", x, range(2, 2 + rank), keepdims=True)
    if not any(extent % count for extent, count in zip(space, counts, strict=True)):
        size = tuple(extent // count for extent, count in zip(space, counts, strict=True))
        padding, dilation = ((0, 0),) * rank, (1,) * rank
        return Pool(function=function, size=size, strides=size, padding=padding, dilation=dilation)(
            x
        )
    for axis, (extent, count) in enumerate(zip(space, counts, strict=True), 2):
        taps = adaptive_regions(extent, count)
        positions = constant(_without_gaps(taps, extent), "int32")
        if function == "max":
            x = reduce("max", take(x, positions, axis), [axis + 1])
        else:
            weights = constant((taps >= 0) / (taps >= 0).sum(1, keepdims=True), "float32")
            x = Resample((axis,), (taps.shape[1],))(x, positions, weights)
    return x


def adaptive_regions(extent: int, count: int) -> Array:
    """A row of positions for each output. A short row ends in -1."""
    outputs = np.arange(count)[:, None]
    starts, ends = outputs * extent // count, -(-(outputs + 1) * extent // count)
    taps = starts + np.arange((ends - starts).max())
    return np.where(taps < ends, taps, -1)


def positions_of_maxima(x: Node, tables: Sequence[Array]) -> Node:
    """Where each region's first maximum lies, among the last axes of `x` taken as one.

    Each of those axes has a table of (outputs, taps). Positions outside the axis do not count.
    """
    rank, flat = len(tables), np.zeros((), int)
    for axis, (table, extent) in enumerate(zip(tables, x.shape[-rank:], strict=True)):
        others = [n for n in range(2 * rank) if n % rank != axis]
        flat = flat * extent + np.expand_dims(_without_gaps(table, extent), others)
    places = constant(flat.reshape(*flat.shape[:rank], -1), "int32")
    rows = reshape(x, (*x.shape[:-rank], math.prod(x.shape[-rank:])))
    best = cast(arg_reduce("max", take(rows, places, -1), -1, keepdims=False), "int32")
    firsts = np.arange(0, flat.size, places.shape[-1]).reshape(places.shape[:-1])
    return take(reshape(places, [-1]), best + firsts, 0)


def _without_gaps(table: Array, extent: int) -> Array:
    """A position outside the axis repeats the first of its row that is inside."""
    inside = (table >= 0) & (table < extent)
    return np.where(inside, table, np.take_along_axis(table, inside.argmax(1)[:, None], 1))
