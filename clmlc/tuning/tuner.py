"""`tune`: shares a time budget between the layers of a model, then checks the whole."""

import os
import time
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from clmlc.backends.libraries import canonical
from clmlc.backends.opencl.scheduling import choose_schedules, describe, narrowed_to, workload_of
from clmlc.backends.opencl.templates.overwrite import InPlace
from clmlc.backends.opencl.tuning_records import TuningRecord, append_records, read_records
from clmlc.compiler.calibrated import with_calibration
from clmlc.compiler.kernels import partition_into_kernels, quantized_for_libraries
from clmlc.compiler.options import DEFAULT_PRECISION, DEFAULT_TARGET, GivenShapes, Options
from clmlc.compiler.pipeline import Weights
from clmlc.compiler.preparation import read_entries, samples_of, with_pins
from clmlc.compiler.trial import quietly
from clmlc.errors import ClmlcWarning, OptionError
from clmlc.files import PathLike, as_path
from clmlc.graph import Function
from clmlc.output_files import FileKind, protect
from clmlc.progress import budget_bar
from clmlc.runtime.device import Device
from clmlc.tuning.bench import LocalBench
from clmlc.tuning.cluster import ClusterBench, rent
from clmlc.tuning.regions import RegionVerdict
from clmlc.tuning.search import Search
from clmlc.tuning.trial_log import append_trial, log_beside
from clmlc.tuning.trials import Trial, Trials, check_budget

_SAVE_INTERVAL_SECONDS = 5
_SHARE_OF_REGIONS = 0.25
"""Of the budget. They take what their builds and runs need."""


@frozen
class TuningReport:
    """Counts and times are sums over the entries."""

    records: str
    log: str
    """The file that has a line for every trial."""
    device: str
    layers: int
    """Distinct layers."""
    trials: int
    failures: int
    """Candidates that did not build, gave a wrong result, crashed or hung."""
    untuned_ms: float
    tuned_ms: float
    regions: int = 0
    """Distinct regions of the target's `-libs` that were timed both ways."""


