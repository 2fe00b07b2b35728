"""Gives a kernel several results, where one of them would take a launch and has no loop."""

from clmlc.graph import Group, Kind, Node
from clmlc.graph.lanes import rearranges
from clmlc.ops.reduction import RowOp
from clmlc.passes.fusion import MOST_FUSED_OPS
from clmlc.passes.layout import writes_slices
from clmlc.storage.tensors import ScopedGroup

_TEMPORARIES = 3
"""The most that a template adds to the arguments of a kernel."""


def join_siblings(groups: list[ScopedGroup], max_arguments: int) -> list[ScopedGroup]:
    """The joined kernel runs in the place of the first, so all that it reads must be there."""
    kept: list[ScopedGroup] = []
    places: dict[Node, int] = {}
    viewed = {t.owner.node for scoped in groups for t in scoped.tensors.values() if t.view_of}
    for second in groups:
        place = max((places.get(node, -1) for node in second.group.inputs), default=-1)
        joined = _joined(kept[place], second, viewed) if place >= 0 else None
        if joined and len(joined.tensors) + _TEMPORARIES <= max_arguments:
            kept[place] = joined
        else:
            place = len(kept)
            kept.append(second)
        places.update(dict.fromkeys(second.group.results, place))
    return kept


def _joined(first: ScopedGroup, second: ScopedGroup, viewed: set[Node]) -> ScopedGroup | None:
    before, after, tensors = first.group, second.group, first.tensors | second.tensors
    results = (*before.results, after.root)
    if first.is_view or second.is_view or len(before.nodes + after.nodes) > MOST_FUSED_OPS:
        return None
    # A kernel may not read the image that it writes, and stores each constant in one way.
    if any(
        n in viewed or tensors[n].view_of or not n.type.is_float or not n.type.size for n in results
    ):
        return None
    if any(tensors[node] != tensor for node, tensor in first.tensors.items()):
        return None
    shared = [node for node in after.inputs if node in before.results]
    if len(shared) > 1 or any(node.op.kind is Kind.OPAQUE for node in before.nodes + after.nodes):
        return None
    is_norm = after.anchor and not before.anchor and not before.also_stored
    if not (_normalises(after, before.root) if is_norm else _follows(after, shared[0])):
        return None
    inputs = dict.fromkeys(n for n in (*before.inputs, *after.inputs) if n not in before.results)
    group = Group(before.nodes + after.nodes, tuple(inputs), before.results)
    joined = ScopedGroup(group, first.uses_textures or second.uses_textures, tensors)
    blocked = {node: tensors[node].placement.blocked_axis for node in results}
    return joined if writes_slices(group, blocked) else None


def _normalises(group: Group, operand: Node) -> bool:
    """A norm writes one element for each of its operand, so it can write that one too."""
    anchor = group.source
    if not (isinstance(anchor.op, RowOp) and anchor.op.keeps_shape and anchor.args == (operand,)):
        return False
    return sum(operand in node.args for node in group.nodes) == 1


def _follows(group: Group, operand: Node) -> bool:
    """Whether each element of the result takes one of `operand`, all by the same moves."""
    if group.anchor:
        return False
    moves: dict[Node, Node] = {operand: operand}
    for node in group.nodes:
        latest = {moves[arg] for arg in node.args if arg in moves}
        if not latest:
            continue
        if rearranges(node):
            moves[node] = node
        elif node.op.kind is Kind.ELEMENTWISE and [x.shape for x in latest] == [node.shape]:
            moves[node] = latest.pop()
        else:
            return False
    return True
