"""Gives each kernel its schedule: a tuned one where there is a record, else the default."""

import hashlib
import warnings
from collections.abc import Collection, Hashable, Sequence

from attrs import evolve

from clmlc.backends.external import is_region
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.pricing import Schedule, candidates, default_schedule, ranked
from clmlc.backends.opencl.templates import TEMPLATES, Config, Template
from clmlc.backends.opencl.templates.base import Knobs
from clmlc.backends.opencl.templates.sparse import density_of
from clmlc.backends.opencl.tuning_records import TuningRecord, for_device
from clmlc.errors import ClmlcWarning
from clmlc.graph import Node
from clmlc.plan import SCOPES
from clmlc.storage.tensors import DeviceTensor
from clmlc.target import Target

INPUT_SCOPE = "input_scope"
"""A knob of every template: the scope of the kernel's first input."""
_UNLESS_NAMED = {"stage": 0, "parts": 1, "sharers": 1}
"""A record from before these knobs was timed with these values."""


def workload_of(spec: KernelSpec) -> str:
    """Equal for the layers that one schedule suits: the same ops on tensors of the same shapes."""
    group = spec.group
    numbers = {node: number for number, node in enumerate((*group.inputs, *group.nodes))}
    # An integer counts with the model's type, whatever its range lets it be stored in.
    dtypes = {n: s.placement.dtype if n.type.is_float else n.dtype for n, s in spec.tensors.items()}
    # The rows of a product count as flat, even where they are stored by slices.
    axes = {
        n: None if s.placement.order else s.placement.blocked_axis for n, s in spec.tensors.items()
    }
    tensors = [(node.shape, node.is_constant, dtypes[node], axes[node]) for node in spec.tensors]
    ops = [(n.op.name, repr(n.op), [numbers.get(arg) for arg in n.args]) for n in group.nodes]
    text = repr((tensors, ops, spec.uses_textures, spec.target.kind))
    text += "".join(str(numbers[node]) for node in group.also_stored)
    if (density := density_of(spec)) is not None:
        text += f"{density:.1f}"
    text += "".join(
        f"{p.bits}{p.blocks}{len(p.placements())}" for p in spec.packed_weights.values()
    )
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def describe(spec: KernelSpec) -> str:
    operands = spec.group.anchor.args if spec.group.anchor else [spec.group.root]
    shapes = " ".join("x".join(map(str, node.shape)) for node in operands)
    return f"{'+'.join(spec.group.op_names)} {shapes}"


def knobs_of(spec: KernelSpec, template: Template) -> Knobs:
    """The template's knobs, and the scopes that its input can take."""
    knobs = template.knobs(spec)
    if (node := _first_input(spec)) is not None:
        placements = (evolve(spec.tensors[node].placement, scope=scope, wrap=0) for scope in SCOPES)
        limit = spec.target.texture_spatial_limit
        fitting = [p.scope for p in placements if not p.is_image or max(p.image_size) < limit]
        knobs[INPUT_SCOPE] = ["", *fitting]
    return knobs


def rescoped(spec: KernelSpec, config: Config) -> dict[Node, DeviceTensor]:
    """The input that a config moves to another scope, if there is one."""
    node = _first_input(spec)
    if node is None or not config.get(INPUT_SCOPE):
        return {}
    placement = evolve(spec.tensors[node].placement, scope=config[INPUT_SCOPE], wrap=0)
    return {node: DeviceTensor(node, placement, "a tuning record asks for this scope")}


def schedule_from(
    spec: KernelSpec, record: TuningRecord, disabled: Collection[str] = ()
) -> Schedule | None:
    """None if the record names the default, or no longer fits the template or the target.

    The cost model chooses the other knobs that the record leaves out.
    """
    template = next((t for t in candidates(spec, disabled) if t.name == record.template), None)
    if template is None:
        return None
    knobs = knobs_of(spec, template)
    given = {
        name: value for name, value in (_UNLESS_NAMED | record.config).items() if name in knobs
    }
    for name, value in given.items():
        if not any(type(value) is type(v) and value == v for v in knobs[name]):
            message = (
                f"A tuning record gives {describe(spec)} the {name} {value!r}, which is not one "
                f"of {list(knobs[name])}. That layer keeps its default; tune it again."
            )
            warnings.warn(message, ClmlcWarning, stacklevel=1)
            return None
    completed = next(ranked(spec, [template], given), None)
    return completed and Schedule(template, {**completed.config, **given})


