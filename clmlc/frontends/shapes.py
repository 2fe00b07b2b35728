"""Settles the shapes of a model's inputs."""

import operator
from collections.abc import Collection, Mapping, Sequence

from clmlc.errors import OptionError, unknown
from clmlc.graph import Shape

Shapes = Mapping[str, Shape]
Declared = Sequence[int | str] | None
"""A model's own shape for an input: text for an open dimension, None if even the rank is open."""
UNNAMED = ""
"""In shapes, it stands for the only open input, or else for the only input."""


class OpenShapesError(OptionError):
    """`declared` has the inputs that need a shape."""

    def __init__(self, message: str, declared: Mapping[str, Declared] | None = None) -> None:
        super().__init__(message)
        self.declared = dict(declared or {})


def check_shapes(
    shapes: Mapping[str, Sequence[int]], inputs: Collection[str] | None = None
) -> Shapes:
    if not isinstance(shapes, Mapping):
        raise OptionError(
            "shapes= must be a dict, such as {'x': (1, 3, 224, 224)}, or a list of dicts."
        )
    checked = {}
    for name, shape in shapes.items():
        if inputs is not None and name not in inputs:
            raise OptionError(unknown("input in shapes", name, inputs))
        try:
            checked[name] = tuple(map(operator.index, shape))
        except TypeError:
            checked[name] = (-1,)
        if min(checked[name], default=0) < 0:
            raise OptionError(f"The shape of {name!r} must be whole numbers from 0, not {shape!r}.")
    return checked


def resolve_shape(name: str, declared: Declared, shapes: Shapes) -> Shape | None:
    """None if a dimension stays open."""
    if name not in shapes:
        if declared is None or any(isinstance(extent, str) for extent in declared):
            return None
        return tuple(map(int, declared))
    given = shapes[name]
    if declared is not None and (
        len(declared) != len(given)
        or any(isinstance(d, int) and d != g for d, g in zip(declared, given, strict=True))
    ):
        raise OptionError(
            f"The model fixes input {name!r} at {_text(declared)}, so it cannot be {given}. "
            "Give only its open dimensions other sizes, or export the model again."
        )
    return given


def resolve_shapes(declared: Mapping[str, Declared], shapes: Shapes) -> dict[str, Shape]:
    """Names every open input at once, with the option that closes it."""
    shapes = _all_named(declared, shapes)
    check_shapes(shapes, declared)
    resolved = {name: resolve_shape(name, shape, shapes) for name, shape in declared.items()}
    still_open = {name: declared[name] for name, shape in resolved.items() if shape is None}
    if not still_open:
        return {name: shape for name, shape in resolved.items() if shape is not None}
    examples = {name: _example(shape or (1,)) for name, shape in still_open.items()}
    listed = ", ".join(f"{name!r} {_text(shape)}" for name, shape in still_open.items())
    flags = " ".join(f"--shape {name}={','.join(map(str, s))}" for name, s in examples.items())
    raise OpenShapesError(
        f"The model leaves dimensions open in {listed}. Give your sizes in the form "
        f"shapes={examples}, or {flags} on the command line.",
        still_open,
    )


def _all_named(declared: Mapping[str, Declared], shapes: Shapes) -> Shapes:
    if UNNAMED not in shapes or UNNAMED in declared:
        return shapes
    named = dict(shapes)
    shape = named.pop(UNNAMED)
    check_shapes(named, declared)
    still_open = [name for name in declared if resolve_shape(name, declared[name], named) is None]
    meant = still_open or list(declared)
    if len(meant) == 1 and meant[0] not in named:
        return {**named, meant[0]: shape}
    listed = ", ".join(f"{name!r} {_text(declared[name])}" for name in meant)
    found = f"{len(meant)} are open" if still_open else "none is left open"
    text = ",".join(map(str, shape))
    raise OptionError(
        f"--shape {text} names no input, and {found}: the model takes {listed or 'nothing'}. "
        f"Write it as --shape NAME={text}."
    )


def _example(declared: Sequence[int | str]) -> Shape:
    """Usual sizes, so that the example can be pasted: no convolution fits a side of 1."""
    usual = 224 if len(declared) == 4 else 128
    return tuple(
        extent if isinstance(extent, int) else usual if axis else 1
        for axis, extent in enumerate(declared)
    )


def _text(declared: Declared) -> str:
    return "(of any rank)" if declared is None else f"({', '.join(map(str, declared))})"
