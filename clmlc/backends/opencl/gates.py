"""Two products of one row whose results only meet each other, as a gated layer's gate and up do.

They become one layer, whose template computes both in one kernel or each in its own. The product
that is not the anchor is its twin.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence

from attrs import evolve

from clmlc.backends.opencl.kernel_spec import KernelSpec, watching
from clmlc.graph import Group, Kind, Node
from clmlc.passes.fusion import MOST_FUSED_OPS
from clmlc.storage.placement import Placement
from clmlc.storage.tensors import DeviceTensor


def join_gates(
    specs: Sequence[KernelSpec], suits: Callable[[KernelSpec], bool], roots: Collection[Node]
) -> list[KernelSpec]:
    uses = Counter(tensor.owner.node for spec in specs for tensor in spec.tensors.values())
    free = {spec.group.root: spec for spec in specs if suits(spec)}
    joined: dict[KernelSpec, KernelSpec | None] = {}
    for second in list(free.values()):
        for first in filter(None, map(free.get, second.group.inputs)):
            # Its writer and its reader.
            is_private = uses[first.group.root] == 2 and first.group.root not in roots
            if is_private and (both := _joined(first, second)):
                joined |= {first: None, second: both}
                del free[first.group.root], free[second.group.root]
                break
    kept = [own for spec in specs if (own := joined.get(spec, spec))]
    # No watch bounds what is no longer stored, so a later kernel may now need one.
    return watching(kept) if joined else kept


def _joined(first: KernelSpec, second: KernelSpec) -> KernelSpec | None:
    middle, (x, weight), (own_x, own_weight) = (
        first.group.root,
        *(s.anchor.args for s in (first, second)),
    )
    nodes, tensors = first.group.nodes + second.group.nodes, first.tensors | second.tensors
    if x is not own_x or weight.type != own_weight.type or len(nodes) > MOST_FUSED_OPS:
        return None
    if _turns_of(first) != _turns_of(second):
        return None
    if not (_is_pointwise(first) and _is_pointwise(second)):
        return None
    # It runs in the place of the second, and a constant is stored in one way.
    others = (node for node in first.group.inputs if node is not x)
    if not all(node.is_constant and tensors[node] == first.tensors[node] for node in others):
        return None
    inputs = (node for node in (*first.group.inputs, *second.group.inputs) if node is not middle)
    del tensors[middle]
    group = Group(nodes, tuple(dict.fromkeys(inputs)))
    both = evolve(second, group=group, tensors=tensors)
    return both if both.has_room_for(1) else None


def _turns_of(spec: KernelSpec) -> Hashable:
    """What the loop over the depth has to suit."""
    packed = spec.packed_weights[spec.anchor.args[1]]
    return packed.bits, packed.blocks, packed.offsets is None


def _is_pointwise(spec: KernelSpec) -> bool:
    """Whether it is an anchor, and then only ops on that one's own elements."""
    anchor, *tail = spec.group.nodes
    is_plain = anchor is spec.anchor and not spec.group.also_stored
    return is_plain and all(n.op.kind is Kind.ELEMENTWISE and n.shape == anchor.shape for n in tail)


def twin_of(spec: KernelSpec) -> Node | None:
    first, anchor = spec.group.nodes[0], spec.anchor
    is_alike = first is not anchor and first.op == anchor.op and first.args[0] is anchor.args[0]
    return first if is_alike else None


def with_stored_twin(spec: KernelSpec) -> KernelSpec:
    twin = spec.group.nodes[0]
    return spec.with_tensors(DeviceTensor(twin, Placement(twin.shape, "float32"), "not blocked"))


def apart(spec: KernelSpec) -> list[KernelSpec]:
    """The twin alone, and then the rest."""
    twin, *rest = spec.group.nodes
    stored = with_stored_twin(spec)
    return [
        evolve(stored, group=Group((twin,), twin.args), may_overflow=False),
        evolve(stored, group=Group(tuple(rest), (*spec.group.inputs, twin))),
    ]
