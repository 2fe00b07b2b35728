"""Reads models into graphs."""

import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from numpy.typing import ArrayLike

from clmlc.errors import ModelError, OptionError
from clmlc.frontends.archives import ZIP_MAGIC, check_exported_program
from clmlc.frontends.binding import bind
from clmlc.frontends.shapes import Shapes, check_shapes, resolve_shape
from clmlc.graph import Function
from clmlc.graph.verifier import verify
from clmlc.plan import artifact

if TYPE_CHECKING:
    import onnx

_TFLITE_IDENTIFIER = b"TFL3"
_ONNX_FIRST_FIELD = b"\x08"
_NOT_MODELS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`",
    b"<!doctype": "is a web page, not a model. Download the raw file",
    b"<html": "is a web page, not a model. Download the raw file",
    artifact.MAGIC.lower().strip(): "is already compiled. Give its model, or use clmlc.load",
}


def import_model(
    model: object,
    shapes: Mapping[str, Sequence[int]] | None = None,
    params: Mapping[str, ArrayLike] | None = None,
    example_inputs: object = None,
) -> Function:
    """A verified function whose nodes all have names, with `params` frozen."""
    if not isinstance(params, Mapping | None):
        raise OptionError("params= must be a dict of arrays, by the names of inputs.")
    sizes, params = check_shapes(shapes or {}), dict(params or {})
    if _is_instance(model, "torch.nn", "Module"):
        from clmlc.frontends.pytorch.programs import export

        model = export(model, example_inputs)
    elif example_inputs is not None:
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
    if _is_instance(model, "onnx", "ModelProto"):
        from clmlc.frontends.onnx import from_onnx

        return from_onnx(cast("onnx.ModelProto", model), shapes, params)
    if _is_instance(model, "torch.export", "ExportedProgram"):
        from clmlc.frontends.pytorch.importer import from_torch

        return from_torch(model, shapes, params)
    raise ModelError(
        f"Cannot compile a {type(model).__name__}. Pass a model file's path, an onnx.ModelProto, "
        "a torch.export program, a torch.nn.Module or a clmlc.ir.Function."
    )


def _is_instance(model: object, module: str, name: str) -> bool:
    """Imports nothing: whoever has such an object has imported its module."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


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
    # MediaPipe's bundles have padding before the archive.
    if start.lstrip(b"\0").startswith(ZIP_MAGIC):
        check_exported_program(path)
        if importlib.util.find_spec("torch") is None:
            raise ModelError(f"Reading {path} needs PyTorch. Install clmlc's `torch` extra.")
        from clmlc.frontends.pytorch.programs import load

        return _read(load(path), shapes, params)
    if path.suffix.lower() in (".tflite", ".pt2") and not start.startswith(_ONNX_FIRST_FIELD):
        raise ModelError(
            f"{path} is damaged: it does not start as a {path.suffix} file does. "
            "Export or download it again."
        )
    from clmlc.frontends.onnx import from_onnx, read_onnx

    return from_onnx(read_onnx(path), shapes, params)
