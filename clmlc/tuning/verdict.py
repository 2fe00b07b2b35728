"""Checks tuned schedules in the whole model, where caches are colder than in a layer alone."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from attrs import frozen

from clmlc.backends.opencl.records import Record
from clmlc.backends.opencl.scheduling import choose_schedules, workload_of
from clmlc.compiler import Options, generate, partition_into_kernels
from clmlc.graph import Array, Function
from clmlc.runtime.inputs import seeded_inputs
from clmlc.runtime.module import Module

_ROUNDS = 5
_SECONDS_A_ROUND = 0.05


@frozen
class Verdict:
    withdrawn: list[str]
    """The workloads that must go back to their defaults."""
    untuned_ms: float
    tuned_ms: float


def judge(
    function: Function, options: Options, records: Sequence[Record], device: str | int | None
) -> Verdict:
    function, sites = partition_into_kernels(function, options)
    workloads = {(s.group.origins, s.group.op_names): workload_of(s) for s in sites}
    winners = [r for r in records if r.template and r.workload in workloads.values()]

    def build(chosen: list[Record]) -> Module:
        kernels = choose_schedules(sites, chosen or None, options.disabled_templates)
        return Module(generate(function, kernels, options), device)

    def time_by_workload(module: Module) -> dict[str, float]:
        rounds: dict[str, list[float]] = defaultdict(lambda: [0.0] * _ROUNDS)
        for number in range(_ROUNDS):
            for row in module.profile(inputs):
                rounds[workloads[row.nodes, row.ops]][number] += row.milliseconds
        return defaultdict(float, {w: statistics.median(times) for w, times in rounds.items()})

    untuned = build([])
    inputs = seeded_inputs(untuned.inputs)
    kept, tuned = winners, untuned
    if winners:
        tuned = build(winners)
        before, after = time_by_workload(untuned), time_by_workload(tuned)
        kept = [record for record in winners if after[record.workload] <= before[record.workload]]
        tuned = tuned if kept == winners else build(kept)
    untuned_ms, tuned_ms = _race([untuned, tuned], inputs)
    if not kept or tuned_ms > untuned_ms:
        kept, tuned_ms = [], untuned_ms
    return Verdict([r.workload for r in winners if r not in kept], untuned_ms, tuned_ms)


def _race(modules: list[Module], inputs: dict[str, Array]) -> list[float]:
    """In turns, so that a drift of the clocks favours neither."""
    slowest = max(module.benchmark(inputs, 1).median_ms for module in modules)
    runs = max(int(_SECONDS_A_ROUND * 1e3 / slowest), 1)
    rounds = [[m.benchmark(inputs, runs).median_ms for m in modules] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
