"""Tells model files apart. The content decides, so a wrong extension does no harm."""

import importlib.util
import os
from pathlib import Path
from typing import Literal

from clmlc.errors import ModelError
from clmlc.frontends.archives import ZIP_MAGIC, is_torchscript
from clmlc.frontends.foreign import refuse_foreign_file, refuse_foreign_folder
from clmlc.plan import artifact

_TFLITE_IDENTIFIER = b"TFL3"
_ONNX_FIRST_FIELD = b"\x08"
_SUFFIXES = (".tflite", ".pt2", ".gguf")
_NOT_MODELS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`",
    b"<!doctype": "is a web page, not a model. Download the raw file",
    b"<html": "is a web page, not a model. Download the raw file",
    artifact.MAGIC.lower().strip(): "is already compiled. Give its model, or use clmlc.load",
}


def format_of(path: Path) -> Literal["onnx", "tflite", "torchscript", "archive"]:
    """Raises for a file that is plainly no model."""
    if os.path.isdir(path):
        refuse_foreign_folder(path)
    try:
        with path.open("rb") as stream:
            start = stream.read(512)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    refuse_non_model(path, start)
    if start[4:8] == _TFLITE_IDENTIFIER:
        return "tflite"
    # MediaPipe's bundles have padding before the archive.
    if start.lstrip(b"\0").startswith(ZIP_MAGIC):
        return "torchscript" if is_torchscript(path) else "archive"
    refuse_foreign_file(path, start)
    if path.suffix.lower() in _SUFFIXES and not start.startswith(_ONNX_FIRST_FIELD):
        raise ModelError(
            f"{path} is damaged: it does not start as a {path.suffix} file does. "
            "Export or download it again."
        )
    return "onnx"


def refuse_non_model(path: Path, start: bytes) -> None:
    if not start:
        raise ModelError(f"{path} is empty. Export or download the model again.")
    for prefix, problem in _NOT_MODELS.items():
        if start.lower().lstrip().startswith(prefix):
            raise ModelError(f"{path} {problem}.")


def require_torch(path: Path) -> None:
    if importlib.util.find_spec("torch") is None:
        raise ModelError(f"Reading {path} needs PyTorch. Install clmlc's `torch` extra.")


def parsed(model: object) -> object:
    """An ONNX or TorchScript file as an object, which several can read. All else as it is.

    A large model stays a path too: its weights stay in their files, and the rest is quick to parse.
    """
    if not isinstance(model, str | os.PathLike):
        return model
    if (kind := format_of(Path(model))) == "torchscript":
        require_torch(Path(model))
        from clmlc.frontends.pytorch.scripts.files import load

        return load(Path(model))
    if kind != "onnx":
        return model
    from clmlc.frontends.onnx.reading import LargeOnnx, read_onnx

    return model if isinstance(read := read_onnx(Path(model)), LargeOnnx) else read
