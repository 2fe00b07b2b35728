"""Takes a model or something compiled, whose options can no longer change."""

import os
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from clmlc.compiler.compile import compile
from clmlc.compiler.options import DEFAULTS, Kept, check_names, kept_in
from clmlc.errors import OptionError
from clmlc.frontends.shapes import UNNAMED, check_shapes
from clmlc.plan import Plan
from clmlc.plan.artifact import is_artifact
from clmlc.plan.names import aliases_of, by_own_names
from clmlc.preprocess.models import model_shapes
from clmlc.preprocess.parsing import as_pipeline, from_notes
from clmlc.runtime.module import Module, internals, load
from clmlc.target import Target, needs_device, parse_target


def is_compiled(model: object) -> bool:
    return isinstance(model, Module) or (
        isinstance(model, str | os.PathLike) and is_artifact(model)
    )


def as_module(model: Any, options: Mapping[str, Any]) -> Module:
    """`model` is a module, a saved one, or whatever `compile` takes with `options`."""
    check_names(options)
    if not is_compiled(model):
        return compile(model, **options)
    if isinstance(model, Module):
        refuse_changes("The module", options, internals(model).plan)
        return Module(internals(model).plan, options["device"]) if "device" in options else model
    module = load(model, options.get("device"))
    refuse_changes(os.path.basename(model), options, internals(module).plan)
    return module


def options_of(plan: Plan) -> dict[str, Any]:
    """The arguments of `compile` that made the plan, as far as it tells them."""
    noted, pipeline = plan.notes.get("options", {}), from_notes(plan.notes)
    inputs = [plan.tensors[index] for index in plan.inputs]
    return {
        "target": plan.target,
        "precision": plan.precision,
        "shapes": model_shapes(pipeline, inputs) if pipeline else {t.name: t.shape for t in inputs},
        **{name: noted[name] for name in kept_in(Kept.NOTES) if name in noted},
    }


def refuse_changes(name: str, options: Mapping[str, Any], plan: Plan) -> None:
    """An option of something compiled can only repeat what it was compiled with."""
    own = {**DEFAULTS, **options_of(plan)}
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
    return None if needs_device(target) else evolve(parse_target(target), text="")
