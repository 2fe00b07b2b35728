"""Where the elements that a kernel's items make land, after its fused reshapes and transposes."""

from collections.abc import Sequence

from clmlc import expr
from clmlc.graph.core import Node
from clmlc.graph.groups import Group
from clmlc.graph.types import Index, Shape, replace_at


def rearranges(node: Node) -> bool:
    source = node.args[0].type
    return node.op.forward((expr.const(0),) * source.rank, source) is not None


def moves_to(group: Group, result: Node) -> list[Node]:
    """The ops that rearrange the group's source on the way to a result."""
    reached, moves = {group.source}, []
    for node in group.behind(result):
        if not reached.isdisjoint(node.args):
            reached.add(node)
            moves += [node] if rearranges(node) else []
    return moves


def landing(moves: Sequence[Node], index: Index) -> Index:
    for node in moves:
        index = node.op.forward(index, node.args[0].type) or ()
    return index


def lands_whole(moves: Sequence[Node], shape: Shape, axis: int, blocked: int) -> bool:
    """Whether each four elements along `axis` become one slice along `blocked`, in their order."""
    if not moves:
        return axis == blocked
    if shape[axis] % 4 and shape[axis] != moves[-1].shape[blocked]:
        return False
    origin = tuple(expr.variable(f"axis{a}", extent) for a, extent in enumerate(shape))
    first = expr.variable("slice", -(-shape[axis] // 4)) * 4
    start, *others = (landing(moves, replace_at(origin, [axis], (first + n,))) for n in range(4))
    return (start[blocked] % 4).span == (0, 0) and all(
        other == replace_at(start, [blocked], (start[blocked] + n,))
        for n, other in enumerate(others, 1)
    )


def source_axis(group: Group, result: Node, blocked: int) -> int | None:
    """The axis of the group's source that fills the slices of a result, if one does."""
    moves = moves_to(group, result)
    # A concatenation may have widened the source by then.
    shape = (moves[0].args[0] if moves else group.source).shape
    axes = reversed(range(len(shape)))
    return next((axis for axis in axes if lands_whole(moves, shape, axis, blocked)), None)
