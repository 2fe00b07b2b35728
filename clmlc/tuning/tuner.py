"""`tune`: shares a time budget between the layers of a model, then checks the whole."""

import numbers
import os
import pickle
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from attrs import evolve, frozen
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from clmlc.backends.opencl.lowering import Schedule
from clmlc.backends.opencl.scheduling import INPUT_SCOPE, describe, knobs_of, workload_of
from clmlc.backends.opencl.tuning_records import TuningRecord, append_records, read_records
from clmlc.compiler.inputs import named_inputs
from clmlc.compiler.options import DEFAULT_TARGET, Options
from clmlc.compiler.preparation import prepare
from clmlc.compiler.samples import pinned_for
from clmlc.errors import ClmlcWarning, OptionError
from clmlc.files import PathLike, as_path
from clmlc.graph import Function
from clmlc.output_files import FileKind, protect
from clmlc.runtime.device import Device
from clmlc.runtime.selection import choose_device, resolve_target
from clmlc.target import Target
from clmlc.tuning.cluster import ClusterBench, ClusterWorker, rent
from clmlc.tuning.layer import Layer
from clmlc.tuning.search import Search
from clmlc.tuning.verdict import Judge, Verdict
from clmlc.tuning.worker import Worker

_MOST_WORKERS = 14
_CANDIDATE_SECONDS = 60
_SAVE_INTERVAL_SECONDS = 5


@frozen
class TuningReport:
    records: str
    device: str
    layers: int
    """Distinct layers."""
    trials: int
    failures: int
    """Candidates that did not build, gave a wrong result, crashed or hung."""
    untuned_ms: float
    tuned_ms: float


def tune(
    model: object,
    records: PathLike,
    target: str = DEFAULT_TARGET,
    *,
    seconds: float = 120,
    device: str | int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str = "float32",
    progress: bool | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> TuningReport:
    """Times candidate kernels on a device, and appends the best to `records`.

    Pass that file to `compile` as `tuning=`. Tuning into it again goes on from where it stopped.

    Args:
        seconds: the time budget.
        progress: whether to draw a bar on stderr; by default, if it is a terminal.
        scheduler: the address of a Dask scheduler, whose workers' devices time the candidates.
        options: passed on as to `compile`.
    """
    start = time.monotonic()
    if not (isinstance(seconds, numbers.Real) and seconds > 0):
        raise OptionError(f"The time budget must be more than 0 seconds, not {seconds!r}.")
    if options.get("tuning") is not None:
        raise OptionError("tune goes on from the file that it appends to. Leave out tuning=.")
    earlier = read_records(records) if os.path.isfile(as_path(records)) else []
    protect(records, FileKind.RECORDS, [model])
    given = options.pop("samples", None)
    function, settings = prepare(
        model, DEFAULT_TARGET, shapes=shapes, precision=precision, **options
    )
    samples = named_inputs(given, "samples", function, settings)
    shows = sys.stderr.isatty() if progress is None else progress
    benches = rent(scheduler, device) if scheduler else nullcontext(_LocalBench(device))
    with benches as bench:
        settings = evolve(settings, target=evolve(bench.target(target), libs=()))
        # With a scheduler, `device` names one of its workers'.
        settings = pinned_for(samples, function, settings, None if scheduler else device)
        if settings.target.kind != bench.device.kind:
            message = (
                f"The target {target!r} means an Adreno, so it will not use times from "
                f"{bench.device}. Tune on an Adreno (--device adb), or tune and compile for this "
                "device (--target opencl)."
            )
            warnings.warn(message, ClmlcWarning, stacklevel=2)
        append_records(records, [])
        return _tune(bench, function, settings, records, earlier, start, seconds, shows)


def _tune(
    bench: "_LocalBench | ClusterBench",
    function: Function,
    settings: Options,
    records: PathLike,
    earlier: Sequence[TuningRecord],
    start: float,
    seconds: float,
    shows: bool,
) -> TuningReport:
    chosen, precision = bench.device, settings.precision
    key = (chosen.name, chosen.driver, precision)
    resumed = {r.workload: r for r in earlier if (r.device, r.driver, r.precision) == key}
    judge = bench.judge_of(function, settings)
    specs = [spec for spec in judge.specs if spec.needs_kernel]
    uses = Counter(map(workload_of, specs))
    searches = {
        workload: Search(spec, uses[workload], resumed.get(workload), settings.disabled_templates)
        for workload, spec in {workload_of(spec): spec for spec in specs[::-1]}.items()
    }
    journal = _Journal(records, chosen, precision, resumed)
    deadline = start + seconds - judge.seconds_needed
    if deadline < time.monotonic():
        message = f"{seconds:g} s leave no time to search after building the model. Give more."
        warnings.warn(message, ClmlcWarning, stacklevel=2)
    columns = (TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), disable=not shows) as bar:
        task = bar.add_task("Tuning", total=seconds)

        def tick() -> None:
            trials = sum(search.trials for search in searches.values())
            text = f"Tuning {len(searches)} layers: {trials} candidates"
            bar.update(task, completed=time.monotonic() - start, description=text)
            journal.save(searches, every=_SAVE_INTERVAL_SECONDS)

        try:
            _Trials(list(searches.values()), bench.workers()).run(deadline, tick)
        finally:
            journal.save(searches)
        bar.update(task, description="Checking the whole model")
        verdict = judge.judge(list(journal.latest.values()))
        journal.withdraw(verdict)
        bar.update(task, completed=seconds)
    return TuningReport(
        str(records),
        str(chosen),
        len(searches),
        sum(search.trials for search in searches.values()),
        sum(search.failures for search in searches.values()),
        verdict.untuned_ms,
        verdict.tuned_ms,
    )


