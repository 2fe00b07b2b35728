"""Gather and scatter: windows of a tensor, at starts that another tensor holds."""

import math
from collections.abc import Sequence

from attrs import frozen

from clmlc.errors import ModelError
from clmlc.frontends.tflite.registry import TfliteNode, converts
from clmlc.frontends.tflite.stablehlo.bodies import reduction_in
from clmlc.graph import Node, Shape, constant, elementwise
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.gather import iota, take
from clmlc.ops.movement import (
    broadcast_to,
    move_axis,
    pad_axis,
    pick,
    reshape,
    slice_axes,
    squeeze,
    transpose,
    unsqueeze,
)
from clmlc.ops.scatter import scatter_nd


@frozen
class _Windows:
    """The axes that windows cut come first, as the rows of a table. The whole ones follow."""

    shape: Shape
    sizes: Sequence[int]
    starts: dict[int, Node]
    """By axis, each with the shape of the batch."""
    batch: Shape

    @classmethod
    def of(cls, node: TfliteNode, indexed: Sequence[int], sizes: Sequence[int]) -> "_Windows":
        shape, vectors, axis = node[0].shape, node[1], node.option("IndexVectorDim")
        vectors = unsqueeze(vectors, [-1]) if axis == vectors.type.rank else vectors
        vectors = move_axis(vectors, axis, -1)
        starts = {own: pick(vectors, -1, column) for column, own in enumerate(indexed)}
        fit = all(0 <= size <= extent for size, extent in zip(sizes, shape, strict=True))
        if not fit or len(starts) != vectors.shape[-1] or starts.keys() - range(len(shape)):
            raise ModelError(f"Its windows or its indices do not fit the shape {shape}.")
        return cls(shape, sizes, starts, vectors.shape[:-1])

    @property
    def cut(self) -> list[int]:
        return [a for a, n in enumerate(self.shape) if a in self.starts or self.sizes[a] < n]

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: axis not in self.cut)

    def table(self, x: Node) -> Node:
        moved, count = transpose(x, self.order), len(self.cut)
        return reshape(moved, (math.prod(moved.shape[:count]), *moved.shape[count:]))

    def rows(self, clamps: bool) -> Node:
        """For each window and each place in it. Without `clamps`, -1 for a place outside."""
        shape = (*self.batch, *(self.sizes[axis] for axis in self.cut))
        rows, inside = constant(0, "int32"), constant(True)
        for own, axis in enumerate(self.cut, len(self.batch)):
            extent, size = self.shape[axis], self.sizes[axis]
            start = self.starts.get(axis, constant(0, "int32"))
            start = cast(start, "int32" if start.dtype[-2:] not in ("32", "64") else start.dtype)
            low, high = (0, extent - size) if clamps else (-size * (start.dtype[0] == "i"), extent)
            start = elementwise("minimum", elementwise("maximum", start, low), high)
            place = unsqueeze(cast(start, "int32"), range(-len(self.cut), 0)) + iota(shape, own)
            rows = rows * extent + place
            for side in (
                elementwise("greater_equal", place, 0),
                elementwise("less", place, extent),
            ):
                inside = elementwise("logical_and", inside, side)
        return broadcast_to(rows if clamps else where(inside, rows, -1), shape)

    def axes(self, window_axes: Sequence[int], dropped: Sequence[int]) -> list[int]:
        """For each axis of the windows as `rows` reads them, its place in the op's own tensor."""
        kept = [axis for axis in range(len(self.shape)) if axis not in dropped]
        places = dict(zip(kept, window_axes, strict=True))
        batch = [axis for axis in range(len(self.batch) + len(kept)) if axis not in window_axes]
        return [*batch, *(places[axis] for axis in self.order if axis in places)]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@converts("STABLEHLO_GATHER", picks=True)
def _gather(node: TfliteNode) -> Node:
    """A start is clamped so that its window fits."""
    dropped = node.option("CollapsedSliceDims")
    windows = _Windows.of(node, node.option("StartIndexMap"), node.option("SliceSizes"))
    read = take(windows.table(node[0]), windows.rows(clamps=True), 0)
    read = squeeze(read, [len(windows.batch) + windows.order.index(axis) for axis in dropped])
    return transpose(read, _inverse(windows.axes(node.option("OffsetDims"), dropped)))


@converts("STABLEHLO_SCATTER")
def _scatter(node: TfliteNode) -> Node:
    """An update that lands outside is left out."""
    if len(node.operands) != 3:
        raise ModelError("It must update one tensor.")
    x, updates = node[0], node[2]
    window_axes, dropped = node.option("UpdateWindowDims"), node.option("InsertedWindowDims")
    sizes = [updates.shape[axis] for axis in window_axes]
    for axis in sorted(dropped):
        sizes.insert(axis, 1)
    windows = _Windows.of(node, node.option("ScatterDimsToOperandDims"), sizes)
    # The row -1 is one more, at the end.
    table, rows = pad_axis(windows.table(x), 0, (0, 1)), windows.rows(clamps=False)
    updates = transpose(updates, windows.axes(window_axes, dropped))
    written = scatter_nd(
        table,
        unsqueeze(rows, [-1]),
        reshape(updates, rows.shape + table.shape[1:]),
        reduction_in(node, node.option("UpdateComputationSubgraphIndex")),
    )
    moved = reshape(slice_axes(written, {0: slice(-1)}), [x.shape[a] for a in windows.order])
    return transpose(moved, _inverse(windows.order))
