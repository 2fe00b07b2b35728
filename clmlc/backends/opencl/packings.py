"""How earlier entries have packed a weight, and what a later one pays to pack it otherwise."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from attrs import evolve

from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates import Config, Template
from clmlc.graph import Node
from clmlc.graph.identity import remembered
from clmlc.plan import ITEM_SIZES
from clmlc.storage.placement import Placement

Packings = Mapping[Hashable, frozenset[Placement]]
"""By a layer's weight: the forms in which that layer's constants are stored."""

_READS_A_COPY = 64
"""Another copy must save, in each run, the time of reading it from memory so many times."""
_SAMPLES = 61


def knowing(specs: Sequence[KernelSpec], packings: Packings) -> list[KernelSpec]:
    if not packings:
        return list(specs)
    forms = ((packings.get(weight, ()) for weight in _weights_of(spec)) for spec in specs)
    return [evolve(s, packed=frozenset().union(*own)) for s, own in zip(specs, forms, strict=True)]


def with_those_of(
    packings: Packings, layers: Iterable[tuple[KernelSpec, Template, Config]]
) -> Packings:
    known = dict(packings)
    for spec, template, config in layers:
        for weight in _weights_of(spec):
            known[weight] = known.get(weight, frozenset()) | _forms(spec, template, config)
    return known


def surcharge(spec: KernelSpec, template: Template, config: Config) -> float:
    """In microseconds. Nothing for the first entry that has the weight."""
    if not spec.packed:
        return 0
    added = _forms(spec, template, config) - spec.packed
    size = sum(form.elements * ITEM_SIZES[form.dtype] for form in added)
    return _READS_A_COPY * size * spec.target.profile.rates.memory_byte


def _forms(spec: KernelSpec, template: Template, config: Config) -> frozenset[Placement]:
    placed = template.place(evolve(spec, is_sketch=True), config)
    return frozenset(t.placement for node, t in placed.tensors.items() if node.is_constant)


def _weights_of(spec: KernelSpec) -> list[Hashable]:
    """A few elements of its largest constants. A false match costs speed, and nothing else."""
    constants = [node for node in spec.group.inputs if node.is_constant and spec.group.anchor]
    largest = max((node.type.size for node in constants), default=0)
    return [(node.type, _few_elements(node)) for node in constants if node.type.size == largest]


@remembered
def _few_elements(weight: Node) -> bytes:
    corner = weight.read(tuple(slice(0, min(extent, _SAMPLES)) for extent in weight.shape))
    return corner.ravel()[:: corner.size // _SAMPLES + 1].tobytes()
