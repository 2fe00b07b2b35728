"""Finds and reads the tensors that an ONNX model keeps in other files."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message
from onnx import external_data_helper

from clmlc.errors import ModelError

_HOLD_TENSORS = (
    onnx.GraphProto,
    onnx.FunctionProto,
    onnx.NodeProto,
    onnx.AttributeProto,
    onnx.SparseTensorProto,
    onnx.TensorProto,
)


def parts_of(proto: Message) -> Iterator[Message]:
    """Its graphs, functions, nodes, attributes and tensors, at every depth."""
    yield proto
    for field, value in () if isinstance(proto, onnx.TensorProto) else proto.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                if isinstance(part, _HOLD_TENSORS):
                    yield from parts_of(part)


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """ONNX's own list leaves out sparse tensors, and the initializers inside functions."""
    tensors = (part for part in parts_of(model) if isinstance(part, onnx.TensorProto))
    return list(filter(external_data_helper.uses_external_data, tensors))


def data_file(tensor: onnx.TensorProto, model_path: Path) -> Path:
    """Without links. It lies in the model's folder, or in that of the file the model links to.

    So in a Hugging Face cache both may be links into `blobs`, which ONNX's own reader refuses.
    """
    location = _entries(tensor).get("location", "")
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    try:
        named = (folder / location for folder in folders)
        found = Path(os.path.realpath(next(filter(os.path.lexists, named), folders[0] / location)))
    except (TypeError, ValueError):
        raise _unreadable(tensor, model_path, "that is no file's name") from None
    if os.path.isabs(location):
        raise _unreadable(tensor, model_path, "that path is absolute")
    if not any(map(found.is_relative_to, folders)):
        raise _unreadable(tensor, model_path, f"that leads outside, to {found}")
    if not os.path.isfile(found):
        raise _unreadable(tensor, model_path, "there is no such file")
    return found


def load_tensor(tensor: onnx.TensorProto, model_path: Path) -> None:
    """Moves its data into it."""
    entries = _entries(tensor)
    try:
        with data_file(tensor, model_path).open("rb") as stream:
            size, start = os.fstat(stream.fileno()).st_size, int(entries.get("offset", 0))
            length = int(entries.get("length", size - start))
            if not 0 <= start <= start + length <= size:
                raise ValueError(f"its {size:,} bytes do not hold {length:,} from {start:,} on")
            stream.seek(start)
            tensor.raw_data = stream.read(length)
    except (OSError, ValueError) as error:
        raise _unreadable(tensor, model_path, getattr(error, "strerror", error)) from error
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _unreadable(tensor: onnx.TensorProto, model_path: Path, reason: object) -> ModelError:
    return ModelError(
        f"Cannot read the weights that {model_path} keeps in "
        f"{_entries(tensor).get('location', '')!r}: {reason}. "
        "They must lie, whole, in the model's own folder. Copy or download them there."
    )
