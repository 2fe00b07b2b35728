"""What a bring-your-own-codegen backend provides, and how its regions become steps."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from attrs import evolve, frozen

from clmlc.backends.assembly import LoweredGroup, Numbering, PendingStep
from clmlc.graph import Group, Node
from clmlc.graph.regions import Region, RegionResult
from clmlc.passes.partition import Rules
from clmlc.plan import Step
from clmlc.storage.tensors import DeviceTensor


@frozen
class Backend:
    rules: Rules
    generate: Callable[[Region, Step], Step]
    """Completes a region's step. Its reads and writes are dense buffers."""


def is_region(group: Group) -> bool:
    return isinstance(group.root.op, RegionResult)


def lower_regions(
    lowered: Sequence[LoweredGroup], backends: Mapping[str, Backend]
) -> list[LoweredGroup]:
    """Gives a step to the first result of each region."""
    outputs = _written_in_place(lowered)
    results: dict[tuple[Region, int], DeviceTensor] = {}
    for item in lowered:
        if isinstance(op := (root := item.group.root).op, RegionResult):
            results[op.region, op.index] = outputs.get(root, item.tensors[root])

    def finish(item: LoweredGroup) -> LoweredGroup:
        root = item.group.root
        item = evolve(item, tensors={n: outputs.get(n, s) for n, s in item.tensors.items()})
        if not isinstance(root.op, RegionResult) or root.op.index:
            return (
                evolve(item, pending_steps=()) if item.tensors[root] in outputs.values() else item
            )
        region = root.op.region
        reads = tuple(item.tensors[arg].owner for arg in root.args)
        writes = tuple(results[region, index] for index in range(len(region.results)))
        pending = _pending_step(region, backends[region.backend], reads, writes)
        return evolve(item, pending_steps=(pending,))

    return [finish(item) for item in lowered]


def _written_in_place(lowered: Sequence[LoweredGroup]) -> dict[Node, DeviceTensor]:
    """A result that is only copied to an output of the model can go straight there."""
    readers = Counter(
        node
        for item in lowered
        for node in item.group.inputs
        if not _region_of(node) or _region_of(node) is not _region_of(item.group.root)
    )
    outputs = {}
    for item in lowered:
        root = item.group.root
        if item.group.op_names == ("output",) and _region_of(source := root.args[0]):
            same_type = item.tensors[source].placement.dtype == item.tensors[root].placement.dtype
            # A state may still have readers when the region runs.
            if readers[source] == 1 and same_type and not item.tensors[root].view_of:
                outputs[source] = item.tensors[root]
    return outputs


def _region_of(node: Node) -> Region | None:
    return node.op.region if isinstance(node.op, RegionResult) else None


def _pending_step(
    region: Region,
    backend: Backend,
    reads: tuple[DeviceTensor, ...],
    writes: tuple[DeviceTensor, ...],
) -> PendingStep:
    def finish(numbers: Numbering) -> Step:
        outline = Step(
            region.name,
            region.backend,
            tuple(dict.fromkeys(name for part in region.composites for name in part.origins)),
            tuple(node.op.name for part in region.composites for node in part.nodes),
            tuple(numbers.tensors[tensor] for tensor in reads),
            tuple(numbers.tensors[tensor] for tensor in writes),
        )
        return backend.generate(region, outline)

    return PendingStep(reads, writes, finish)