def tune(
    model: object,
    records: PathLike,
    target: str = DEFAULT_TARGET,
    *,
    seconds: float = 120,
    device: str | int | None = None,
    shapes: GivenShapes | None = None,
    precision: str = DEFAULT_PRECISION,
    progress: bool | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> TuningReport:
    """Times candidate kernels on a device, and appends the best to `records`.

    Pass that file to `compile` as `tuning=`. Tuning into it again goes on from where it stopped.

    Args:
        seconds: the time budget, which the entries share.
        progress: whether to draw a bar on stderr; by default, if it is a terminal.
        scheduler: the address of a Dask scheduler, whose workers' devices time the candidates.
        options: passed on as to `compile`.
    """
    start = time.monotonic()
    check_budget(seconds)
    if options.get("tuning") is not None:
        raise OptionError("tune goes on from the file that it appends to. Leave out tuning=.")
    earlier = read_records(records) if os.path.isfile(as_path(records)) else []
    protect(records, FileKind.RECORDS, [model])
    log = log_beside(records)
    calibration = options.pop("calibration", None)
    entries = read_entries(model, DEFAULT_TARGET, shapes=shapes, precision=precision, **options)
    samples = samples_of(entries)
    benches = rent(scheduler, device) if scheduler else nullcontext(LocalBench(device))
    with benches as bench:
        own = bench.target(target)
        own = evolve(own, libs=tuple(dict.fromkeys([*entries[0].options.target.libs, *own.libs])))
        settings = with_calibration(evolve(entries[0].options, target=own, calibration=calibration))
        on_device = partial(
            evolve, target=settings.target, failed_templates=settings.failed_templates
        )
        entries = [evolve(entry, options=on_device(entry.options)) for entry in entries]
        # With a scheduler, `device` names one of its workers'.
        entries = with_pins(entries, samples, None if scheduler else device)
        if settings.target.kind != bench.device.kind:
            message = (
                f"The target {target!r} means an Adreno, so it will not use times from "
                f"{bench.device}. Tune on an Adreno (--device adb), or tune and compile for this "
                "device (--target opencl)."
            )
            warnings.warn(message, ClmlcWarning, stacklevel=2)
        append_records(records, [])
        reports, weights, end = [], Weights(), start + seconds
        searched: set[str] = set()
        for left, entry in zip(range(len(entries), 0, -1), entries, strict=True):
            settings = evolve(entry.options, packings=weights.packings)
            rest = sum(each.source.importance for each in entries[-left:])
            share = (end - start) * entry.source.importance / rest
            forms, done = _forms_of(entry.function, settings), frozenset(searched)
            share *= 1 - _SHARE_OF_REGIONS * bool(settings.target.libs)
            parts = []
            for form in forms:
                budget = start, share / len(forms), progress
                part, workloads = _tune(bench, form, settings, records, log, earlier, done, *budget)
                parts.append(part)
                searched |= workloads
                if left > 1 or settings.target.libs:
                    earlier, start = read_records(records), time.monotonic()
            timed: TuningReport | RegionVerdict = parts[0]
            report, tuned = _summed(parts), evolve(settings, records=earlier)
            if settings.target.libs and (regions := bench.tune_regions(entry.function, tuned)):
                append_records(records, regions.records)
                report, timed = evolve(report, regions=len(regions.records)), regions
            reports.append(evolve(report, untuned_ms=timed.untuned_ms, tuned_ms=timed.tuned_ms))
            if left > 1:
                # The later entries keep the packings that this one's records have chosen.
                _, specs = partition_into_kernels(entry.function, settings)
                with quietly():
                    weights.note(
                        choose_schedules(
                            specs, earlier, settings.unusable_templates, settings.forced_templates
                        )
                    )
                start = time.monotonic()
        return _summed(reports)


def _forms_of(function: Function, settings: Options) -> list[Function]:
    """The kernels beside a backend's regions come from the canonical form, and so may differ."""
    if not settings.target.libs:
        return [function]
    forms = function, canonical(quantized_for_libraries(function, settings)[0], settings.opt_level)
    specs = (partition_into_kernels(form, settings)[1] for form in forms)
    plain, beside = ({workload_of(s) for s in own if s.group.anchor} for own in specs)
    return [function] if beside <= plain else [*forms]


def _summed(reports: Sequence[TuningReport]) -> TuningReport:
    counts = ("layers", "trials", "failures", "untuned_ms", "tuned_ms", "regions")
    sums: dict[str, Any] = {name: sum(getattr(r, name) for r in reports) for name in counts}
    return evolve(reports[0], **sums)


def _tune(
    bench: LocalBench | ClusterBench,
    function: Function,
    settings: Options,
    records: PathLike,
    log: Path,
    earlier: Sequence[TuningRecord],
    done: Collection[str],
    start: float,
    seconds: float,
    progress: bool | None,
) -> tuple[TuningReport, set[str]]:
    """And the workloads that it searched. `done` has those of earlier entries."""
    chosen, precision = bench.device, settings.precision
    key = (chosen.name, chosen.driver, precision)
    resumed = {r.workload: r for r in earlier if (r.device, r.driver, r.precision) == key}
    judge = bench.judge_of(function, settings)
    specs = [spec for spec in judge.specs if spec.needs_kernel and not InPlace().accepts(spec)]
    specs = [spec for spec in specs if workload_of(spec) not in done]
    uses = Counter(map(workload_of, specs))
    searches = {}
    for workload, spec in {workload_of(spec): spec for spec in specs[::-1]}.items():
        own, left_out = narrowed_to(settings.forced_templates, spec, settings.unusable_templates)
        searches[workload] = Search(own, uses[workload], resumed.get(workload), left_out)
    journal = _Journal(records, chosen, precision, resumed)
    deadline = start + seconds - judge.seconds_needed
    if searches and deadline < time.monotonic():
        message = f"{seconds:g} s leave no time to search after building the model. Give more."
        warnings.warn(message, ClmlcWarning, stacklevel=2)
    by_spec = {search.spec: search for search in searches.values()}

    def report(trial: Trial, microseconds: float | None) -> None:
        by_spec[trial.spec].report(trial.schedule, microseconds)
        append_trial(log, chosen, trial, microseconds)

    with budget_bar(seconds, progress) as show:

        def goes_on() -> bool:
            trials = sum(search.trials for search in searches.values())
            show(time.monotonic() - start, f"Tuning {len(searches)} layers: {trials} candidates")
            journal.save(searches, every=_SAVE_INTERVAL_SECONDS)
            return time.monotonic() < deadline

        try:
            Trials(bench.workers(), lambda: _next_trial(searches), report).run(goes_on)
        finally:
            journal.save(searches)
        show(time.monotonic() - start, "Checking the whole model")
        verdict = judge.judge(list(journal.latest.values()))
        journal.withdraw([w for w in verdict.withdrawn if w not in done])
        show(seconds, "Tuned")
    summary = TuningReport(
        str(records),
        str(log),
        str(chosen),
        len(searches),
        sum(search.finished for search in searches.values()),
        sum(search.failures for search in searches.values()),
        verdict.untuned_ms,
        verdict.tuned_ms,
    )
    return summary, set(searches)


def _next_trial(searches: Mapping[str, Search]) -> Trial | None:
    floor = min((best[0] for search in searches.values() if (best := search.best)), default=0)
    while live := [search for search in searches.values() if not search.exhausted]:
        search = max(live, key=lambda search: search.priority(floor))
        if (schedule := search.propose()) is not None:
            return Trial(search.spec, schedule)
    return None


class _Journal:
    def __init__(
        self, path: PathLike, device: Device, precision: str, latest: Mapping[str, TuningRecord]
    ) -> None:
        self.latest = dict(latest)
        self._path, self._device, self._precision = path, device, precision
        self._saved_at = time.monotonic()

    def save(self, searches: Mapping[str, Search], every: float = 0) -> None:
        """With `every`, writes only new winners, and at most once in that many seconds."""
        if time.monotonic() - self._saved_at < every:
            return
        self._saved_at = time.monotonic()
        changed = []
        for workload, search in searches.items():
            if (record := self._record(workload, search)) is not None:
                old = self.latest.get(workload)
                if not every or record.config != (old.config if old else {}):
                    changed.append(record)
        self._append(changed)

    def withdraw(self, workloads: Sequence[str]) -> None:
        self._append([evolve(self.latest[w], template="", config={}) for w in workloads])

    def _append(self, records: list[TuningRecord]) -> None:
        if records:
            append_records(self._path, records)
            self.latest.update((record.workload, record) for record in records)

    def _record(self, workload: str, search: Search) -> TuningRecord | None:
        if (best := search.best) is None:
            return None
        microseconds, schedule = best
        improved = schedule is not search.default
        return TuningRecord(
            workload=workload,
            precision=self._precision,
            device=self._device.name,
            driver=self._device.driver,
            layer=describe(search.spec),
            template=schedule.template.name if improved else "",
            config=dict(schedule.config) if improved else {},
            microseconds=round(microseconds, 2),
            trials=search.earlier_trials + search.trials,
        )
