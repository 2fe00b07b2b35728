"""Runs the self-test, times sample layers, fits the rates and writes the file."""

import time

from attrs import asdict, frozen

from clmlc.backends.cost.calibration_file import Calibration, Failure
from clmlc.backends.cost.fitting import Score, left_out_estimates, refit
from clmlc.calibration.survey import Survey, timings_of
from clmlc.debug.self_test import Check, check_templates
from clmlc.errors import DeviceError
from clmlc.files import PathLike, as_path
from clmlc.output_files import FileKind, check_writable, write_text
from clmlc.progress import budget_bar
from clmlc.tuning.bench import LocalBench
from clmlc.tuning.trials import Trials, check_budget

_FEWEST_LAYERS = 12
"""One of each kind. Timing goes on past the budget until so many are done."""
_MOST_OVERTIME_SECONDS = 600
_FOLDS = 3


@frozen
class CalibrationReport:
    path: str
    device: str
    checks: int
    failures: tuple[Failure, ...]
    layers: int
    trials: int
    error: float
    """Four in five layers that the fit did not see are estimated within this factor."""
    error_before: float
    """The same for the built-in profile."""


def calibrate(
    path: PathLike,
    device: str | int | None = None,
    *,
    seconds: float = 120,
    progress: bool | None = None,
) -> CalibrationReport:
    """Checks every template on a device, fits the cost model to it, and writes both to `path`.

    Pass that file to `compile` as `calibration=`. It holds nothing of your models.

    Args:
        seconds: the time for timing, after the checks.
        progress: whether to draw a bar on stderr; by default, if it is a terminal.
    """
    check_budget(seconds)
    check_writable(as_path(path), FileKind.CALIBRATION)
    bench = LocalBench(device)
    target, has_images = bench.target("opencl"), bench.device.max_image_side > 0
    with budget_bar(seconds, progress) as show:
        checks: list[Check] = []
        for check in check_templates(device, has_images):
            checks.append(check)
            show(0, f"Checking the templates: {check.name}")
        failures = [
            Failure(template=c.name, scope=c.scope, precision=c.precision)
            for c in checks
            if c.problem
        ]
        survey = Survey(target, has_images)
        start = time.monotonic()

        def goes_on() -> bool:
            spent = time.monotonic() - start
            show(spent, f"Timing sample layers: {len(survey.timed)} kernels")
            overtime = _MOST_OVERTIME_SECONDS * (survey.layers <= _FEWEST_LAYERS)
            return spent < seconds + overtime

        Trials(bench.workers(), survey.propose, survey.report).run(goes_on)
        show(seconds, "Fitting")
        if len({str(trial["layer"]) for trial in survey.timed}) < _FOLDS:
            raise DeviceError(
                f"Too few kernels ran on {bench.device} to fit anything. "
                "`clmlc doctor --self-test` shows why."
            )
        timings, before = timings_of(survey.timed, target), target.profile.rates
        score = Score.of(timings, left_out_estimates(timings, lambda t: refit(t, before), _FOLDS))
        calibration = Calibration(
            device=bench.device.name,
            driver=bench.device.driver,
            kind=target.kind,
            model=target.model,
            compute_units=target.compute_units,
            checks=len(checks),
            failures=tuple(dict.fromkeys([*failures, *survey.failures])),
            error=score.error,
            rates=asdict(refit(timings, before)),
            trials=survey.timed,
        )
    write_text(path, FileKind.CALIBRATION, calibration.text())
    return CalibrationReport(
        str(path),
        str(bench.device),
        len(checks),
        calibration.failures,
        len(score.errors),
        len(survey.timed),
        score.error,
        Score.of(timings, timings.estimates(before)).error,
    )
