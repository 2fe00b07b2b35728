"""Reads how a TFLite file's `TFLITE_METADATA` wants the pixels of its inputs normalised."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from clmlc.frontends.tflite.model import Tensor
from clmlc.frontends.tflite.reading import read_tflite
from clmlc.frontends.tflite.schema import schema
from clmlc.frontends.tflite.tensors import content_of

# Places of fields in their tables, in metadata_schema.fbs. LiteRT's reader lacks it.
_SUBGRAPHS, _INPUTS, _PROCESS_UNITS = 3, 2, 4
_OPTIONS_TYPE, _OPTIONS, _MEAN, _STD = 0, 1, 0, 1
_NORMALIZATION = 1
_IDENTIFIER = b"M001"


def declared_fields(path: Path) -> dict[str, dict[str, Any]]:
    """A pipeline's fields for each input that has them. The model runs without its metadata, so
    where that is damaged there are none."""
    try:
        return dict(_inputs(path))
    except (struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return {}


def _inputs(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    model = schema.Model.GetRootAs(content_of(path), 0)
    entries = map(model.Metadata, range(model.MetadataLength()))
    buffers = {entry.Name(): entry.Buffer() for entry in entries}
    content = model.Buffers(buffers[b"TFLITE_METADATA"]).DataAsNumpy().tobytes()
    if content[4:8] != _IDENTIFIER:
        return
    root = Table(content, int.from_bytes(content[:4], "little"))
    file = read_tflite(path)
    main = next(iter(file.signatures.values())).subgraph
    described = _tables(root, _SUBGRAPHS)[file.subgraphs.index(main)]
    for tensor, about in zip(main.inputs, _tables(described, _INPUTS), strict=True):
        units = [unit for unit in _tables(about, _PROCESS_UNITS) if _normalizes(unit)]
        if len(units) == 1 and (fields := _fields(units[0], tensor)):
            yield tensor.name, fields


def _fields(unit: Table, tensor: Tensor) -> dict[str, Any] | None:
    """A quantised input has the float model's mean and std, and is quantised after them."""
    options = Table(unit.Bytes, unit.Indirect(unit.Pos + _offset(unit, _OPTIONS)))
    mean, std = _floats(options, _MEAN), _floats(options, _STD)
    if not (np.isfinite(mean + std).all() and all(std)):
        return None
    fields = {"scale": 1, "mean": mean, "std": std}
    if not tensor.quantization:
        return {"scale": 1} if tensor.dtype == "uint8" else fields
    (step,), (zero,) = tensor.quantization.scales, tensor.quantization.zero_points
    stored, limits = (np.arange(256)[:, None] - mean) / std / step + zero, np.iinfo(tensor.dtype)
    # Metadata that sends many grey levels off the input's range was written for another model.
    fits = np.mean((limits.min <= stored) & (stored <= limits.max)) > 0.8
    return {**fields, "quantize": [step, zero]} if fits else None


def _normalizes(unit: Table) -> bool:
    offset = _offset(unit, _OPTIONS_TYPE)
    return bool(offset) and unit.Bytes[unit.Pos + offset] == _NORMALIZATION


def _offset(table: Table, field: int) -> int:
    return int(table.Offset(4 + 2 * field))


def _tables(parent: Table, field: int) -> list[Table]:
    if not (offset := _offset(parent, field)):
        return []
    start = parent.Vector(offset)
    places = range(start, start + 4 * parent.VectorLen(offset), 4)
    return [Table(parent.Bytes, parent.Indirect(place)) for place in places]


def _floats(table: Table, field: int) -> list[float]:
    offset = _offset(table, field)
    if not offset or table.VectorLen(offset) not in (1, 3):
        raise ValueError("a normalisation needs one number or three")
    return list(table.GetVectorAsNumpy(number_types.Float32Flags, offset).tolist())
