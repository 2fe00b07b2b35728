"""All that a template is told of the kernel to write: its ops, its tensors and its target."""

import functools
from collections.abc import Sequence
from typing import Any

from attrs import evolve, frozen

from clmlc.backends.external import is_region
from clmlc.backends.overflow import may_overflow, most_tensors
from clmlc.graph import Group, Node, post_order
from clmlc.graph.lanes import source_axis
from clmlc.storage.placement import Placement
from clmlc.storage.tensors import DeviceTensor, ScopedGroup, place
from clmlc.storage.words import PackedWeight, arguments_for, packed_operand
from clmlc.target import Target

_LONG_FUNCTIONS = ("gelu", "gelu_tanh", "erf", "tanh", "softplus", "power", "sin", "cos")


@frozen(eq=False)
class KernelSpec:
    group: Group
    tensors: dict[Node, DeviceTensor]
    uses_textures: bool
    target: Target
    precision: str
    is_view: bool = False
    sparse: bool | None = None
    """Whether a pruned layer runs sparse; None leaves that to tuning."""
    may_overflow: bool = False
    """Whether its kernel has to watch the values that it stores."""
    packed: frozenset[Placement] = frozenset()
    """How the module's earlier entries store its constants."""
    is_forced: bool = False
    """A test asks for its template, which then takes even what it could never speed up."""
    is_sketch: bool = False
    """It is only to be priced, so the constants that a template derives need no values."""
    own: Any = None
    """What a template's `place` made for its other methods."""

    @classmethod
    def of_all(
        cls, groups: Sequence[ScopedGroup], target: Target, precision: str, sparse: bool | None
    ) -> list["KernelSpec"]:
        specs = [
            cls(s.group, dict(s.tensors), s.uses_textures, target, precision, s.is_view, sparse)
            for s in groups
        ]
        return watching(specs)

    @property
    def anchor(self) -> Node:
        assert self.group.anchor is not None
        return self.group.anchor

    @functools.cached_property
    def written_axis(self) -> int | None:
        """Of the group's source: the one along which four elements make a slice of a result."""
        for result in self.group.results:
            if (blocked := self.tensors[result].placement.blocked_axis) is not None:
                return source_axis(self.group, result, blocked)
        return None

    @functools.cached_property
    def packed_weights(self) -> dict[Node, PackedWeight]:
        """The inputs that are stored as words. Of several readers, the anchor decides how."""
        users = sorted(self.group.nodes, key=lambda node: node is self.group.anchor)
        return {
            weight: packed
            for user in users
            for position, weight in enumerate(user.args)
            if (packed := packed_operand(user, position, self.target))
        }

    @property
    def needs_kernel(self) -> bool:
        return not self.is_view and not is_region(self.group) and self.group.root.type.size > 0

    @property
    def has_long_tail(self) -> bool:
        """Whether a copy of the tail for each sum would slow the build, or spill."""
        tail = self.group.nodes[self.group.nodes.index(self.anchor) :]
        return bool(self.group.also_stored) or any(n.op.name in _LONG_FUNCTIONS for n in tail)

    @property
    def computes_in_half(self) -> bool:
        """Whether the anchor's products and sums may be half, where the device can do that."""
        read = post_order(self.anchor.args, operands=lambda n: () if n in self.tensors else n.args)
        operands = [self.tensors[node] for node in read if node in self.tensors]
        return self.precision == "float16" and all(s.placement.dtype == "float16" for s in operands)

    @property
    def priced_in_half(self) -> bool:
        return self.target.profile.hardware.has_half_arithmetic and self.computes_in_half

    def has_room_for(self, temporaries: int) -> bool:
        """Among the arguments of its kernel."""
        return arguments_for(self.tensors) + temporaries <= most_tensors(
            self.target, self.precision
        )

    def with_tensors(self, *tensors: DeviceTensor) -> "KernelSpec":
        return evolve(self, tensors={**self.tensors, **{t.node: t for t in tensors}})

    def with_temporaries(self, *nodes: Node) -> "KernelSpec":
        """Flat buffers, which one kernel of a template leaves for the next."""
        flat = (DeviceTensor(n, Placement(n.shape, n.dtype), "not blocked") for n in nodes)
        return self.with_tensors(*flat)

    def with_packed(
        self, node: Node, axis: int, texture: bool, order: tuple[int, ...] | None = None
    ) -> "KernelSpec":
        """An operand is stored in blocks along `axis`, if it is a constant."""
        if not node.is_constant or node not in self.tensors:
            return self
        if packed := self.packed_weights.get(node):
            parts = (self.place(*pair, texture) for pair in packed.placements(order).items())
            return self.with_tensors(*(evolve(part, part_of=node) for part in parts))
        wanted = Placement(node.shape, self.tensors[node].placement.dtype, axis, order)
        return self.with_tensors(self.place(node, wanted, texture))

    def place(self, node: Node, wanted: Placement, texture: bool) -> DeviceTensor:
        refusal = "" if texture else "its kernel's template asks for a buffer"
        tensor = place(node, wanted, self.target, refusal)
        if wanted.order is None or not tensor.placement.is_image:
            return tensor
        # A template reorders axes to have the last of them alone along an image's rows.
        rows = evolve(wanted, scope="global.texture")
        if max(rows.image_size) >= self.target.texture_spatial_limit:
            return tensor
        return DeviceTensor(node, rows, "its kernel's template asks for this folding")


def watching(specs: Sequence[KernelSpec]) -> list[KernelSpec]:
    """All kernels of a function, in their order, each knowing whether it may overflow."""
    watched = may_overflow((s.group, s.tensors) for s in specs if s.precision != "float32")
    return [evolve(spec, may_overflow=spec.group.root in watched) for spec in specs]
