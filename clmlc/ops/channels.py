"""Picking channels by their numbers, in a way that keeps a tensor blocked."""

import numpy as np
from attrs import frozen

from clmlc import expr
from clmlc.expr import INDEX, Expr
from clmlc.graph import Array, Index, Node, Operand, constant
from clmlc.graph.types import replace_at
from clmlc.ops.movement import KeepsAxes, Slice, Take, slice_axes


@frozen
class PickChannels(KeepsAxes, Take):
    """Its indices are a constant vector, none of them negative."""

    name = "pick_channels"

    def lower(self, index: Index, *operands: Operand) -> Expr:
        x, table = operands
        channel = expr.clamp(expr.cast(table[index[self.axis],], INDEX), x.shape[self.axis])
        return x[replace_at(index, [self.axis], (channel,))]


def pick_channels(x: Node, channels: Array, axis: int) -> Node:
    """A slice where that will do. A pick from a pick reads what the first one reads."""
    while (inner := _picked(x, axis)) is not None:
        x, channels = x.args[0], inner[channels]
    if is_run(channels):
        return slice_axes(x, {axis: slice(int(channels[0]), int(channels[-1]) + 1)})
    return PickChannels(axis)(x, constant(channels, "int32"))


def is_run(channels: Array) -> bool:
    return bool((np.diff(channels) == 1).all())


def _picked(node: Node, axis: int) -> Array | None:
    if node.op == PickChannels(axis):
        return node.args[1].value
    if not isinstance(node.op, Slice):
        return None
    pairs = enumerate(zip(node.op.ranges, node.args[0].shape, strict=True))
    is_whole = all(kept == range(extent) for a, (kept, extent) in pairs if a != axis)
    return np.array(node.op.ranges[axis]) if is_whole else None
