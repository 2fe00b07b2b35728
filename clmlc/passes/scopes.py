"""Gives every tensor between kernels a memory scope, by the rule of TVM pull request 13153.

A kernel uses textures if any of its ops is blocked. A blocked tensor is a texture if its writer and
all of its readers use textures. Where they disagree it is a buffer, with one copy in a texture.
"""

from collections import defaultdict

from attrs import field, frozen

from clmlc.expr.ranges import Span
from clmlc.graph import Function, Group, Kind, Node
from clmlc.ops.convolution import Filter
from clmlc.ops.elementwise import Copy
from clmlc.passes.fusion import in_launch_order
from clmlc.passes.layout import Layouts
from clmlc.passes.limits import check_padded_size
from clmlc.placement import Placement
from clmlc.target import Target


@frozen
class Stored:
    """A tensor in device memory. A constant has one for each placement that a kernel asks for."""

    node: Node
    placement: Placement
    reason: str = field(default="", eq=False)
    view_of: "Stored | None" = None
    span: Span | None = field(default=None, eq=False)
    """Of its integers. A part of a concatenation has none, since it lies beside unwritten ones."""

    @property
    def owner(self) -> "Stored":
        """The tensor whose memory this is."""
        return self.view_of or self

    @property
    def is_narrowed(self) -> bool:
        """Stored as a half, which it is not in the model."""
        return self.node.type.is_float and self.placement.dtype != self.node.dtype


@frozen
class ScopedGroup:
    group: Group
    uses_textures: bool
    stored: dict[Node, Stored]
    """The group's inputs and its root."""
    is_view: bool = False
    """The root is in place once the inputs are, so there is no kernel."""


def uses_textures(group: Group, layouts: Layouts, target: Target) -> bool:
    return target.textures and any(layouts[node] is not None for node in group.nodes)


def place(node: Node, placement: Placement, target: Target, refusal: str = "") -> Stored:
    """A texture where one is possible, unless there is a `refusal`."""
    if placement.blocked_axis is None:
        return Stored(node, placement, "not blocked")
    check_padded_size(node, placement)
    if refusal or not target.textures:
        return Stored(node, placement, refusal if target.textures else "the target uses buffers")
    return Stored(node, *placement.as_texture(target.texture_spatial_limit))


def insert_copies(
    function: Function, groups: list[Group], layouts: Layouts, target: Target
) -> tuple[Function, list[Group], Layouts]:
    """Gives the kernels that use textures a copy of each tensor that has to stay a buffer."""
    for_buffers = _read_as_buffer(groups, layouts, target)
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


def assign_scopes(
    groups: list[Group], layouts: Layouts, storage: dict[Node, str], target: Target
) -> list[ScopedGroup]:
    for_buffers = _read_as_buffer(groups, layouts, target)
    scoped = []
    for group in groups:
        textures = uses_textures(group, layouts, target)
        constant_axes = _constant_axes(group, layouts)
        stored = {}
        for node in (*group.inputs, group.root):
            axis = constant_axes.get(node) if node.is_constant else layouts[node]
            refused = not textures if node.is_constant else node in for_buffers
            refusal = "a kernel that uses no textures reads it" if refused else ""
            stored[node] = place(node, Placement(node.shape, storage[node], axis), target, refusal)
        scoped.append(ScopedGroup(group, textures, stored))
    return scoped


def _read_as_buffer(groups: list[Group], layouts: Layouts, target: Target) -> set[Node]:
    plain = (group for group in groups if not uses_textures(group, layouts, target))
    return {node for group in plain for node in group.inputs}


def _constant_axes(group: Group, layouts: Layouts) -> dict[Node, int]:
    """A constant is blocked like the ops that read it, if they all agree."""
    asked: dict[Node, set[int | None]] = defaultdict(set)
    for user in group.nodes:
        for arg in user.args:
            if isinstance(user.op, Filter) and arg is user.args[1]:
                asked[arg].add(0)
            axis = layouts[user] if user.op.kind is Kind.ELEMENTWISE else None
            if arg.is_constant and axis is not None:
                axis -= user.type.rank - arg.type.rank
                asked[arg].add(axis if axis >= 0 and arg.shape[axis] > 1 else None)
    return {
        node: axis for node, axes in asked.items() if len(axes) == 1 for axis in axes
        if axis is not None
    }  # fmt: skip
