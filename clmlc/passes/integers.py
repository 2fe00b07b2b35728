"""Gives the integer tensors between kernels their ranges, and 32 bits where those suffice."""

from attrs import evolve

from clmlc.expr.spans import INTEGERS, Span, hull, narrowed
from clmlc.graph import Function, Node
from clmlc.graph.regions import RegionResult
from clmlc.ops.bounds import KernelBounds
from clmlc.passes.precision import function_edges
from clmlc.storage.tensors import DeviceTensor, ScopedGroup

_ALSO_READ = (0, 1)
"""Padding lanes and masked reads give 0, and the tuner makes up tensors of 0 and 1."""


def narrow_integers(function: Function, groups: list[ScopedGroup]) -> list[ScopedGroup]:
    """Inputs and outputs keep their types, and so does what a library reads or writes."""
    bounds, kept = KernelBounds(), function_edges(function)
    for node in function.nodes():
        if isinstance(node.op, RegionResult):
            kept.update((node, *node.args))
    spans: dict[Node, Span] = {}
    for node in (node for scoped in groups for node in scoped.tensors):
        if node.dtype in INTEGERS and node not in kept and (span := bounds.of(node)):
            spans[node] = hull(span, _ALSO_READ)
            bounds.assume(node, spans[node])

    def ranged(tensor: DeviceTensor) -> DeviceTensor:
        if (span := spans.get(tensor.node)) is None:
            return tensor
        placement = evolve(tensor.placement, dtype=narrowed(tensor.node.dtype, span))
        return evolve(tensor, placement=placement, span=span)

    return [
        evolve(scoped, tensors={node: ranged(tensor) for node, tensor in scoped.tensors.items()})
        for scoped in groups
    ]
