"""Input and output files."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen

from clmlc.cli.frames import photo_inputs
from clmlc.errors import Error, InputError
from clmlc.files import replacing
from clmlc.graph import Array
from clmlc.photos.files import holds_photo
from clmlc.plan import Tensor
from clmlc.preprocess import Pipeline


@frozen
class InputFiles:
    """The files of a repeated flag, as the compiler's `InputSource`."""

    paths: Sequence[Path]
    preprocess: str | None

    def parts(self) -> list["InputFiles"]:
        return [InputFiles([path], self.preprocess) for path in self.paths]

    def read_for(
        self, ports: Sequence[Tensor], own: Pipeline | None, declared: Mapping[str, str]
    ) -> dict[str, dict[str, Array]]:
        return {
            str(path): read_inputs(path, ports, own, declared, self.preprocess)
            for path in self.paths
        }


def read_inputs(
    path: Path,
    inputs: Sequence[Tensor],
    own: Pipeline | None,
    declared: Mapping[str, str],
    text: str | None,
) -> dict[str, Array]:
    """The pipelines: `own` is compiled in, `declared` by metadata, and `text` by `--preprocess`."""
    if holds_photo(path):
        return photo_inputs(path, inputs, own, text, declared)
    names = [tensor.name for tensor in inputs]
    try:
        content = np.load(path, allow_pickle=False)
        arrays = {"arr_0": content} if isinstance(content, np.ndarray) else dict(content)
    # NumPy evaluates a file's header as Python, and a damaged one raises almost anything.
    except Exception as error:
        reason = getattr(error, "strerror", None) or "it is not a whole .npz or .npy of numbers"
        raise InputError(f"Cannot read {path}: {reason}. Write it with numpy.savez.") from error
    # np.savez gives these names to arrays that were passed by position.
    positional = [f"arr_{number}" for number in range(len(arrays))]
    if list(arrays) != positional or set(arrays) == set(names):
        return arrays
    if len(arrays) != len(names):
        raise InputError(
            f"{path} has {len(arrays)} unnamed arrays. Save an .npz with keys {names}."
        )
    return dict(zip(names, arrays.values(), strict=True))


def write_outputs(outputs: Mapping[str, Array], path: Path) -> None:
    # Both formats ask for the position in the file, which a pipe or a device does not know.
    content = io.BytesIO()
    if path.suffix.lower() == ".npy" and len(outputs) == 1:
        np.save(content, next(iter(outputs.values())))
    else:
        # np.savez cannot store an output that is named like one of its own parameters.
        with zipfile.ZipFile(content, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    try:
        with replacing(path) as stream:
            stream.write(content.getbuffer())
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Check the folder.") from error


def summarize(array: Array) -> dict[str, Any]:
    finite = array[np.isfinite(array)].astype(np.float64)
    statistics = ("min", "max", "mean")
    return {
        "shape": list(array.shape),
        "dtype": array.dtype.name,
        **{name: float(getattr(finite, name)()) if finite.size else None for name in statistics},
        "not_finite": array.size - finite.size,
    }
