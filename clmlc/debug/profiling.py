"""`clmlc.profile`: where the time of a run goes."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from attrs import asdict, field, frozen
from numpy.typing import ArrayLike

from clmlc.compiler.precompiled import as_module
from clmlc.files import PathLike
from clmlc.output_files import FileKind, write_text
from clmlc.plan import Plan
from clmlc.runtime.executor import Executor
from clmlc.runtime.inputs import prepare_inputs
from clmlc.runtime.module import entry_taking, internals
from clmlc.runtime.profile import Profile, StepTime
from clmlc.runtime.timeline import PROBE_LAUNCHES, Span, Timeline, duration, probe_plan
from clmlc.text import printable, shorten, tail, text_table

_FEWEST_RUNS, _MOST_RUNS, _ROUNDS = 5, 500, 5
_PROBE_ROUNDS, _PROBE_RUNS = 3, 6
# A probe must outlast the host's work of launching it, or the host's cost would be measured.
_SHORTEST_PROBE_MS, _LONGEST_PROBE_MS = 0.03, 0.3


@frozen
class StepProfile(StepTime):
    op: str
    """The op that the time counts for: the one with the loops."""
    gflops: float | None
    gb_per_second: float | None


@frozen
class Total:
    name: str
    count: int
    milliseconds: float


@frozen
class ProfileReport:
    device: str
    runs: int
    steps: tuple[StepProfile, ...]
    ops: tuple[Total, ...]
    """The steps again, by op type."""
    overheads: tuple[Total, ...]
    """`upload`, `download`, `gaps`, `host`, and `events`, which is negative."""
    total_ms: float
    """The sum of `steps` and `overheads`."""
    unprofiled_ms: float
    """The median of other runs, made without events. No row is derived from it."""
    launching_ms: float
    """What the host spends on launches while the device works. It is not part of the sum."""
    _typical: Timeline = field(repr=False)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self, filter=lambda attribute, _: attribute.name != "_typical")

    def save_trace(self, path: PathLike) -> None:
        """Writes the run of median length in Chrome's trace format, which Perfetto opens."""
        run = self._typical
        tracks: dict[str, list[tuple[str, Span | None, dict[str, Any]]]] = {
            "steps": [
                (step.name, span, {"nodes": step.nodes, "ops": step.ops, "backend": step.backend})
                for step, span in zip(self.steps, run.launches, strict=True)
            ],
            "transfers": [
                *(("upload", span, {}) for span in run.uploads),
                *(("download", span, {}) for span in run.downloads),
            ],
            "gaps": [("gap", span, {}) for span in run.gaps],
        }
        events = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": self.device}}]
        for number, (track, slices) in enumerate(tracks.items(), 1):
            place = {"pid": 1, "tid": number}
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": track}})
            for name, span, details in slices:
                if span:
                    times = {"ts": round(span[0] * 1e3, 3), "dur": round(duration(span) * 1e3, 3)}
                    events.append(
                        {"ph": "X", "name": name, "cat": track, **place, **times, "args": details}
                    )
        write_text(
            path, FileKind.TRACE, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
        )

    def __str__(self) -> str:
        def timed(milliseconds: float) -> tuple[str, str]:
            return f"{milliseconds:.3f}", f"{milliseconds / (self.total_ms or 1):.1%}"

        steps: list[tuple[str, ...]] = [("step", "node", "ms", "share", "GFLOPS", "GB/s")]
        steps += [
            (
                shorten(step.name, 22),
                tail("".join(step.nodes[:1]), 22),
                *timed(step.milliseconds),
                *(_rate(rate) for rate in (step.gflops, step.gb_per_second)),
            )
            for step in self.steps
        ]
        totals = [("total of", "count", "ms", "share", "")]
        totals += [
            (shorten(row.name, 18), str(row.count), *timed(row.milliseconds), note)
            for rows, notes in ((self.ops, {}), (self.overheads, _MEANINGS))
            for row in rows
            for note in [notes.get(row.name, "")]
        ]
        excess = self.total_ms / self.unprofiled_ms - 1
        totals += [
            ("all rows", "", *timed(self.total_ms), ""),
            ("unprofiled run", "", f"{self.unprofiled_ms:.3f}", "", f"rows are {excess:+.1%} off"),
        ]
        return (
            f"{text_table(steps, '<<>>>>')}\n\n{text_table(totals, '<>>><')}\n\n"
            f"The host launches for {self.launching_ms:.3f} ms while the device works.\n"
            f"Medians of {self.runs} runs on\n{printable(self.device)}"
        )


_MEANINGS = {
    "upload": "inputs to the device",
    "download": "outputs to the host",
    "gaps": "device idle between commands",
    "host": "before the first, after the last",
    "events": "what profiling added to the above",
}


