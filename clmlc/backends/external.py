"""What a bring-your-own-codegen backend provides, and how its regions become steps."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from attrs import evolve, frozen

from clmlc.backends.assembly import Draft, Lowered, Numbers
from clmlc.graph import Group, Node
from clmlc.graph.regions import Region, RegionResult
from clmlc.passes.partition import Rules
from clmlc.plan import Step
from clmlc.storage.tensors import Stored


@frozen
class Backend:
    rules: Rules
    generate: Callable[[Region, Step], Step]
    """Completes a region's step. Its reads and writes are dense buffers."""


def is_region(group: Group) -> bool:
    return isinstance(group.root.op, RegionResult)


def lower_regions(lowered: Sequence[Lowered], backends: Mapping[str, Backend]) -> list[Lowered]:
    """Gives a step to the first result of each region."""
    outputs = _written_in_place(lowered)
    results: dict[tuple[Region, int], Stored] = {}
    for item in lowered:
        if isinstance(op := (root := item.group.root).op, RegionResult):
            results[op.region, op.index] = outputs.get(root, item.stored[root])

    def finish(item: Lowered) -> Lowered:
        root = item.group.root
        item = evolve(item, stored={n: outputs.get(n, s) for n, s in item.stored.items()})
        if not isinstance(root.op, RegionResult) or root.op.index:
            return evolve(item, drafts=()) if item.stored[root] in outputs.values() else item
        region = root.op.region
        reads = tuple(item.stored[arg] for arg in root.args)
        writes = tuple(results[region, index] for index in range(len(region.results)))
        draft = _draft(region, backends[region.backend], reads, writes)
        return evolve(item, drafts=(draft,))

    return [finish(item) for item in lowered]


def _written_in_place(lowered: Sequence[Lowered]) -> dict[Node, Stored]:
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
            same_type = item.stored[source].placement.dtype == item.stored[root].placement.dtype
            if readers[source] == 1 and same_type:
                outputs[source] = item.stored[root]
    return outputs


def _region_of(node: Node) -> Region | None:
    return node.op.region if isinstance(node.op, RegionResult) else None


def _draft(
    region: Region, backend: Backend, reads: tuple[Stored, ...], writes: tuple[Stored, ...]
) -> Draft:
    def finish(numbers: Numbers) -> Step:
        outline = Step(
            region.name,
            region.backend,
            tuple(dict.fromkeys(name for part in region.composites for name in part.origins)),
            tuple(node.op.name for part in region.composites for node in part.nodes),
            tuple(numbers.tensors[stored] for stored in reads),
            tuple(numbers.tensors[stored] for stored in writes),
        )
        return backend.generate(region, outline)

    return Draft(reads, writes, finish)
