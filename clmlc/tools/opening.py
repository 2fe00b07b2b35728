"""What the tools share: taking a model or a module, writing a file, and fitting a terminal."""

import math
import os
import re
import textwrap
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from clmlc.compiler import NOTED_OPTIONS, compile
from clmlc.errors import Error, OptionError, unknown
from clmlc.files import PathLike, as_path, replacing
from clmlc.frontends.shapes import UNNAMED, check_shapes
from clmlc.plan import Plan
from clmlc.plan.artifact import is_artifact
from clmlc.plan.names import aliases_of, by_own_names
from clmlc.preprocess.graphs import model_shapes
from clmlc.preprocess.text import as_pipeline, from_notes
from clmlc.runtime.module import Module, load
from clmlc.target import Target, parse_target
from clmlc.tools.outputs import Kind, protect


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
    check_options(options)
    if not is_compiled(model):
        return compile(model, **options)
    if isinstance(model, Module):
        refuse_changes("The module", options, model._plan)
        return Module(model._plan, options["device"]) if "device" in options else model
    module = load(model, options.get("device"))
    refuse_changes(os.path.basename(model), options, module._plan)
    return module


def options_of(plan: Plan) -> dict[str, Any]:
    """The arguments of `compile` that made the plan, as far as it tells them."""
    noted, pipeline = plan.notes.get("options", {}), from_notes(plan.notes)
    inputs = [plan.tensors[index] for index in plan.inputs]
    return {
        "target": plan.target,
        "precision": plan.precision,
        "shapes": model_shapes(pipeline, inputs) if pipeline else {t.name: t.shape for t in inputs},
        **{name: noted[name] for name in NOTED_OPTIONS if name in noted},
    }


def refuse_changes(name: str, options: Mapping[str, Any], plan: Plan) -> None:
    """An option of something compiled can only repeat what it was compiled with."""
    own = {**(compile.__kwdefaults__ or {}), **options_of(plan)}
    aliases = aliases_of(plan.tensors[index] for index in plan.inputs)
    if options.get("shapes"):
        options = {**options, "shapes": by_own_names(check_shapes(options["shapes"]), aliases)}
    changed = [o for o, v in options.items() if o != "device" and not _repeats(o, v, own[o])]
    if changed:
        raise OptionError(
            f"{name} is already compiled, so its {' and '.join(changed)} cannot change. "
            f"Leave {'them' if changed[1:] else 'that'} out, or give the model itself."
        )


def _repeats(option: str, asked: Any, own: Any) -> bool:
    if asked is None:
        return own is None or option == "shapes"
    if option == "shapes":
        # A plan does not tell which of its inputs was open.
        return all(
            shape in own.values() if name == UNNAMED else own.get(name) == shape
            for name, shape in check_shapes(asked).items()
        )
    if option in ("keep_float32", "disabled_templates"):
        return set(asked if isinstance(asked, list | tuple | set) else [str(asked)]) == set(own)
    if own is None:
        return False
    if option == "target":
        return bool(asked == own) or _profile(asked) == _profile(own) is not None
    if option == "preprocess":
        asked, own = as_pipeline(asked), as_pipeline(own)
        left_open = [key for key in ("frame", "size", "layout", "input") if not getattr(asked, key)]
        asked = evolve(asked, **{key: getattr(own, key) for key in left_open})
    return bool(asked == own)


def _profile(target: str) -> Target | None:
    """None for the device at hand, which may not be the one that a file was compiled on."""
    names_one = re.search("adreno|model=", str(target))
    return evolve(parse_target(target), text="") if names_one else None


def write_text(path: PathLike, kind: Kind, text: str) -> None:
    protect(as_path(path), kind)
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
