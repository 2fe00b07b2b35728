"""Removes the kernels that would only move data, by making tensors views of others.

The parts of a concatenation are written straight into their places in the result, a range of
channels that starts a slice is read where it lies, and a reshape of a flat buffer is that buffer.
"""

import itertools
from collections import Counter, defaultdict

from attrs import evolve

from clmlc.graph import Kind, Node
from clmlc.ops.movement import Concatenate, Reshape, Slice
from clmlc.passes.fusion import make_group
from clmlc.passes.joins import may_carry
from clmlc.passes.layout import Layouts
from clmlc.storage.tensors import DeviceTensor, ScopedGroup


def share_storage(groups: list[ScopedGroup], layouts: Layouts) -> list[ScopedGroup]:
    readers = Counter(node for scoped in groups for node in scoped.group.inputs)
    apart = {s.group: pair for s in groups if (pair := _computed_part_apart(s, layouts, readers))}
    shared = _as_views([each for s in groups for each in apart.get(s.group, (s,))])
    in_place = {scoped.group.root for scoped in shared if scoped.is_view}
    kept = {group: pair for group, pair in apart.items() if group.root in in_place}
    if len(kept) == len(apart):
        return shared
    return _as_views([each for s in groups for each in kept.get(s.group, (s,))])


def _computed_part_apart(
    join: ScopedGroup, layouts: Layouts, readers: Counter[Node]
) -> tuple[ScopedGroup, ScopedGroup] | None:
    """A kernel that computes one part, as by resizing, need not copy the others."""
    group, root = join.group, join.group.root
    if not isinstance(root.op, Concatenate) or group.anchor:
        return None
    computed = [part for part in root.args if part in group.nodes]
    if len(computed) != 1 or layouts[part := computed[0]] != root.op.axis:
        return None
    # There, `joins` saves the whole launch.
    if any(readers[other] == 1 and may_carry(other, root) for other in root.args):
        return None
    placement = evolve(join.tensors[root].placement, shape=part.shape)
    known = join.tensors | {part: DeviceTensor(part, placement)}
    first, second = (
        evolve(join, group=half, tensors={n: known[n] for n in (*half.inputs, half.root)})
        for half in (
            make_group(part, set(group.nodes) - {root}, layouts),
            make_group(root, {root}, layouts),
        )
    )
    return first, second


def _as_views(groups: list[ScopedGroup]) -> list[ScopedGroup]:
    views = _Views(groups)
    for scoped in groups:
        if _is_only(scoped, Reshape):
            views.try_reshape(scoped)
    joins = [scoped for scoped in groups if _is_only(scoped, Concatenate)]
    # The largest first, so that a concatenation of fewer parts finds them in place already.
    for scoped in sorted(joins, key=lambda scoped: -scoped.group.root.type.size):
        views.try_concatenation(scoped)
    # Last, since their operands may have moved into a concatenation.
    for scoped in filter(_is_channel_range, groups):
        views.try_channel_range(scoped)
    return [
        evolve(
            scoped,
            tensors={node: views.of.get(node, tensor) for node, tensor in scoped.tensors.items()},
            is_view=scoped.group.root in views.without_kernel,
        )
        for scoped in groups
    ]


def _is_only(scoped: ScopedGroup, op: type) -> bool:
    return len(scoped.group.nodes) == 1 and isinstance(scoped.group.root.op, op)


def _is_channel_range(scoped: ScopedGroup) -> bool:
    """Whether the group only cuts the blocked axis, from the start of a slice on."""
    root = scoped.group.root
    if len(scoped.group.nodes) > 1 or not isinstance(root.op, Slice) or not root.type.is_float:
        return False
    (operand,), axis = root.args, scoped.tensors[root].placement.blocked_axis
    return axis is not None and all(
        kept.step == 1 and (kept.start % 4 == 0 if a == axis else len(kept) == operand.shape[a])
        for a, kept in enumerate(root.op.ranges)
    )


