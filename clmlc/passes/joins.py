"""Gives a concatenation that still needs a kernel to the kernel that makes one of its parts.

That kernel stores its result straight into the whole, and its items share out the other parts
before their loops. The elementwise ops that follow the concatenation come along.
"""

from collections import Counter
from collections.abc import Iterator

from clmlc.graph import Group, Kind, Node
from clmlc.ops.movement import Concatenate
from clmlc.ops.window import WindowOp
from clmlc.passes.fusion import MOST_FUSED_OPS, make_group
from clmlc.passes.layout import Layouts
from clmlc.storage.tensors import ScopedGroup
from clmlc.storage.words import arguments_for

MOST_COPIES = 4
"""For each element that a kernel computes. Beyond that, it has too few items for the copying."""
_MOST_COPIED = 2**19
"""Elements. A larger copy takes longer than the launch that it would save."""


def absorb_concatenations(
    groups: list[ScopedGroup], layouts: Layouts, max_arguments: int
) -> list[ScopedGroup]:
    by_root = {scoped.group.root: scoped for scoped in groups}
    readers = Counter(node for scoped in groups for node in scoped.group.inputs)
    for join in groups:
        if join.is_view or join.group.anchor or not join.group.root.type.is_float:
            continue
        # The widest part leaves the least to copy.
        for part, axis in sorted(_whole_slices(join.group, layouts), key=lambda p: -p[0].type.size):
            maker = by_root.get(part)
            if maker is None or readers[part] > 1 or not _writes_slices(maker.group, axis):
                continue
            if merged := _merged(maker, join, layouts, max_arguments):
                del by_root[part]
                by_root[join.group.root] = merged
                break
    return list(by_root.values())


def may_carry(part: Node, whole: Node) -> bool:
    return whole.type.size - part.type.size <= min(MOST_COPIES * part.type.size, _MOST_COPIED)


def _whole_slices(group: Group, layouts: Layouts) -> Iterator[tuple[Node, int]]:
    """The parts that share no slice with another and that the group uses once, last first."""
    uses = Counter(arg for node in group.nodes for arg in node.args)
    for node in group.nodes:
        axis = layouts[node]
        if not isinstance(node.op, Concatenate) or axis != node.op.axis or axis is None:
            continue
        if not node.type.is_float or not _keeps_places(group, node):
            continue
        end = total = node.shape[axis]
        for part in reversed(node.args):
            start = end - part.shape[axis]
            is_aligned = start % 4 == 0 and (end % 4 == 0 or end == total)
            if is_aligned and uses[part] == 1 and may_carry(part, node):
                yield part, axis
            end = start


def _writes_slices(group: Group, axis: int) -> bool:
    anchor = group.anchor
    if anchor is None or not isinstance(anchor.op, WindowOp) or not anchor.type.is_float:
        return False
    return anchor.op.blocks_axis() == axis and _keeps_places(group, anchor)


def _keeps_places(group: Group, source: Node) -> bool:
    """Whether each element of `source` goes only into the same element of the root."""
    reached = {source}
    for node in group.nodes:
        if not reached.isdisjoint(node.args):
            if node.op.kind is not Kind.ELEMENTWISE or node.shape != source.shape:
                return False
            reached.add(node)
    return True


def _merged(
    maker: ScopedGroup, join: ScopedGroup, layouts: Layouts, max_arguments: int
) -> ScopedGroup | None:
    group = make_group(join.group.root, {*maker.group.nodes, *join.group.nodes}, layouts)
    if len(group.nodes) > MOST_FUSED_OPS or arguments_for(group.inputs) >= max_arguments:
        return None
    # Two kernels can want one constant in different forms.
    if any(join.tensors.get(node, tensor) != tensor for node, tensor in maker.tensors.items()):
        return None
    known = maker.tensors | join.tensors
    # A kernel may not read the image that it writes.
    if any(known[node].owner == known[group.root].owner for node in group.inputs):
        return None
    tensors = {node: known[node] for node in (*group.inputs, group.root)}
    return ScopedGroup(group, maker.uses_textures, tensors)
