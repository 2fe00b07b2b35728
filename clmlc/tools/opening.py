"""What the tools share: taking a model or a module, writing a file, and fitting a terminal."""

import math
import os
import textwrap
from collections.abc import Mapping
from typing import Any

from clmlc.compiler import compile
from clmlc.errors import Error, OptionError, unknown
from clmlc.files import PathLike, replacing
from clmlc.plan.artifact import is_artifact
from clmlc.runtime.module import Module, load


def is_compiled(model: object) -> bool:
    return isinstance(model, Module) or (
        isinstance(model, str | os.PathLike) and is_artifact(model)
    )


def check_options(options: Mapping[str, Any]) -> None:
    known = ["target", *(compile.__kwdefaults__ or ())]
    for name in options.keys() - known:
        raise OptionError(unknown("option", name, known))


def as_module(model: Any, options: Mapping[str, Any]) -> Module:
    """`model` is a module, a saved one, or whatever `compile` takes with `options`."""
    if not is_compiled(model):
        check_options(options)
        return compile(model, **options)
    if fixed := sorted(options.keys() - {"device"}):
        raise OptionError(
            f"The module is already compiled, so its {' and '.join(fixed)} cannot change. "
            "Pass the model itself."
        )
    if isinstance(model, Module):
        return Module(model._plan, options["device"]) if "device" in options else model
    return load(model, options.get("device"))


def write_text(path: PathLike, text: str) -> None:
    try:
        with replacing(path, durable=False) as stream:
            stream.write(text.encode("utf-8", "backslashreplace"))
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Check the folder.") from error


def printable(name: str) -> str:
    """Control characters in a model's names must not reach a terminal."""
    return name if name.isprintable() else ascii(name)


def shorten(name: str, width: int) -> str:
    """Keeps both ends, since names differ at either."""
    name, head = printable(name), (width - 2) // 3
    return name if len(name) <= width else f"{name[:head]}..{name[head + 2 - width :]}"


def tail(path: str, width: int) -> str:
    """A node's name is a path, whose end says most."""
    path = printable(path)
    return path if len(path) <= width else f"..{path[2 - width :]}"


def wrap(text: str, indent: str = "") -> str:
    """For 80 columns. Names and flags stay whole, so that they can be copied."""
    return textwrap.fill(
        text,
        79,
        initial_indent=indent,
        subsequent_indent=indent and f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def finite_or_none(value: Any) -> Any:
    """JSON has no infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
