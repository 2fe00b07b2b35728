"""The search for one workload: down the cost model's order, and around the best so far."""

import itertools
import math
import random
from collections.abc import Collection, Iterator

from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.packings import surcharge
from clmlc.backends.opencl.pricing import Schedule, candidates, default_schedule, ranked
from clmlc.backends.opencl.scheduling import knobs_of, schedule_from
from clmlc.backends.opencl.tuning_records import TuningRecord

_ATTEMPTS = 200
_ONLY_IN_ORDER = 8
"""After so many trials, every other one is a variation: the model is not always right."""
_WORTHWHILE = 0.97
"""A schedule must take at most this share of the default's time, or the gain may be noise."""


class Search:
    def __init__(
        self, spec: KernelSpec, uses: int, resumed: TuningRecord | None, disabled: Collection[str]
    ) -> None:
        self.spec, self.uses = spec, uses
        self.default = default_schedule(spec, disabled)
        self.earlier_trials = resumed.trials if resumed else 0
        self.trials = self.failures = 0
        self.exhausted = False
        self._random = random.Random(self.earlier_trials)
        self._times: dict[str, tuple[float, Schedule]] = {}
        self._seen: set[str] = set()
        templates = candidates(spec, disabled)
        # The generic kernel is never a rival to a template.
        rivals = [t for t in templates if t.name != "generic"] or templates
        self._knobs = {template.name: knobs_of(spec, template) for template in rivals}
        earlier = resumed and schedule_from(spec, resumed, disabled)
        self._queue = [self.default, *([earlier] if earlier else [])]
        self._starts = {template.name: ranked(spec, [template]) for template in rivals}
        # A resumed search goes on about where the earlier one stopped.
        self._order = itertools.islice(
            _unlike(ranked(spec, rivals)), self.earlier_trials // 2, None
        )
        self._awaited = {_key(earlier)} if earlier else set()

    @property
    def finished(self) -> int:
        """Unlike `trials`, without those that were still under way at the end."""
        return len(self._times) + self.failures

    @property
    def default_microseconds(self) -> float | None:
        found = self._times.get(_key(self.default))
        return found[0] if found else None

    @property
    def best(self) -> tuple[float, Schedule] | None:
        """None until the default, and the best of an earlier run, have been tried."""
        default = self.default_microseconds
        if default is None or self._awaited:
            return None
        fastest = min(self._times.values(), key=lambda entry: entry[0])
        return fastest if fastest[0] <= default * _WORTHWHILE else (default, self.default)

    def priority(self, floor: float) -> tuple[int, float]:
        """Orders the searches: defaults, earlier winners, then by the time to win per trial."""
        default = self.default_microseconds
        if default is None:
            return (0 if self.trials else 2), 0
        spare = min(time for time, _ in self._times.values()) - 0.7 * floor
        return bool(self._queue), self.uses * spare / (self.trials + 8) ** 1.5

    def propose(self) -> Schedule | None:
        for _ in range(_ATTEMPTS):
            schedule = self._candidate()
            if _key(schedule) in self._seen:
                continue
            if schedule is self.default or self._is_allowed(schedule):
                self._seen.add(_key(schedule))
                self.trials += 1
                return schedule
        self.exhausted = True
        return None

    def report(self, schedule: Schedule, microseconds: float | None) -> None:
        self._awaited.discard(_key(schedule))
        if microseconds is not None and math.isfinite(microseconds):
            self._times[_key(schedule)] = (microseconds, schedule)
            return
        self.failures += 1
        # If even the default fails the check, the layer cannot be checked on random data.
        self.exhausted |= schedule is self.default

    def _is_allowed(self, schedule: Schedule) -> bool:
        """A record would win at any price, so it may not ask for more copies than the default."""
        own, usual = (surcharge(self.spec, s.template, s.config) for s in (schedule, self.default))
        return bool(schedule.template.allows(self.spec, schedule.config)) and own <= usual

    def _candidate(self) -> Schedule:
        if self._queue:
            return self._queue.pop(0)
        is_early = self.earlier_trials + self.trials < _ONLY_IN_ORDER
        if self._starts and not is_early:
            # A template that the model thinks little of gets its best shot too.
            return next(self._starts.popitem()[1], self.default)
        following = next(self._order, None) if is_early or self.trials % 2 else None
        return following or self._variation()

    def _variation(self) -> Schedule:
        fastest = [schedule for _, schedule in sorted(self._times.values(), key=lambda e: e[0])]
        if self._random.random() < 0.15:
            # The best of each template stays in the race.
            fastest = list({s.template.name: s for s in fastest[::-1]}.values())
            self._random.shuffle(fastest)
        parents = fastest or [self.default]
        parent = parents[min(int(self._random.expovariate(0.7)), len(parents) - 1)]
        knobs = {n: v for n, v in self._knobs[parent.template.name].items() if len(v) > 1}
        config = dict(parent.config)
        count = min(self._random.choice((1, 1, 2, 2, 3, 4)), len(knobs))
        for name in self._random.sample(sorted(knobs), count):
            values = list(knobs[name])
            if isinstance(values[0], int) and config.get(name) in values:
                position = values.index(config[name]) + self._random.choice((-2, -1, -1, 1, 1, 2))
                config[name] = values[min(max(position, 0), len(values) - 1)]
            else:
                config[name] = self._random.choice(values)
        return Schedule(parent.template, {name: v for name, v in config.items() if v != ""})


def _unlike(schedules: Iterator[Schedule]) -> Iterator[Schedule]:
    """Passes over those that differ from an earlier one only in a knob that matters little."""
    seen = set()
    for schedule in schedules:
        key = _key(Schedule(schedule.template, {**schedule.config, "rounds": 0, "unroll": 0}))
        if key not in seen:
            seen.add(key)
            yield schedule


def _key(schedule: Schedule) -> str:
    return repr((schedule.template.name, sorted(schedule.config.items())))
