"""Puts the updates of a state in that state's own memory."""

from attrs import evolve

from clmlc.graph import Function, Group, Node, post_order
from clmlc.ops.cast_and_select import Copy
from clmlc.ops.overwrite import Overwrite
from clmlc.storage.placement import Placement
from clmlc.storage.tensors import DeviceTensor, ScopedGroup


def overwrite_in_place(groups: list[ScopedGroup]) -> list[ScopedGroup]:
    views: dict[Node, DeviceTensor] = {}
    for scoped in groups:
        if isinstance((root := scoped.group.root).op, Overwrite):
            old = views.get(root.args[0], scoped.tensors[root.args[0]])
            views[root] = evolve(scoped.tensors[root], view_of=old.owner)
    if not views:
        return groups
    return [evolve(s, tensors={n: views.get(n, t) for n, t in s.tensors.items()}) for s in groups]


def store_updates(
    function: Function, groups: list[ScopedGroup]
) -> tuple[Function, list[ScopedGroup]]:
    """A kernel writes the state itself if it runs after the last reader. Else a copy follows."""
    updates = function.updates
    homes = {
        function.outputs[updates[param.name]]: DeviceTensor(
            param, Placement(param.shape, param.dtype)
        )
        for param in function.params
        if param.name in updates
    }
    if not homes:
        return function, groups
    # Nothing reads an update, so it can wait for all else.
    groups = sorted(groups, key=lambda scoped: homes.keys() >= {*scoped.group.results})
    _check_order(groups)
    last_use = {t.owner: n for n, scoped in enumerate(groups) for t in scoped.tensors.values()}
    copies: dict[Node, Node] = {}
    for number, scoped in enumerate(list(groups)):
        for update in filter(homes.__contains__, scoped.group.results):
            home, own = homes[update], scoped.tensors[update]
            assert update.type == home.node.type, f"{update} cannot be stored in {home.node}"
            is_there = scoped.group.nodes == (update,) and not update.args[0].is_literal
            is_there = is_there and scoped.tensors[update.args[0]].owner == home
            if is_there or last_use.get(home, -1) < number:
                tensors = groups[number].tensors | {update: evolve(own, view_of=home)}
                groups[number] = evolve(scoped, tensors=tensors, is_view=is_there)
                continue
            copy = copies[update] = Node(Copy("output"), (update,), update.type, update.name)
            tensors = {update: own, copy: DeviceTensor(copy, home.placement, view_of=home)}
            groups.append(ScopedGroup(Group((copy,), (update,)), False, tensors))
    return function.with_roots(copies.get(root, root) for root in function.roots), groups


def _check_order(groups: list[ScopedGroup]) -> None:
    """A pass that moved a reader behind a write would give wrong results in silence."""
    latest: dict[DeviceTensor, Node] = {}
    for scoped in (scoped for scoped in groups if not scoped.is_view):
        *others, root = scoped.group.nodes
        read = root.op.read(root.args) if isinstance(root.op, Overwrite) else root.args
        for node in {*read, *(arg for other in others for arg in other.args)} & {
            *scoped.group.inputs
        }:
            version = post_order([node], operands=lambda n: n.args * n.op.is_view)[0]
            is_current = latest.get(scoped.tensors[node].owner, version) is version
            assert is_current, f"{root} reads {node} after it was overwritten"
        if isinstance(root.op, Overwrite):
            latest[scoped.tensors[root].owner] = root
