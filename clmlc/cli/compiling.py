"""The flags of every command that compiles a model, declared once."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clmlc.cli import common

if TYPE_CHECKING:
    from clmlc.cli.arrays import InputFiles
    from clmlc.runtime.module import Module

Options = dict[str, Any]
"""Arguments of `clmlc.compile`: those that the user gave."""
Command = Callable[..., None]

_FLAGS = {
    "target": common.Target,
    "shapes": common.Shapes,
    "precision": common.Precision,
    "keep_float32": common.KeepFloat32,
    "samples": Annotated[
        list[Path] | None,
        typer.Option(
            "--samples",
            metavar="FILE",
            help="Real inputs, as --input takes them or stacked: pin what they need. Repeatable.",
        ),
    ],
    "tuning": common.Tuning,
    "preprocess": Annotated[
        str | None,
        typer.Option(
            "--preprocess",
            metavar="PIPELINE",
            help="Take frames: imagenet, or such as 'imagenet frame=480x640 format=nv21'.",
        ),
    ],
    "sparse": Annotated[
        bool | None,
        typer.Option(
            "--sparse/--no-sparse", help="Sparse kernels for pruned layers. Default: as tuned."
        ),
    ],
    "opt_level": Annotated[
        int | None, typer.Option("--opt-level", help="0 fuses nothing. Default: 3.")
    ],
    "disabled_templates": Annotated[
        list[str] | None,
        typer.Option("--disable-template", metavar="NAME", help="A kernel template not to use."),
    ],
    "keep_small_regions": Annotated[
        bool | None,
        typer.Option("--keep-small-regions", help="Give CLML even what cannot pay for its copies."),
    ],
    "device": common.Device,
}


def takes_options(*left_out: str) -> Callable[[Command], Command]:
    """Gives a command the flags, but for `left_out`. They arrive in its argument `options`."""
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
        for name, flag in _FLAGS.items()
        if name not in left_out
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            preprocess = arguments.get("preprocess")
            options = {flag.name: arguments.pop(flag.name) for flag in flags}
            options["shapes"] = common.parse_shapes(options["shapes"]) or None
            options["samples"] = input_files(options["samples"], preprocess)
            given = {name: value for name, value in options.items() if value is not None}
            command(**arguments, options=given)

        own = inspect.signature(command).parameters.values()
        parameters = [*(parameter for parameter in own if parameter.name != "options"), *flags]
        gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gather

    return decorate


def input_files(paths: Sequence[Path] | None, preprocess: str | None) -> "InputFiles | None":
    from clmlc.cli.arrays import InputFiles

    return InputFiles(paths, preprocess) if paths else None


def files_in(options: Options) -> list[Path | None]:
    """Those that compiling reads, and so no output may replace."""
    return [options.get("tuning"), *(options["samples"].paths if "samples" in options else ())]


def open_module(path: Path, options: Mapping[str, Any]) -> "Module":
    """Loads a saved module, or compiles a model."""
    from clmlc.compiler import compile
    from clmlc.compiler.compiled import as_module, is_compiled

    if not is_compiled(path):
        with common.progress(f"Compiling {path.name}"):
            return compile(path, **options)
    return as_module(path, options)


def open_with_inputs(
    path: Path, options: Mapping[str, Any], input_file: Path | None
) -> tuple["Module", dict[str, Any]]:
    from clmlc.cli import arrays, frames
    from clmlc.preprocess.text import declared_in, from_notes
    from clmlc.runtime.module import internals

    text = options.get("preprocess")
    others = {name: value for name, value in options.items() if name != "preprocess"}
    pipeline = frames.pipeline_for(text, path, input_file)
    module = open_module(path, {**others, "preprocess": pipeline} if pipeline else others)
    if input_file is None:
        return module, internals(module).sample_inputs()
    notes = internals(module).plan.notes
    own, declared = from_notes(notes), declared_in(notes)
    return module, arrays.read_inputs(input_file, module.inputs, own, declared, text)
