"""Finds and reads the files in which a model keeps its weights."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from attrs import evolve, frozen

from clmlc.errors import ModelError
from clmlc.files import mapped_part
from clmlc.graph import Array, Shape
from clmlc.graph.lazy import (
    Borrowed,
    Box,
    Lazy,
    all_of,
    is_worth_deferring,
    shape_of,
    with_side,
    within,
)

IN_A_BYTE = {"int2": 4, "uint2": 4, "int4": 2, "uint4": 2}
_PLAIN_TYPES = {"bfloat16", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_MOST_MAPPED_BYTES = 2**24


def weight_file(model: Path, location: str) -> Path:
    """Without links. It lies in the model's folder, or in that of the file that it links to.

    So in a Hugging Face cache both may be links into `blobs`.
    """
    folders = (model.parent.resolve(), model.resolve().parent)
    try:
        named = (folder / location for folder in folders)
        link = next(filter(os.path.lexists, named), folders[0] / location)
        found = Path(os.path.realpath(link))
    except (TypeError, ValueError):
        raise _unreadable(model, location, "that is no file's name") from None
    if os.path.isabs(location):
        raise _unreadable(model, location, "that path is absolute")
    if not (any(map(found.is_relative_to, folders)) or _is_shared_blob(link, found, model)):
        raise _unreadable(model, location, f"that leads outside, to {found}")
    if not os.path.isfile(found):
        raise _unreadable(model, location, "there is no such file")
    return found


def _is_shared_blob(link: Path, found: Path, model: Path) -> bool:
    """huggingface_hub makes a repository's large blobs links too, into the cache's own store."""
    if not (os.path.islink(link) and os.path.islink(model)):
        return False
    blobs, own = (Path(os.path.realpath((p.parent / p.readlink()).parent)) for p in (link, model))
    store = blobs.parent.parent / "blobs"
    is_store = os.path.isfile(store / ".huggingface-shared-blobs")
    return blobs == own and is_store and found.is_relative_to(store)


@frozen
class Extent:
    """Some bytes of a file. Nothing stays open, since a model may have thousands of files."""

    path: Path
    start: int
    nbytes: int
    _version: tuple[int, ...]

    @classmethod
    def of_file(cls, path: Path) -> "Extent":
        status = path.stat()
        return cls(path.resolve(), 0, status.st_size, _version(status))

    def part(self, start: int, nbytes: int | None) -> "Extent":
        """With no length, up to the end."""
        count = self.nbytes - start if nbytes is None else nbytes
        if not 0 <= start <= start + count <= self.nbytes:
            raise ValueError(f"its {self.nbytes:,} bytes do not hold {count:,} from {start:,} on")
        return evolve(self, start=self.start + start, nbytes=count)

    def read(self) -> bytes:
        with self._opened() as stream:
            stream.seek(self.start)
            return stream.read(self.nbytes)

    def mapped(self) -> memoryview:
        with self._opened() as stream:
            return mapped_part(stream.fileno(), self.start, self.nbytes)

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as stream:
                if _version(os.fstat(stream.fileno())) != self._version:
                    raise OSError("it changed while the model was in use")
                yield stream
        except OSError as error:
            raise ModelError(
                f"Cannot read the weights in {self.path}: {error.strerror or error}. A large "
                "model's files must stay as they are until it is compiled."
            ) from error


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns


class Stored(Lazy):
    """A tensor in a file. Its strides count elements, and are row-major unless they are given."""

    def __init__(
        self, extent: Extent, shape: Shape, dtype: Any, strides: Shape | None = None
    ) -> None:
        super().__init__(shape, dtype)
        rows = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self._strides = [stride * self.dtype.itemsize for stride in strides or rows]
        self._extent = extent
        if min(*shape, *self._strides) < 0:
            raise ValueError(f"it has the shape {shape} and the strides {strides}")
        needed = self._place(all_of(shape)).nbytes
        if strides is None and needed != extent.nbytes:
            raise ValueError(f"it has {extent.nbytes:,} bytes for the shape {shape}")

    def read(self, box: Box) -> Array:
        order = np.argsort([-stride for stride in self._strides], kind="stable")
        result = np.empty([shape_of(box)[axis] for axis in order], self.dtype)
        self._copy(box, result := result.transpose(np.argsort(order)))
        return result

    def _copy(self, box: Box, result: Array) -> None:
        """Through one small mapping at a time."""
        place, shape = self._place(box), shape_of(box)
        if place.nbytes <= _MOST_MAPPED_BYTES:
            result[...] = np.ndarray(shape, self.dtype, place.mapped(), strides=self._strides)
            return
        axis = int(np.argmax([(n - 1) * s for n, s in zip(shape, self._strides, strict=True)]))
        start, stop = box[axis].start, box[axis].stop
        for ends in ((start, (start + stop) // 2), ((start + stop) // 2, stop)):
            half = with_side(box, axis, *ends)
            self._copy(half, result[within(half, box)])

    def _place(self, box: Box) -> Extent:
        first = sum(side.start * n for side, n in zip(box, self._strides, strict=True))
        last = sum((side.stop - 1) * n for side, n in zip(box, self._strides, strict=True))
        return self._extent.part(first, last - first + self.dtype.itemsize)

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's workers need not have the file."""
        return Borrowed, (self.whole(),)


