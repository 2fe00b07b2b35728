"""The header of a GGUF file, or of all parts of a split one.

`gguf.GGUFReader` makes arrays for every string, which takes many seconds for a real vocabulary.
"""

import math
import re
import struct
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from clmlc.errors import ModelError
from clmlc.frontends.language.gguf_tensors import gguf_tensor
from clmlc.frontends.language.outline import StoredTensor
from clmlc.frontends.language.settings import Settings
from clmlc.frontends.weight_files import Extent, find_weights

_VERSIONS = (2, 3)
_NUMBERS: dict[int, str] = {
    GGUFValueType.UINT8: "<u1",
    GGUFValueType.INT8: "<i1",
    GGUFValueType.UINT16: "<u2",
    GGUFValueType.INT16: "<i2",
    GGUFValueType.UINT32: "<u4",
    GGUFValueType.INT32: "<i4",
    GGUFValueType.UINT64: "<u8",
    GGUFValueType.INT64: "<i8",
    GGUFValueType.FLOAT32: "<f4",
    GGUFValueType.FLOAT64: "<f8",
    GGUFValueType.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")
_MOST_AXES = 4
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def parts_of(name: str) -> list[str]:
    """The files of a split model, by the name of any of them. Otherwise that name alone."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{n + 1:05}-of-{match[2]}.gguf" for n in range(int(match[2]))]


def choice_among(model: object, files: Iterable[str]) -> str | None:
    """Advice for a folder or a repository, if any of its files are GGUF."""
    firsts = sorted(f for f in files if f.endswith(".gguf") and parts_of(f)[:1] == [f])
    return f"Give {model}/FILE, with one of {', '.join(firsts)}." if firsts else None


def read_gguf(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The metadata as plain values, and the tensors."""
    metadata, tensors = _read_part(path, Extent.of_file(path))
    if (count := Settings(metadata, path).count("split.count", 1, least=0)) <= 1:
        return metadata, tensors
    if len(names := parts_of(path.name)) != count:
        raise ModelError(
            f"{path} is one of the {count} parts of a split GGUF file. Give the parts their "
            f"names back, as in model-00001-of-{count:05}.gguf, and keep them in one folder."
        )
    parts = [_read_part(path.with_name(name), find_weights(path, name, 0, None)) for name in names]
    return parts[0][0], {name: tensor for _, own in parts for name, tensor in own.items()}


def _read_part(path: Path, file: Extent) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    try:
        return _Header(path, file).read()
    except (ValueError, OverflowError, RecursionError, struct.error) as error:
        reason = error if isinstance(error, _Damage) else "its header breaks off"
        raise ModelError(f"{path} is damaged or cut short: {reason}. Download it again.") from error


class _Damage(ValueError):  # noqa: N818
    pass


class _Header:
    def __init__(self, path: Path, file: Extent) -> None:
        self._path, self._file, self._data, self._at = path, file, file.mapped(), 0

    def read(self) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
        magic, version, tensor_count, key_count = self._unpack("<4sIQQ")
        if magic != b"GGUF":
            raise _Damage("it does not start as a GGUF file does")
        if version not in _VERSIONS:
            what = "big-endian" if version >> 24 in _VERSIONS else f"of version {version}"
            raise ModelError(
                f"{self._path} is a GGUF file that is {what}. clmlc reads little-endian files "
                "of versions 2 and 3."
            )
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self._strings(1)[0]) in metadata:
                raise _Damage(f"it has the key {key!r} twice")
            metadata[key] = self._values(self._unpack("<I")[0], 1)[0]
        listed = {}
        for _ in range(tensor_count):
            name, (rank,) = self._strings(1)[0], self._unpack("<I")
            if name in listed or rank > _MOST_AXES:
                raise _Damage("its list of tensors is garbled")
            *extents, code, offset = self._unpack(f"<{rank}QIQ")
            listed[name] = tuple(extents[::-1]), code, offset
        step = Settings(metadata, self._path).count("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        start = self._at + -self._at % step
        return metadata, {
            name: self._tensor(name, shape, code, start + offset)
            for name, (shape, code, offset) in listed.items()
        }

    def _tensor(self, name: str, shape: tuple[int, ...], code: int, start: int) -> StoredTensor:
        if code not in GGML_QUANT_SIZES:
            raise ModelError(
                f"The tensor {name!r} of {self._path} has the type number {code}, which clmlc "
                "does not support. Use another quantisation of the model, such as Q4_K_M."
            )
        kind = GGMLQuantizationType(code)
        in_block, block_bytes = GGML_QUANT_SIZES[kind]
        if not shape or shape[-1] % in_block:
            raise _Damage(f"the tensor {name!r} of shape {shape} is no whole {kind.name} blocks")
        nbytes = math.prod(shape) // in_block * block_bytes
        if start + nbytes > self._file.nbytes:
            raise _Damage(f"the tensor {name!r} ends beyond its {self._file.nbytes:,} bytes")
        extent = self._file.part(start, nbytes)
        return StoredTensor(shape, partial(gguf_tensor, name, extent, shape, kind))

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(layout, self._data, self._at)
        self._at += struct.calcsize(layout)
        return values

    def _values(self, kind: int, count: int) -> list[Any]:
        if count > len(self._data) - self._at:
            raise _Damage("its header breaks off")
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind == GGUFValueType.ARRAY:
            return [self._values(*self._unpack("<IQ")) for _ in range(count)]
        if kind not in _NUMBERS:
            raise _Damage(f"its metadata has a value of the unknown type {kind}")
        numbers = np.frombuffer(self._data, _NUMBERS[kind], count, self._at)
        self._at += numbers.nbytes
        return numbers.tolist()

    def _strings(self, count: int) -> list[str]:
        data, end, strings = self._data, self._at, []
        for _ in range(count):
            start = end + _LENGTH.size
            if (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
                raise _Damage("its header breaks off")
            strings.append(str(data[start:end], "utf-8", "replace"))
        self._at = end
        return strings
