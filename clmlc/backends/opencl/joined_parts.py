"""A concatenation after an anchor: where the anchor's result lies in it, and what lies beside."""

import math

from attrs import frozen

from clmlc import expr
from clmlc.expr import Expr
from clmlc.graph import Group, Index, Node, Shape
from clmlc.graph.types import replace_at
from clmlc.ops.movement import Concatenate


@frozen
class JoinedParts:
    whole: Node
    axis: int
    own: Node
    """The part that comes from the anchor. It starts a slice, and ends one unless it is last."""

    @property
    def start(self) -> int:
        before = self.whole.args[: self.whole.args.index(self.own)]
        return sum(part.shape[self.axis] for part in before)

    @property
    def other_slices(self) -> int:
        return math.prod(self._other_shape)

    def in_whole(self, index: Index) -> Index:
        """Where an element of the own part lands."""
        return replace_at(index, [self.axis], (index[self.axis] + self.start,))

    def other_slice(self, number: Expr) -> Index:
        """The first element of one of the slices that the other parts fill."""
        index = expr.unravel(number, self._other_shape)
        channel = index[self.axis]
        skipped = expr.select(channel < self.start // 4, 0, self._slices(self.own))
        return replace_at(index, [self.axis], ((channel + skipped) * 4,))

    @property
    def _other_shape(self) -> Shape:
        others = self._slices(self.whole) - self._slices(self.own)
        return tuple(others if a == self.axis else n for a, n in enumerate(self.whole.shape))

    def _slices(self, node: Node) -> int:
        return -(-node.shape[self.axis] // 4)


def joined_parts(group: Group) -> JoinedParts | None:
    reached = {group.anchor}
    for node in group.nodes:
        if own := next((arg for arg in node.args if arg in reached), None):
            if isinstance(node.op, Concatenate):
                return JoinedParts(node, node.op.axis, own)
            reached.add(node)
    return None


def copies_per_slice(group: Group) -> float:
    """How many slices of other parts a kernel writes for each of its anchor's."""
    parts = joined_parts(group)
    return parts.whole.type.size / parts.own.type.size - 1 if parts else 0
