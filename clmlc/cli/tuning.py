"""`tune` and `calibrate`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from clmlc.cli import common, compiling
from clmlc.cli.evaluation import Scheduler
from clmlc.errors import OptionError


@compiling.takes_options("tuning", "keep_small_regions")
def tune(
    model: common.SourcePath,
    options: compiling.Options,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Records to append to. Default: MODEL.tuning.jsonl."),
    ] = None,
    seconds: Annotated[float, typer.Option(help="The time budget.")] = 120,
    scheduler: Scheduler = None,
    as_json: common.Json = False,
) -> None:
    """Find the fastest kernels for a model on a device."""
    from attrs import asdict

    from clmlc.tuning import tuner

    output = output or common.beside(model, ".tuning.jsonl")
    with suppress(OSError):
        if output.is_fifo():
            raise OptionError(f"{output} is a pipe, and tune reads its records back. Give a file.")
    try:
        result = tuner.tune(model, output, seconds=seconds, scheduler=scheduler, **options)
    except KeyboardInterrupt:
        common.say(f"Stopped. {output} has the results so far; run again to go on.")
        raise typer.Exit(130) from None
    regions = f"; {result.regions} regions timed both ways" * bool(result.regions)
    common.report(
        as_json,
        asdict(result),
        f"{result.untuned_ms:.3f} ms untuned, {result.tuned_ms:.3f} ms tuned, on {result.device}\n"
        f"{result.trials} candidates for {result.layers} layers, {result.failures} skipped"
        f"{regions}\n"
        f"Use the records with --tuning {output}. Every trial is in {result.log}",
    )


@compiling.takes_only("device")
def calibrate(
    options: compiling.Options,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path(
        "calibration.json"
    ),
    seconds: Annotated[float, typer.Option(help="The time for timing, after the checks.")] = 120,
    as_json: common.Json = False,
) -> None:
    """Check the templates on a device, and fit the cost model to it."""
    from attrs import asdict

    from clmlc.calibration.calibrate import calibrate

    common.make_way_for(output)
    result = calibrate(output, options.get("device"), seconds=seconds)
    lines = [
        f"{result.checks} checks and {result.trials} timed kernels on {result.device}",
        *(f"FAILED: {f.template} on {f.scope} in {f.precision}" for f in result.failures),
        f"Four in five of {result.layers} layers, each left out of the fit, are estimated within",
        f"a factor of {result.error:g}. With the built-in profile it is {result.error_before:g}.",
        f"Compile with --calibration {output}. It holds nothing of your models.",
    ]
    common.report(as_json, asdict(result), "\n".join(lines))
    raise typer.Exit(1 if result.failures else 0)
