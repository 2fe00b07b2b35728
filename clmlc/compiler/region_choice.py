"""Which parts of a region go to its backend: what a tuning record says, or else what pays."""

import hashlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from attrs import evolve

from clmlc.backends.cost.model import estimate
from clmlc.backends.cost.needs import Access, Needs
from clmlc.backends.cuts import COPY_OPS, Side, least_cut, times_by_composite
from clmlc.backends.libraries import backends_of
from clmlc.backends.opencl.scheduling import choose_schedules
from clmlc.backends.opencl.templates import UNPACKING
from clmlc.backends.opencl.tuning_records import TuningRecord, for_device
from clmlc.byoc import Backend
from clmlc.compiler.kernels import partition_into_kernels
from clmlc.compiler.options import Options
from clmlc.errors import ClmlcWarning
from clmlc.graph import Function
from clmlc.graph.regions import Region
from clmlc.passes.partition import Candidate
from clmlc.target import Target

LEFT_OUT = "left_out"
"""In a record's config: the positions of the composites that stay on our kernels."""
_COPIED_AT_ONCE = 16


def workload_of_region(region: Region, target: Target) -> str:
    """Equal for the same composites, on tensors of the same shapes."""
    nodes = region.body.nodes()
    numbers = {node: number for number, node in enumerate(nodes)}
    ops = [(n.op.name, repr(n.op), n.shape, n.dtype, [numbers[a] for a in n.args]) for n in nodes]
    parts = [(part.name, numbers[part.root]) for part in region.composites]
    text = repr((region.backend, region.precision, ops, parts, target.kind))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class RegionChoice:
    """A `Chooser`."""

    def __init__(self, options: Options) -> None:
        self.options, self._backends = options, backends_of(options.target)
        self.has_used_a_record = False

    def __call__(self, function: Function, candidate: Candidate) -> Mapping[int, str]:
        if (left_out := _recorded(candidate.region, self.options)) is None:
            backend = self._backends[candidate.region.backend]
            return _by_estimates(function, candidate, backend, self.options)
        self.has_used_a_record = True
        return dict.fromkeys(left_out, "tuning found it faster on OpenCL, with the copies counted")


def _by_estimates(
    function: Function, candidate: Candidate, backend: Backend, options: Options
) -> Mapping[int, str]:
    region = candidate.region
    if options.keep_small_regions or backend.speedup == math.inf:
        return {}
    times = times_by_composite(region.composites, _kernel_estimates(region, options))
    copy, free = partial(_copy_ms, options.target), lambda nbytes: 0.0
    ours = Side(times, copy if backend.borders == "buffer" else free)
    faster = {part: milliseconds / backend.speedup for part, milliseconds in times.items()}
    theirs = Side(faster, copy if backend.copies_borders else free)
    left_out = least_cut(function, candidate, theirs, ours)
    is_whole = len(left_out) == len(region.composites)
    subject = "its region is too small: it" if is_whole else "at the edge of a region, it"
    return dict.fromkeys(left_out, f"{subject} is estimated to save less than its copies take")


def _recorded(region: Region, options: Options) -> list[int] | None:
    key = workload_of_region(region, options.target), options.precision
    matching = [r for r in options.records or () if (r.workload, r.precision) == key]
    records: list[TuningRecord] = for_device(matching, options.target)
    if not records:
        return None
    left_out, known = records[-1].config.get(LEFT_OUT), range(len(region.composites))
    if isinstance(left_out, list) and all(type(n) is int and n in known for n in left_out):
        return left_out
    message = (
        f"The tuning record of {records[-1].layer} does not list its ops to leave out. "
        "That region keeps its default; tune it again."
    )
    warnings.warn(message, ClmlcWarning, stacklevel=1)
    return None


def _kernel_estimates(region: Region, options: Options) -> Iterator[tuple[Sequence[str], float]]:
    """Of the region by itself, without the copies at its ends.

    A backend reads quantised weights as floats, and its speedup is over our kernels for floats.
    """
    alone = evolve(options, precision=region.precision, keep_float32=(), packings={})
    alone = evolve(alone, disabled_templates=(*options.disabled_templates, UNPACKING))
    specs = partition_into_kernels(region.body, alone)[1]
    for spec, schedule in choose_schedules(specs, None, options.unusable_templates):
        if schedule and not COPY_OPS.issuperset(spec.group.op_names):
            placed = schedule.template.place(evolve(spec, is_sketch=True), schedule.config)
            for needs in schedule.template.needs(placed, schedule.config):
                yield spec.group.origins, estimate(needs, spec.target)[0]


def _copy_ms(target: Target, nbytes: int) -> float:
    items = -(-nbytes // _COPIED_AT_ONCE)
    read = Access(1, _COPIED_AT_ONCE, (_COPIED_AT_ONCE,), nbytes)
    needs = Needs((items,), (target.wave_size,), (read, evolve(read, is_write=True)))
    return estimate(needs, target)[0]
