"""The goals for speed, each a bound on the times of one row over those of another."""

import math
import statistics
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from benchmarks import names

Row = tuple[str, bool]
"""A line of figures, and whether they meet their goal."""

# The row, the one that it is held against, the networks, and the most in the mean and for any.
_GOALS = (
    (names.DEVICE_DEFAULTS, names.CUDNN, names.NEVER_TUNED, 1 / 1.7, 1),
    (names.DEVICE_HALF, names.DEVICE_DEFAULTS, names.NETWORKS, math.inf, 1.05),
    (names.ADRENO_HALF, names.ADRENO_DEFAULTS, names.NETWORKS, math.inf, 1.05),
    (names.DEVICE_DEFAULTS, names.TUNED, names.NETWORKS, 1.05, 1.15),
)


@dataclass
class Goal:
    title: str
    ratios: dict[str, float]
    most_in_the_mean: float
    most: float

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios.values())

    @property
    def is_met(self) -> bool:
        return self.mean <= self.most_in_the_mean and max(self.ratios.values()) <= self.most

    def table(self) -> str:
        rows = [(names.TITLES[name], ratio, self.most) for name, ratio in self.ratios.items()]
        rows.append(("Geometric mean", self.mean, self.most_in_the_mean))
        lines = [f"| {title} | {x:.2f}{' MISSED' * (x > most)} |" for title, x, most in rows]
        return "\n".join([f"| Network | {self.title} |", "|---|---|", *lines])


def of(results: dict[str, Any]) -> list[Goal]:
    """Those for which the run has both rows."""
    goals = []
    for engine, other, networks, *bounds in _GOALS:
        times = {
            name: [network["rows"].get(row, {}).get("ms") for row in (engine, other)]
            for name, network in results["networks"].items()
            if name in networks
        }
        if ratios := {name: own / base for name, (own, base) in times.items() if own and base}:
            goals.append(Goal(f'"{engine}" over "{other}"', ratios, *bounds))
    return goals


def print_rows(rows: Iterable[Row]) -> None:
    """Exits with 1 if any misses its goal."""
    missed = 0
    for text, is_met in rows:
        print(f"{text}{'' if is_met else '  MISSED'}", flush=True)
        missed += not is_met
    if missed:
        sys.exit(f"{missed} miss their goal.")