class _LocalBench:
    """The device of this process."""

    def __init__(self, request: str | int | None) -> None:
        self._request = request
        self.device = choose_device(request)

    def target(self, text: str) -> Target:
        return resolve_target(text, self._request)

    def workers(self) -> list[Worker]:
        is_local = not self.device.link
        # On a CPU, a build beside a measurement would spoil it.
        cores = (os.cpu_count() or 1) if is_local and self.device.kind != "cpu" else 1
        return [Worker(self._request, is_local) for _ in range(min(cores, _MOST_WORKERS))]

    def judge_of(self, function: Function, options: Options) -> Judge:
        return Judge(function, options, self._request)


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

    def withdraw(self, verdict: Verdict) -> None:
        self._append([evolve(self.latest[w], template="", config={}) for w in verdict.withdrawn])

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


class _Trials:
    """Workers generate and build candidates side by side, and take turns to time them."""

    def __init__(self, searches: list[Search], workers: Sequence[Worker | ClusterWorker]) -> None:
        self._searches, self._workers = searches, workers
        self._choosing, self._measuring = threading.Lock(), threading.Lock()
        self._cutting = {search: threading.Lock() for search in searches}
        self._stop = threading.Event()
        self._error: BaseException | None = None

    def run(self, deadline: float, tick: Callable[[], None]) -> None:
        with tempfile.TemporaryDirectory(prefix="clmlc-") as folder:
            jobs = [(worker, Path(folder)) for worker in self._workers]
            threads = [threading.Thread(target=self._work, args=job) for job in jobs]
            try:
                for thread in threads:
                    thread.start()
                while time.monotonic() < deadline and any(t.is_alive() for t in threads):
                    if self._stop.wait(0.1):
                        break
                    with self._choosing:
                        tick()
            finally:
                self._stop.set()
                for worker in self._workers:
                    worker.close()
                for thread in filter(threading.Thread.is_alive, threads):
                    thread.join()
        if self._error is not None:
            raise self._error

    def _work(self, worker: Worker | ClusterWorker, folder: Path) -> None:
        try:
            while not self._stop.is_set() and (job := self._next()) is not None:
                search, schedule = job
                layer = self._layer(search, folder)
                microseconds = worker.trial(layer, schedule, _CANDIDATE_SECONDS, self._measuring)
                with self._choosing:
                    if not self._stop.is_set():
                        search.report(schedule, microseconds)
        except BaseException as error:
            if not self._stop.is_set():
                self._error = error
                self._stop.set()
        finally:
            worker.close()

    def _next(self) -> tuple[Search, Schedule] | None:
        with self._choosing:
            floor = min((best[0] for s in self._searches if (best := s.best)), default=0)
            while live := [search for search in self._searches if not search.exhausted]:
                search = max(live, key=lambda search: search.priority(floor))
                if (schedule := search.propose()) is not None:
                    return search, schedule
        return None

    def _layer(self, search: Search, folder: Path) -> Path:
        path = folder / str(self._searches.index(search))
        with self._cutting[search]:
            if not path.exists():
                scopes = knobs_of(search.spec, search.default.template).get(INPUT_SCOPE, [])
                path.write_bytes(pickle.dumps(Layer.cut_from(search.spec, list(scopes))))
        return path
