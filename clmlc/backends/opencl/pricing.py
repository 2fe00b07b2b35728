"""Puts the configs of templates in the order of their estimates."""

import functools
import heapq
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from attrs import evolve, frozen

from clmlc.arrays import Array
from clmlc.backends.cost.model import demand_of, microseconds_of, risks_a_spill
from clmlc.backends.cost.needs import Needs
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.packings import surcharge
from clmlc.backends.opencl.templates import TEMPLATES, Config, Template
from clmlc.backends.opencl.templates.base import LAYOUT_KNOBS, Choices
from clmlc.errors import OptionError


@frozen
class Schedule:
    template: Template
    config: Config


def candidates(spec: KernelSpec, disabled: Collection[str] = ()) -> list[Template]:
    accepting = [t for t in TEMPLATES if t.name not in disabled and t.accepts(spec)]
    # `sparse=True` holds even against a tuning record.
    return [t for t in accepting if spec.sparse and t.name == "sparse"] or accepting


def rivals(spec: KernelSpec, disabled: Collection[str] = ()) -> list[Template]:
    """The templates among which the estimates choose."""
    accepting = candidates(spec, disabled)
    if not accepting:
        raise OptionError(
            f"The template that {spec.group.root.name!r} needs failed its check on the calibrated "
            "device, and has no substitute. Use a precision or a -textures that passed there."
        )
    return [t for t in accepting if t.competes(spec)] or [
        t for t in accepting if t.name != "sparse"
    ][:1]


def default_schedule(spec: KernelSpec, disabled: Collection[str] = ()) -> Schedule:
    return next(ranked(spec, rivals(spec, disabled)))


def ranked(
    spec: KernelSpec, templates: Sequence[Template], fixed: Config | None = None
) -> Iterator[Schedule]:
    """The shortlists, fastest first, but those that may spill last. `fixed` overrides knobs."""
    batches = (
        _ranked_batch(spec, template, layout, table)
        for template in templates
        for layout, table in _batches(template.shortlist(spec), fixed or {})
    )
    return (schedule for _, schedule in heapq.merge(*batches, key=lambda entry: entry[0]))


def needs_of(spec: KernelSpec, template: Template, config: Config) -> list[Needs]:
    return template.needs(template.place(evolve(spec, is_sketch=True), config), config)


def estimated_microseconds(spec: KernelSpec, schedule: Schedule) -> float:
    return float(_total(needs_of(spec, schedule.template, schedule.config), spec))


def _total(launches: Sequence[Needs], spec: KernelSpec) -> Array:
    rates = spec.target.profile.rates
    return np.asarray(sum(microseconds_of(demand_of(n, spec.target), rates) for n in launches))


def _ranked_batch(
    spec: KernelSpec, template: Template, layout: Config, table: Mapping[str, Array]
) -> Iterator[tuple[tuple[bool, float], Schedule]]:
    rows = len(next(iter(table.values())))
    allowed = np.broadcast_to(template.allows(spec, {**layout, **table}), rows)
    table = {name: column[allowed] for name, column in table.items()}
    if not allowed.any():
        return
    launches = needs_of(spec, template, {**layout, **table})
    spills = sum(risks_a_spill(needs, spec.target.profile.hardware) for needs in launches) > 0
    # Rounded, so that the last bits of a machine's `pow` choose nothing.
    copy = surcharge(spec, template, {**layout, **table})
    times = (_total(launches, spec) * template.handicap + copy).astype(np.float32)
    spills, times = np.broadcast_arrays(spills, times)
    for row in _ascending(np.where(spills, times * 1e9, times)):
        config = {**{name: int(column[row]) for name, column in table.items()}, **layout}
        yield (bool(spills[row]), float(times[row])), Schedule(template, config)


def _ascending(values: Array) -> Iterator[int]:
    """Mostly only the first is wanted, and that needs no sort."""
    yield int(values.argmin())
    yield from np.argsort(values, kind="stable")[1:].tolist()


def _batches(
    shortlist: Sequence[Choices], fixed: Config
) -> Iterator[tuple[Config, Mapping[str, Array]]]:
    """For each value of the layout knobs, all combinations of the others as columns."""
    shortlist = [
        (names, tuple(dict.fromkeys(tuple(map(fixed.get, names, row)) for row in rows)))
        if fixed.keys() & names
        else (names, rows)
        for names, rows in shortlist
    ]
    layouts = {names[0]: rows for names, rows in shortlist if names[0] in LAYOUT_KNOBS}
    table = _columns(tuple(choices for choices in shortlist if choices[0][0] not in layouts))
    for values in itertools.product(*layouts.values()):
        yield {name: value for name, (value,) in zip(layouts, values, strict=True)}, table


@functools.lru_cache(32)
def _columns(shortlist: tuple[Choices, ...]) -> Mapping[str, Array]:
    picks = np.indices([len(rows) for _, rows in shortlist]).reshape(len(shortlist), -1)
    return {
        name: np.array(values, np.float64)[picked]
        for (names, rows), picked in zip(shortlist, picks, strict=True)
        for name, values in zip(names, zip(*rows, strict=True), strict=True)
    }
