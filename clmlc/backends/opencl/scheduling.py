"""Gives each kernel its schedule: a tuned one where there is a record, else the default."""

import hashlib
import warnings
from collections.abc import Collection, Sequence

from attrs import evolve

from clmlc.backends.external import is_region
from clmlc.backends.opencl.lowering import Schedule, candidates, default_schedule
from clmlc.backends.opencl.spec import Site
from clmlc.backends.opencl.templates import Config, Template
from clmlc.backends.opencl.templates.base import Knobs
from clmlc.backends.opencl.templates.sparse import density_of
from clmlc.backends.opencl.tuning_records import Record
from clmlc.errors import ClmlcWarning
from clmlc.graph import Node
from clmlc.plan import SCOPES
from clmlc.storage.tensors import Stored
from clmlc.target import Target

INPUT_SCOPE = "input_scope"
"""A knob of every template: the scope of the kernel's first input."""


def workload_of(site: Site) -> str:
    """Equal for the layers that one schedule suits: the same ops on tensors of the same shapes."""
    group = site.group
    numbers = {node: number for number, node in enumerate((*group.inputs, *group.nodes))}
    # An integer counts with the model's type, whatever its range lets it be stored in.
    dtypes = {n: s.placement.dtype if n.type.is_float else n.dtype for n, s in site.stored.items()}
    tensors = [
        (node.shape, node.is_constant, dtypes[node], stored.placement.blocked_axis)
        for node, stored in site.stored.items()
    ]
    ops = [(n.op.name, repr(n.op), [numbers.get(arg) for arg in n.args]) for n in group.nodes]
    text = repr((tensors, ops, site.uses_textures, site.target.kind))
    if (density := density_of(site)) is not None:
        text += f"{density:.1f}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def describe(site: Site) -> str:
    operands = site.group.anchor.args if site.group.anchor else [site.group.root]
    shapes = " ".join("x".join(map(str, node.shape)) for node in operands)
    return f"{'+'.join(site.group.op_names)} {shapes}"


def knobs_of(site: Site, template: Template) -> Knobs:
    """The template's knobs, and the scopes that its input can take."""
    knobs = template.knobs(site)
    if (node := _first_input(site)) is not None:
        placements = (evolve(site.stored[node].placement, scope=scope) for scope in SCOPES)
        limit = site.target.texture_spatial_limit
        fitting = [p.scope for p in placements if not p.is_image or max(p.image_size) < limit]
        knobs[INPUT_SCOPE] = ["", *fitting]
    return knobs


def rescoped(site: Site, config: Config) -> dict[Node, Stored]:
    """The input that a config moves to another scope, if there is one."""
    node = _first_input(site)
    if node is None or not config.get(INPUT_SCOPE):
        return {}
    placement = evolve(site.stored[node].placement, scope=config[INPUT_SCOPE])
    return {node: Stored(node, placement, "a tuning record asks for this scope")}


def schedule_from(site: Site, record: Record, disabled: Collection[str] = ()) -> Schedule | None:
    """None if the record names the default, or no longer fits the template or the target."""
    template = next((t for t in candidates(site, disabled) if t.name == record.template), None)
    if template is None:
        return None
    knobs, default = knobs_of(site, template), template.default(site)
    config = {**default, **{name: v for name, v in record.config.items() if name in knobs}}
    for name, value in config.items():
        values = [*knobs.get(name, ()), *([default[name]] if name in default else [])]
        if not any(type(value) is type(v) and value == v for v in values):
            message = (
                f"A tuning record gives {describe(site)} the {name} {value!r}, which is not one "
                f"of {list(dict.fromkeys(values))}. That layer keeps its default; tune it again."
            )
            warnings.warn(message, ClmlcWarning, stacklevel=1)
            return None
    return Schedule(template, config) if template.allows(site, config) else None


def choose_schedules(
    sites: Sequence[Site], records: Sequence[Record] | None, disabled: Collection[str] = ()
) -> list[tuple[Site, Schedule]]:
    if records is None or not sites:
        return [(site, default_schedule(site, disabled)) for site in sites]
    workloads = list(map(workload_of, sites))
    wanted = {(workload, sites[0].precision) for workload in workloads}
    matching = [record for record in records if (record.workload, record.precision) in wanted]
    latest = {record.workload: record for record in _for_device(matching, sites[0].target)}
    # A library may have taken every tuned layer. The plan without it has had this warning.
    if not latest and not any(is_region(site.group) for site in sites):
        warnings.warn(_why_none_fits(matching, sites[0].target), ClmlcWarning, stacklevel=2)
    schedules = [
        (workload in latest and schedule_from(site, latest[workload], disabled))
        or default_schedule(site, disabled)
        for site, workload in zip(sites, workloads, strict=True)
    ]
    viewed = {s.view_of.node for site in sites for s in site.stored.values() if s.view_of}
    moved: dict[Node, Stored] = {}
    # Where the readers of a tensor ask for different scopes, the first one wins.
    for site, schedule in zip(sites[::-1], schedules[::-1], strict=True):
        moved.update((n, s) for n, s in rescoped(site, schedule.config).items() if n not in viewed)
    return [
        (evolve(site, stored={n: moved.get(n, s) for n, s in site.stored.items()}), schedule)
        for site, schedule in zip(sites, schedules, strict=True)
    ]


def _first_input(site: Site) -> Node | None:
    node = next(iter(site.group.inputs), None)
    if node is None or node.is_constant or not site.uses_textures:
        return None
    stored = site.stored[node]
    return node if stored.placement.is_image and stored.view_of is None else None


def _for_device(records: list[Record], target: Target) -> list[Record]:
    """The records of the target's device. A profile takes those of the Adreno tuned on last."""
    if target.device_name:
        records = [record for record in records if record.device == target.device_name]
    elif records := [record for record in records if record.suits_an_adreno]:
        own = [record for record in records if target.model in record.device.lower()]
        last = (own or records)[-1].device
        records = [record for record in records if record.device == last]
    # Another driver's record is better than none, and loses to this driver's.
    return sorted(records, key=lambda record: record.driver == target.driver)


def _why_none_fits(matching: Sequence[Record], target: Target) -> str:
    device = target.device_name or "an Adreno"
    why = "None is for this model with these shapes, this target and this precision"
    if matching:
        names = " and ".join(dict.fromkeys(repr(record.device) for record in matching))
        why = f"Those for this model were measured on {names}"
    return (
        f"No tuning record fits the target {target.text!r}, which means {device}. {why}. "
        f"The defaults are used. Run `clmlc tune` with these options on {device}."
    )