class _Views:
    def __init__(self, groups: list[ScopedGroup]) -> None:
        self.of: dict[Node, DeviceTensor] = {}
        self.without_kernel: set[Node] = set()
        self._writers = {scoped.group.root: scoped for scoped in groups}
        self._readers: dict[Node, list[ScopedGroup]] = defaultdict(list)
        for scoped in groups:
            for node in scoped.group.inputs:
                self._readers[node].append(scoped)

    def try_reshape(self, scoped: ScopedGroup) -> None:
        root = scoped.group.root
        (operand,) = root.args
        if operand.is_constant or any(_is_opaque(reader) for reader in self._readers[root]):
            return
        source, result = self.of.get(operand, scoped.tensors[operand]), scoped.tensors[root]
        if (
            source.placement.blocked_axis is None
            and source.placement.dtype == result.placement.dtype
        ):
            self.of[root] = evolve(result, view_of=source.owner)
            self.without_kernel.add(root)

    def try_channel_range(self, scoped: ScopedGroup) -> None:
        root = scoped.group.root
        assert isinstance(root.op, Slice)
        (operand,) = root.args
        source, own = self.of.get(operand, scoped.tensors[operand]), scoped.tensors[root].placement
        whole = source.placement
        if root in self.of or (own.dtype, own.is_image) != (whole.dtype, whole.is_image):
            return
        written = (self.of.get(reader.group.root) for reader in self._readers[root])
        if any(other and other.owner == source.owner for other in written):
            return
        assert whole.blocked_axis is not None
        placement = evolve(whole, start=whole.start + root.op.ranges[whole.blocked_axis].start)
        self.of[root] = DeviceTensor(root, placement, "a range of channels", source.owner)
        self.without_kernel.add(root)

    def try_concatenation(self, scoped: ScopedGroup) -> None:
        root = scoped.group.root
        whole = self.of.get(root, scoped.tensors[root])
        axis = whole.placement.blocked_axis
        assert isinstance(root.op, Concatenate)
        if axis != root.op.axis or any(part.shape[axis] % 4 for part in root.args[:-1]):
            return
        if len(set(root.args)) < len(root.args) or not all(p in self._writers for p in root.args):
            return
        # In place, such a part would need a kernel to copy it there.
        if any(_is_channel_range(self._writers[part]) for part in root.args):
            return
        offsets = [0, *itertools.accumulate(part.shape[axis] for part in root.args[:-1])]
        first = self.of.get(root.args[0])
        if first is not None and root not in self.of:
            if not all(part in self.of for part in root.args):
                return
            whole = evolve(first, node=root)
        wanted = {root: whole}
        for part, offset in zip(root.args, offsets, strict=True):
            placement = evolve(whole.placement, start=whole.placement.start + offset)
            wanted[part] = DeviceTensor(part, placement, "a part of a concatenation", whole.owner)
        if all(self._may_move(node, wanted, root) for node in wanted):
            self.of.update(wanted)
            self.without_kernel.add(root)

    def _may_move(self, node: Node, wanted: dict[Node, DeviceTensor], join: Node) -> bool:
        place, writer = wanted[node], self._writers[node]
        if node in self.of:
            return self.of[node] == place
        own, new = writer.tensors[node].placement, place.placement
        if (own.blocked_axis, own.dtype) != (new.blocked_axis, new.dtype):
            return False
        # A kernel may not read the image that it writes.
        neighbours = [] if node is join else list(writer.group.inputs)
        neighbours += [
            reader.group.root
            for reader in self._readers[node]
            if reader.group.root is not join and reader.group.root not in self.without_kernel
        ]
        places = (wanted.get(other) or self.of.get(other) for other in neighbours)
        shared = any(other and other.owner == place.owner for other in places)
        return own.is_image == new.is_image and not shared


def _is_opaque(scoped: ScopedGroup) -> bool:
    return any(node.op.kind is Kind.OPAQUE for node in scoped.group.nodes)
