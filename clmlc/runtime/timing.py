"""Times a model from input on the host to output on the host."""

import statistics
import time
from collections.abc import Callable

from attrs import frozen

_WARM_UP_SECONDS = 0.2


@frozen
class Timing:
    runs: int
    median_ms: float
    min_ms: float
    max_ms: float


def time_calls(
    call: Callable[[], object],
    runs: int | None = None,
    seconds: float = 1,
    after_each: Callable[[], object] = lambda: None,
) -> Timing:
    """Times `runs` calls, or as many as fit in `seconds` but at least three, after a warm-up."""

    def timed() -> float:
        start = time.perf_counter()
        call()
        milliseconds = (time.perf_counter() - start) * 1e3
        after_each()
        return milliseconds

    timed()
    warm = time.perf_counter() + _WARM_UP_SECONDS
    while runs is None and time.perf_counter() < warm:
        timed()
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < (runs or 3) or (runs is None and time.perf_counter() < deadline):
        samples.append(timed())
    return Timing(len(samples), statistics.median(samples), min(samples), max(samples))