class Unpacked(Lazy):
    """Integers of 4 or 2 bits, from rows of bytes whose lowest bits come first."""

    def __init__(self, packed: Lazy, dtype: str) -> None:
        super().__init__(
            (*packed.shape[:-1], packed.shape[-1] * IN_A_BYTE[dtype]), getattr(ml_dtypes, dtype)
        )
        self._packed, self._in_a_byte = packed, IN_A_BYTE[dtype]

    def read(self, box: Box) -> Array:
        first, lead = divmod(box[-1].start, self._in_a_byte)
        packed = self._packed.read((*box[:-1], slice(first, -(-box[-1].stop // self._in_a_byte))))
        values = unpack_bits(packed, self.dtype.name)
        return values[..., lead : lead + shape_of(box)[-1]].astype(self.dtype, copy=False)


def unpack_bits(packed: Array, dtype: str) -> Array:
    """Along the last axis. Each field goes to the top of a byte, and comes down with its sign."""
    in_a_byte, is_signed = IN_A_BYTE[dtype], dtype.startswith("int")
    rest = 8 - 8 // in_a_byte
    values = np.empty((*packed.shape, in_a_byte), "int8" if is_signed else "uint8")
    for place in range(in_a_byte):
        values[..., place] = (packed << (rest - place * 8 // in_a_byte)).view(values.dtype) >> rest
    return values.reshape(*packed.shape[:-1], packed.shape[-1] * in_a_byte)


def lazy_tensor(extent: Extent, shape: Shape, dtype: str) -> Lazy | None:
    """For a row-major tensor of a large model. None if it is better read at once."""
    if not (shape and is_worth_deferring(math.prod(shape))):
        return None
    if dtype not in IN_A_BYTE:
        return Stored(extent, shape, dtype) if dtype in _PLAIN_TYPES else None
    bytes_in_row, spare = divmod(shape[-1], IN_A_BYTE[dtype])
    if spare:
        return None
    packed = Stored(extent, (*shape[:-1], bytes_in_row), "uint8")
    return Unpacked(packed, dtype)


def find_weights(model: Path, location: str, offset: int | str, length: int | str | None) -> Extent:
    """With no length, up to the file's end."""
    try:
        (path := weight_file(model, location)).open("rb").close()
        return Extent.of_file(path).part(int(offset), None if length is None else int(length))
    except (OSError, ValueError) as error:
        raise _unreadable(model, location, getattr(error, "strerror", error)) from error


def _unreadable(model: Path, location: str, reason: object) -> ModelError:
    return ModelError(
        f"Cannot read the weights that {model} keeps in {location!r}: {reason}. "
        "They must lie, whole, in the model's own folder. Copy or download them there."
    )
