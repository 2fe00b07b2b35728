"""Running sums, products and extremes."""

import numpy as np
from attrs import field, frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.expr import Expr
from clmlc.graph import Array, Index, Kind, Node, Op, Operand, TensorType, elementwise
from clmlc.graph.type_rules import check, normalize_axis
from clmlc.graph.types import replace_at
from clmlc.ops import movement
from clmlc.ops.reduction import PAIRWISE

_LONGEST_DIRECT = 128
_BLOCK = 32


@frozen
class Cumulative(Op):
    """Each element loops over all before it, so `cumulative` cuts a long axis into blocks."""

    kind = Kind.ANCHOR
    function: str = field(repr=False)
    axis: int

    @property
    def name(self) -> str:
        return f"cum{self.function}"

    def infer(self, *types: TensorType) -> TensorType:
        check(self, types[0].dtype != "bool", "cast bool to a number")
        return types[0]

    def reference(self, *arrays: Array) -> ArrayLike:
        wide = np.float64 if arrays[0].dtype.kind == "f" else None
        return getattr(np, PAIRWISE[self.function]).accumulate(arrays[0], self.axis, wide)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        return expr.reduce_first(
            self.function,
            "c",
            index[self.axis] + 1,
            lambda n: operands[0][replace_at(index, [self.axis], (n,))],
        )


def cumulative(
    function: str, x: Node, axis: int, exclusive: bool = False, reverse: bool = False
) -> Node:
    """`function` is `sum`, `prod`, `max` or `min`."""
    axis = normalize_axis(axis, x.type.rank)
    if reverse:
        return movement.flip(
            cumulative(function, movement.flip(x, [axis]), axis, exclusive), [axis]
        )
    extent = x.shape[axis]

    def padded(before: int, after: int) -> Node:
        return movement.pad_axis(x, axis, (before, after), expr.identity(function, x.dtype).value)

    if exclusive and extent:
        return cumulative(function, padded(1, -1), axis)
    if extent <= _LONGEST_DIRECT:
        return Cumulative(function, axis)(x)
    whole = padded(0, -extent % _BLOCK)
    split = (*x.shape[:axis], whole.shape[axis] // _BLOCK, _BLOCK, *x.shape[axis + 1 :])
    within = Cumulative(function, axis + 1)(movement.reshape(whole, split))
    totals = movement.slice_axes(within, {axis + 1: slice(-1, None)})
    joined = elementwise(PAIRWISE[function], within, cumulative(function, totals, axis, True))
    return movement.slice_axes(movement.reshape(joined, whole.shape), {axis: slice(extent)})
