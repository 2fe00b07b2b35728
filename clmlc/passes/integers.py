"""Gives the integer tensors between kernels their ranges, and 32 bits where those suffice."""

from attrs import evolve

from clmlc.expr.ranges import INTEGERS, Span, hull, narrowed
from clmlc.graph import Function, Node
from clmlc.graph.regions import RegionResult
from clmlc.ops.bounds import KernelBounds
from clmlc.storage.tensors import ScopedGroup, Stored

_ALSO_READ = (0, 1)
"""Padding lanes and masked reads give 0, and the tuner makes up tensors of 0 and 1."""


def narrow_integers(function: Function, groups: list[ScopedGroup]) -> list[ScopedGroup]:
    """Inputs and outputs keep their types, and so does what a library reads or writes."""
    bounds, kept = KernelBounds(), {*function.params, *function.roots}
    for node in function.nodes():
        if isinstance(node.op, RegionResult):
            kept.update((node, *node.args))
    spans: dict[Node, Span] = {}
    for node in (node for scoped in groups for node in scoped.stored):
        if node.dtype in INTEGERS and node not in kept and (span := bounds.of(node)):
            spans[node] = hull(span, _ALSO_READ)
            bounds.assume(node, spans[node])

    def ranged(stored: Stored) -> Stored:
        if (span := spans.get(stored.node)) is None:
            return stored
        placement = evolve(stored.placement, dtype=narrowed(stored.node.dtype, span))
        return evolve(stored, placement=placement, span=span)

    return [
        evolve(scoped, stored={node: ranged(stored) for node, stored in scoped.stored.items()})
        for scoped in groups
    ]
