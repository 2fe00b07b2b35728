"""Reads a file's tensors: their types, and their elements wherever those lie."""

import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from clmlc.errors import ModelError
from clmlc.frontends.tflite.model import COMPLEX, RESOURCE, Tensor
from clmlc.frontends.tflite.schema import member, names, numbers, pick, schema, tables, text
from clmlc.frontends.tflite.sparsity import Level, densify
from clmlc.frontends.weight_files import IN_A_BYTE, Extent, find_weights, lazy_tensor, unpack_bits
from clmlc.graph import Array, Shape, constant
from clmlc.graph.interpreter import MOST_FOLDED_ELEMENTS
from clmlc.graph.lazy import Lazy, is_large
from clmlc.ops.cast_and_select import cast
from clmlc.ops.derived import derived
from clmlc.ops.movement import reshape, slice_axes

_DTYPES = {code: name.lower() for code, name in names(schema.TensorType).items()}
_NUMERIC = {"bool", "float16", "float32", "float64", COMPLEX} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_WIDENED = {
    "int2": "int8",
    "int4": "int8",
    "uint4": "uint8",
    "bfloat16": "float32",
    RESOURCE: "int32",
}

Content = bytes | memoryview


def content_of(path: Path) -> Content:
    """A large file is mapped, so that only its structure is read."""
    return Extent.of_file(path).mapped() if is_large(path.stat().st_size) else path.read_bytes()


class Tensors:
    def __init__(self, model: Any, content: Content, path: Path) -> None:
        self._path, self._content = path, np.frombuffer(content, np.uint8)
        self._buffers = [_buffer(buffer, content) for buffer in tables(model, "Buffers")]
        self._files = [text(group.Name()) for group in tables(model, "ExternalBufferGroups")]
        self._external = {entry.Id(): entry for entry in tables(model, "ExternalBuffers")}
        self._is_large = is_large(len(content) + sum(e.Length() for e in self._external.values()))
        # Any number of tensors can share a buffer.
        self._decoded: dict[tuple[int, int, str], Array] = {}

    def read(self, table: Any, name: str) -> Tensor:
        shape, stored = numbers(table, "Shape"), _DTYPES.get(table.Type(), f"type {table.Type()}")
        if min(shape, default=0) < 0:
            raise ValueError(f"{name!r} has the shape {shape}")
        dtype = _WIDENED.get(stored, stored)
        open_axes = tuple(a for a, n in enumerate(numbers(table, "ShapeSignature")) if n < 0)
        if problem := _problem(table, shape, stored):
            return Tensor(name, shape, dtype, stored, open_axes, None, problem)
        value: Array | Lazy | None = self._lazy(table, shape, stored)
        if value is None and (elements := self._elements(table, stored)).size:
            value = _value(elements, table.Sparsity(), shape, stored, name)
        has_elements = value is not None
        if not has_elements and 0 in shape:
            value = np.zeros(shape, dtype)
        if not table.IsVariable():
            return Tensor(name, shape, dtype, stored, open_axes, value, None)
        if has_elements or dtype == COMPLEX:
            problem = "A variable tensor can neither be complex nor have stored values."
        return Tensor(name, shape, dtype, stored, open_axes, None, problem, not problem)

    def external_bytes(self, number: int) -> bytes:
        return self._external_extent(number).read()

    def _lazy(self, table: Any, shape: Shape, stored: str) -> Lazy | None:
        if not self._is_large or table.Sparsity():
            return None
        if outside := table.ExternalBuffer():
            extent = self._external_extent(outside)
        elif table.Buffer() and (buffer := pick(self._buffers, table.Buffer(), "buffer")).size:
            start = buffer.ctypes.data - self._content.ctypes.data
            extent = Extent.of_file(self._path).part(start, buffer.size)
        else:
            return None
        count, in_a_byte = math.prod(shape), IN_A_BYTE.get(stored, 1)
        # Rows are not padded to whole bytes; only the last byte is.
        is_ragged = bool(shape and shape[-1] % in_a_byte)
        content = lazy_tensor(extent, (count + -count % in_a_byte,) if is_ragged else shape, stored)
        if content is None:
            return None
        elements = cast(constant(content), _WIDENED.get(stored, stored))
        if is_ragged:
            elements = reshape(slice_axes(elements, {0: slice(count)}), shape)
        return derived(elements).lazy

    def _external_extent(self, number: int) -> Extent:
        if number not in self._external:
            raise ValueError(f"it has no external buffer {number}")
        entry = self._external[number]
        file = pick(self._files, entry.Group(), "file of weights")
        if (packing := text(entry.Packing())) not in ("", "unpacked"):
            raise ModelError(
                f"{self._path} keeps weights in {file!r} with the packing {packing!r}, which is "
                "not supported. Convert the model with its weights unpacked."
            )
        return find_weights(self._path, file, entry.Offset(), entry.Length())

    def _elements(self, table: Any, stored: str) -> Array:
        inside, outside = table.Buffer(), table.ExternalBuffer()
        if (key := (inside, outside, stored)) not in self._decoded:
            content = np.frombuffer(self.external_bytes(outside) if outside else b"", np.uint8)
            if inside and not outside:
                content = pick(self._buffers, inside, "buffer")
            self._decoded[key] = _decode(content, stored)
        return self._decoded[key]


def _buffer(buffer: Any, content: Content) -> Array:
    # A file over 2 GB keeps its weights after the flatbuffer.
    if buffer.Offset() > 1:
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return buffer.DataAsNumpy() if buffer.DataLength() else np.zeros(0, np.uint8)


def _problem(table: Any, shape: Shape, stored: str) -> str | None:
    if _WIDENED.get(stored, stored) not in _NUMERIC:
        return f"Tensors of {stored} are not supported."
    if table.Sparsity() and math.prod(shape) > MOST_FOLDED_ELEMENTS:
        return f"A sparse tensor expands to over the limit of {MOST_FOLDED_ELEMENTS:,} elements."
    return None


def _decode(content: Array, stored: str) -> Array:
    if stored in IN_A_BYTE:
        return unpack_bits(content, stored)
    if stored == "bfloat16":
        return content.view(ml_dtypes.bfloat16).astype(np.float32)
    return content != 0 if stored == "bool" else content.copy().view(_WIDENED.get(stored, stored))


def _value(elements: Array, sparsity: Any, shape: Shape, stored: str, name: str) -> Array:
    count = math.prod(shape)
    if sparsity is not None:
        levels = [_level(level) for level in tables(sparsity, "DimMetadata")]
        order, block_map = numbers(sparsity, "TraversalOrder"), numbers(sparsity, "BlockMap")
        return densify(elements, shape, order, block_map, levels)
    if elements.size != count + -count % IN_A_BYTE.get(stored, 1):
        raise ValueError(f"{name!r} has {elements.size} values for the shape {shape}")
    return elements[:count].reshape(shape)


def _level(level: Any) -> Level:
    if level.Format() == schema.DimensionType.DENSE:
        return int(level.DenseSize())

    def vector(field: str) -> Array:
        kind = names(schema.SparseIndexVector)[getattr(level, f"{field}Type")()]
        table = getattr(level, field)()
        if table is None or kind == "NONE":
            raise ValueError("a sparse tensor has no indices")
        return np.array(numbers(member(table, kind), "Values"), np.int64)

    return vector("ArraySegments"), vector("ArrayIndices")