def narrowed_to(
    forced: Sequence[str], spec: KernelSpec, disabled: Collection[str]
) -> tuple[KernelSpec, Collection[str]]:
    """`spec` and `disabled`, leaving no choice but the first of `forced` that can write it."""
    usable = (t for name in forced for t in TEMPLATES if t.name == name and name not in disabled)
    own = evolve(spec, is_forced=True) if forced else spec
    template = next((t for t in usable if t.accepts(own)), None)
    if template is None:
        return spec, disabled
    others = [other.name for other in TEMPLATES if other is not template]
    # Unless it is asked for, the sparse template is no layer's default.
    return evolve(own, sparse=True) if template.name == "sparse" else own, others


def choose_schedules(
    specs: Sequence[KernelSpec],
    records: Sequence[TuningRecord] | None,
    disabled: Collection[str] = (),
    forced: Sequence[str] = (),
    is_tuned: bool = False,
) -> list[tuple[KernelSpec, Schedule | None]]:
    """It warns if no record fits, unless the model `is_tuned` in some other part."""
    workloads, latest = list(map(workload_of, specs)), {}
    if records is not None and specs:
        latest = _latest_records(specs[0], workloads, records, is_tuned)
    chosen: dict[Hashable, Schedule] = {}

    def choose(spec: KernelSpec, workload: str) -> Schedule:
        key = (workload, spec.packed, *(tensor.placement for tensor in spec.tensors.values()))
        if key not in chosen:
            spec, left_out = narrowed_to(forced, spec, disabled)
            tuned = workload in latest and schedule_from(spec, latest[workload], left_out)
            chosen[key] = tuned or default_schedule(spec, left_out)
        return chosen[key]

    schedules = [
        choose(spec, workload) if spec.needs_kernel else None
        for spec, workload in zip(specs, workloads, strict=True)
    ]
    fixed = {s.view_of.node for spec in specs for s in spec.tensors.values() if s.view_of}
    fixed.update(node for spec in specs if is_region(spec.group) for node in spec.tensors)
    moved: dict[Node, DeviceTensor] = {}
    # Where the readers of a tensor ask for different scopes, the first one wins.
    for spec, schedule in zip(specs[::-1], schedules[::-1], strict=True):
        asked = rescoped(spec, schedule.config) if schedule else {}
        moved.update((node, tensor) for node, tensor in asked.items() if node not in fixed)
    return [
        (evolve(spec, tensors={n: moved.get(n, s) for n, s in spec.tensors.items()}), schedule)
        for spec, schedule in zip(specs, schedules, strict=True)
    ]


def _latest_records(
    spec: KernelSpec, workloads: Sequence[str], records: Sequence[TuningRecord], is_tuned: bool
) -> dict[str, TuningRecord]:
    wanted = {(workload, spec.precision) for workload in workloads}
    matching = [record for record in records if (record.workload, record.precision) in wanted]
    latest = {record.workload: record for record in for_device(matching, spec.target)}
    if not latest and not is_tuned:
        warnings.warn(_why_none_fits(matching, spec.target), ClmlcWarning, stacklevel=3)
    return latest


def _first_input(spec: KernelSpec) -> Node | None:
    node = next(iter(spec.group.inputs), None)
    if node is None or node.is_constant or not spec.uses_textures:
        return None
    tensor = spec.tensors[node]
    return node if tensor.placement.is_image and tensor.view_of is None else None


def _why_none_fits(matching: Sequence[TuningRecord], target: Target) -> str:
    device = target.device_name or "an Adreno"
    why = "None is for this model with these shapes, this target and this precision"
    if matching:
        names = " and ".join(dict.fromkeys(repr(record.device) for record in matching))
        why = f"Those for this model were measured on {names}"
    return (
        f"No tuning record fits the target {target.text!r}, which means {device}. {why}. "
        f"The defaults are used. Run `clmlc tune` with these options on {device}."
    )
