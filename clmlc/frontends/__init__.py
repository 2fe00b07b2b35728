"""Reads models into graphs."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from numpy.typing import ArrayLike

from clmlc.errors import ModelError
from clmlc.frontends.binding import bind
from clmlc.frontends.shapes import Shapes, check_shapes, resolve_shape
from clmlc.graph import Function
from clmlc.graph.verifier import verify
from clmlc.plan import artifact

_TFLITE_IDENTIFIER = b"TFL3"
_NOT_MODELS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`",
    b"<!doctype": "is a web page, not a model. Download the raw file",
    b"<html": "is a web page, not a model. Download the raw file",
    artifact.MAGIC.lower().strip(): "is already compiled. Open it with clmlc.load",
}


def import_model(
    model: object,
    shapes: Mapping[str, Sequence[int]] | None = None,
    params: Mapping[str, ArrayLike] | None = None,
    example_inputs: Sequence[object] | None = None,
) -> Function:
    """A verified function whose nodes all have names, with `params` frozen."""
    sizes, params = check_shapes(shapes or {}), dict(params or {})
    if example_inputs is not None:
        raise ModelError("example_inputs= is for a torch.nn.Module. Use shapes= for other models.")
    if isinstance(model, Function):
        verify(model)
        for param in model.params:
            resolve_shape(param.name, param.shape, sizes)
        check_shapes(sizes, [param.name for param in model.params])
        return bind(model, params)
    function = _read(model, sizes, params)
    verify(function)
    # A frontend freezes what it can itself, since a shape may depend on a parameter.
    still_inputs = {param.name for param in function.params}
    return bind(function, {name: params[name] for name in params.keys() & still_inputs})


def _read(model: object, shapes: Shapes, params: Mapping[str, ArrayLike]) -> Function:
    if isinstance(model, str | os.PathLike):
        return _read_file(Path(model), shapes, params)
    if "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto):
        from clmlc.frontends.onnx import from_onnx

        return from_onnx(model, shapes, params)
    raise ModelError(
        f"Cannot compile a {type(model).__name__}. Pass a model file's path, an onnx.ModelProto "
        "or a clmlc.ir.Function."
    )


def _read_file(path: Path, shapes: Shapes, params: Mapping[str, ArrayLike]) -> Function:
    """The content decides the format, so a wrong extension does no harm."""
    try:
        with path.open("rb") as stream:
            start = stream.read(256)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not start:
        raise ModelError(f"{path} is empty. Export or download the model again.")
    for prefix, problem in _NOT_MODELS.items():
        if start.lower().lstrip().startswith(prefix):
            raise ModelError(f"{path} {problem}.")
    if start[4:8] == _TFLITE_IDENTIFIER:
        from clmlc.frontends.tflite import from_tflite

        return from_tflite(path, shapes, params)
    from clmlc.frontends.onnx import from_onnx, read_onnx

    return from_onnx(read_onnx(path), shapes, params)