def profile(
    model: object,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    runs: int | None = None,
    **options: Any,
) -> ProfileReport:
    """Times each step, the transfers, the gaps and the host, as medians of many runs.

    Args:
        model: a `Module`, a saved one, or a model to compile with `options`.
        inputs: by default, seeded random ones.
        runs: by default, as many as fit in a second, and at least five.
    """
    module = entry_taking(as_module(model, options), inputs)
    inputs = internals(module).sample_inputs() if inputs is None else inputs
    warm_up = module.benchmark(inputs, runs)
    runs = runs or min(max(warm_up.runs, _FEWEST_RUNS), _MOST_RUNS)
    executor = internals(module).executor
    plan, device = executor.plan, executor.description
    sample = partial(executor.timelines, prepare_inputs(internals(module).unbound_inputs, inputs))
    timelines, plain = [], []
    # The two kinds take turns, since a device's speed drifts as it warms.
    for count in filter(None, ((runs + turn) // _ROUNDS for turn in range(_ROUNDS))):
        timelines += sample(count + 1, True)[1:]
        plain.append(module.benchmark(inputs, count).median_ms)
    unprofiled = median(plain)
    launching = median(run.launching_ms for run in sample(-(-runs // _ROUNDS), False))
    by_step = zip(*(run.launches for run in timelines), strict=True)
    times = [median(map(duration, row)) for row in by_step]
    steps = with_rates(plan, Profile.of(plan, device, times).rows)
    typical = sorted(timelines, key=lambda run: run.wall_ms)[len(timelines) // 2]

    def row(name: str, count: int, measure: Callable[[Timeline], float]) -> Total:
        return Total(name, count, median(map(measure, timelines)))

    # Events cannot have cost so much that the device would outrun the host without them.
    slack = max(median(run.device_ms for run in timelines) - launching, 0)
    events = len(typical.spans)
    overheads = (
        row("upload", len(typical.uploads), lambda run: duration(*run.uploads)),
        row("download", len(typical.downloads), lambda run: duration(*run.downloads)),
        row("gaps", len(typical.gaps), lambda run: duration(*run.gaps)),
        row("host", 1, lambda run: max(run.wall_ms - run.device_ms, 0)),
        Total("events", events, 0 - min(events * _event_cost(executor), slack)),
    )
    total = sum(times) + sum(row.milliseconds for row in overheads)
    return ProfileReport(
        device, runs, steps, _by_op(steps), overheads, total, unprofiled, launching, typical
    )


def _event_cost(executor: Executor) -> float:
    """How much an event lengthens a launch on a busy device, measured on a kernel of our own."""
    probe = executor.beside(probe_plan())
    turns = 1 << 8
    while True:
        sample = partial(probe.timelines, [np.array([turns], np.int32)])
        runs = sample(3, True)
        length = min(median(map(duration, run.launches)) for run in runs)
        launch = min(run.launching_ms for run in runs) / PROBE_LAUNCHES
        if length >= min(max(3 * launch, _SHORTEST_PROBE_MS), _LONGEST_PROBE_MS) or turns >> 20:
            break
        turns *= 2
    best = {True: float("inf"), False: float("inf")}
    for with_events in (True, False) * _PROBE_ROUNDS:
        walls = (run.wall_ms for run in sample(_PROBE_RUNS, with_events))
        best[with_events] = min(best[with_events], *walls)
    return max(best[True] - best[False], 0) / len(runs[0].spans)


def with_rates(plan: Plan, rows: Sequence[StepTime]) -> tuple[StepProfile, ...]:
    work = plan.notes.get("work", ())
    if len(work) != len(rows):
        work = [{"op": "+".join(row.ops[:1]), "flops": 0, "bytes": 0} for row in rows]
    # The launches of one template share its flops, so they all show the rate of the whole.
    layers: dict[object, float] = defaultdict(float)
    keys = [entry.get("layer", (position,)) for position, entry in enumerate(work)]
    for key, row in zip(keys, rows, strict=True):
        layers[key] += row.milliseconds

    def billions_a_second(amount: int, milliseconds: float) -> float | None:
        return amount / milliseconds / 1e6 if amount and milliseconds else None

    return tuple(
        StepProfile(
            **asdict(row, recurse=False),
            op=entry["op"],
            gflops=billions_a_second(entry["flops"], layers[key]),
            gb_per_second=billions_a_second(entry["bytes"], row.milliseconds),
        )
        for row, entry, key in zip(rows, work, keys, strict=True)
    )


def _by_op(steps: Sequence[StepProfile]) -> tuple[Total, ...]:
    times = defaultdict(list)
    for step in steps:
        times[step.op].append(step.milliseconds)
    totals = (Total(op, len(each), sum(each)) for op, each in times.items())
    return tuple(sorted(totals, key=lambda total: -total.milliseconds))


def _rate(value: float | None) -> str:
    return "" if value is None else f"{value:.{0 if value >= 100 else 1 if value >= 1 else 2}f}"
