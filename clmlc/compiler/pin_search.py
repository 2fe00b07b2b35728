"""Finds a few nodes that, kept in float32, bring a half model within the tolerance."""

from collections.abc import Callable, Sequence

from clmlc.compiler.step_checks import StepCheck
from clmlc.compiler.trial import Trial

_MOST_PRUNING_TRIALS = 40


def find_pins(failed: Trial, tell: Callable[[str], None]) -> tuple[str, ...]:
    """Further pins, which runs have shown to be enough for every case. Empty if none are."""
    given = failed.options.keep_float32

    def attempt(pins: Sequence[str]) -> Trial:
        tell(f"Trying {len(pins)} more in float32")
        return failed.changed(keep_float32=(*given, *pins))

    pins: list[str] = []
    trial, count = failed, 1
    while case := trial.failed:
        held = {*given, *pins}
        free = [step for step in _by_blame(trial.steps(case)) if _pins_of(step) - held]
        if not free:
            return ()
        chosen = [step for step in free if step.overflows] or free[:count]
        pins += dict.fromkeys(n for s in chosen for n in s.nodes if n in _pins_of(s) - held)
        trial, count = attempt(pins), count * 2
    return _pruned(pins, lambda fewer: attempt(fewer).passes)


def _pins_of(step: StepCheck) -> set[str]:
    """One pin holds for a whole kernel, but only for one op of a library's region."""
    return set(step.nodes[:1] if step.template else step.nodes)


def _by_blame(steps: Sequence[StepCheck]) -> list[StepCheck]:
    """A step is to blame for its own error, and for magnifying the rounding of its inputs."""
    blame, before = [], 0.0
    for step in steps:
        growth = step.accumulated_error - before if step.accumulated_error > before else 0
        blame.append(max(step.error, growth))
        before = max(before, step.accumulated_error)
    return [steps[n] for n in sorted(range(len(steps)), key=lambda n: -blame[n])]


def _pruned(pins: list[str], suffice: Callable[[Sequence[str]], bool]) -> tuple[str, ...]:
    """Drops runs of pins, ever shorter, while the others suffice."""
    size, trials = len(pins) // 2, 0
    while size:
        for start in reversed(range(0, len(pins), size)):
            fewer = pins[:start] + pins[start + size :]
            trials += 1
            if fewer and trials <= _MOST_PRUNING_TRIALS and suffice(fewer):
                pins = fewer
        size //= 2
    return tuple(pins)
