"""`tune`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from clmlc.cli import common, compiling
from clmlc.cli.evaluation import Scheduler
from clmlc.errors import OptionError


@compiling.takes_options("tuning", "keep_small_regions")
def tune(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.")],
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
    common.report(
        as_json,
        asdict(result),
        f"{result.untuned_ms:.3f} ms untuned, {result.tuned_ms:.3f} ms tuned, on {result.device}\n"
        f"{result.trials} candidates for {result.layers} layers, {result.failures} skipped\n"
        f"Use the records with --tuning {output}",
    )
