"""The command line. Commands import the compiler only when they run, so that help is quick."""

import sys
import warnings
from typing import Annotated

import typer

import clmlc
from clmlc.cli import clml, debugging, demo, evaluation, inspection, models, tuning

app = typer.Typer(
    help="Compile neural networks for Adreno GPUs, and run them with OpenCL.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo.demo)
app.command("compile")(models.compile_model)
app.command("run")(models.run)
app.command("bench")(models.bench)
app.command("eval")(evaluation.evaluate)
app.command("tune")(tuning.tune)
app.command("inspect")(inspection.inspect)
app.command("profile")(debugging.profile)
app.command("verify")(debugging.verify)
app.command("doctor")(debugging.doctor)
app.command("adreno-setup")(inspection.adreno_setup)
app.add_typer(clml.app, name="clml")


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"clmlc {clmlc.__version__}")
        raise typer.Exit


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="clmlc")
    except clmlc.Error as error:
        sys.exit(f"error: {error}")
