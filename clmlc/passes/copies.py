"""Adds a copy where a kernel that uses textures reads a tensor that has to stay a buffer."""

from clmlc.graph import Function, Group, Node
from clmlc.ops.cast_and_select import Copy
from clmlc.passes.fusion import in_launch_order
from clmlc.passes.layout import Layouts
from clmlc.passes.scopes import read_as_buffer, uses_textures
from clmlc.storage.placement import Placement
from clmlc.storage.tensors import place
from clmlc.target import Target


def insert_copies(
    function: Function, groups: list[Group], layouts: Layouts, target: Target
) -> tuple[Function, list[Group], Layouts]:
    for_buffers = read_as_buffer(groups, layouts, target)
    rebuilt: dict[Node, Node] = {}
    copies: dict[Node, Node] = {}
    new_layouts = dict(layouts)
    new_groups = []
    for group in groups:
        seen_as = {node: rebuilt.get(node, node) for node in group.inputs}
        if uses_textures(group, layouts, target):
            for node in group.inputs:
                wanted = Placement(node.shape, node.dtype, layouts[node])
                if node not in for_buffers or not place(node, wanted, target).placement.is_image:
                    continue
                if node not in copies:
                    op, source = Copy("copy", layouts[node]), seen_as[node]
                    copies[node] = Node(op, (source,), node.type, f"{node.name}/texture")
                    new_layouts[copies[node]] = layouts[node]
                    new_groups.append(Group((copies[node],), (source,)))
                seen_as[node] = copies[node]
        for node in group.nodes:
            seen_as[node] = node.with_args(*(seen_as.get(arg, arg) for arg in node.args))
            new_layouts[seen_as[node]] = layouts[node]
        rebuilt[group.root] = seen_as[group.root]
        new_groups.append(
            Group(tuple(seen_as[n] for n in group.nodes), tuple(seen_as[n] for n in group.inputs))
        )
    function = function.rebuilt(rebuilt)
    return function, in_launch_order(function, new_groups), new_layouts
