"""Reads an ONNX file but for its weights, which protobuf would copy twice."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import onnx

from clmlc.frontends.onnx.external import HOLD_TENSORS, INSIDE, parts_of
from clmlc.graph import lazy

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10
_DEEPEST = 100
"""Protobuf's own limit."""
_FOLLOWED = {kind.DESCRIPTOR.full_name for kind in HOLD_TENSORS}


def without_weights(path: Path) -> onnx.ModelProto:
    """Each large tensor's raw data is restated as external data. Raises ValueError for damage."""
    with path.open("rb") as stream:
        content = _message(stream, os.path.getsize(path), onnx.ModelProto.DESCRIPTOR, 0)
    model = onnx.ModelProto.FromString(content)
    for part in parts_of(model):
        if isinstance(part, onnx.TensorProto):
            _settle(part)
    return model


def _settle(tensor: onnx.TensorProto) -> None:
    """Only once it is parsed, since a tensor says where its data lies after any raw data."""
    entries = tensor.external_data
    if tensor.data_location != tensor.EXTERNAL and any(entry.key == INSIDE for entry in entries):
        tensor.data_location = tensor.EXTERNAL
        entries.add(key="location", value="")


def _message(stream: BinaryIO, end: int, descriptor: Any, depth: int) -> bytes:
    kept = bytearray()
    while stream.tell() < end:
        number, wire_type = divmod(key := _read_varint(stream), 8)
        if wire_type == _VARINT:
            kept += _varint(key) + _varint(_read_varint(stream))
            continue
        if wire_type != _DELIMITED and wire_type not in _FIXED_BYTES:
            raise ValueError(f"a field has the wire type {wire_type}")
        size = _FIXED_BYTES.get(wire_type) or _read_varint(stream)
        if (start := stream.tell()) + size > end or depth > _DEEPEST:
            raise ValueError("a field does not fit in its message")
        is_large = wire_type == _DELIMITED and lazy.is_worth_deferring(size)
        field = descriptor.fields_by_number.get(number) if is_large else None
        if field and field.full_name == "onnx.TensorProto.raw_data":
            kept += _reference(start, size)
            stream.seek(start + size)
            continue
        if field and field.message_type and field.message_type.full_name in _FOLLOWED:
            content = _message(stream, start + size, field.message_type, depth + 1)
        else:
            content = stream.read(size)
        kept += _varint(key) + (_varint(len(content)) if wire_type == _DELIMITED else b"")
        kept += content
    if stream.tell() > end:
        raise ValueError("a number does not fit in its message")
    return bytes(kept)


def _reference(start: int, size: int) -> bytes:
    """The fields that stand for a tensor's raw data."""
    tensor = onnx.TensorProto()
    tensor.external_data.add(key=INSIDE, value=f"{start}+{size}")
    return bytes(tensor.SerializeToString())


def _read_varint(stream: BinaryIO) -> int:
    value = 0
    for place in range(_LONGEST_VARINT):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << 7 * place
        if byte[0] < 0x80:
            return value
    raise ValueError("a number does not end")


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
