"""Finds and reads the tensors that an ONNX model keeps in other files."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message
from onnx import external_data_helper

from clmlc.frontends.weight_files import Extent, find_weights

HOLD_TENSORS = (
    onnx.GraphProto,
    onnx.FunctionProto,
    onnx.NodeProto,
    onnx.AttributeProto,
    onnx.SparseTensorProto,
    onnx.TensorProto,
)
INSIDE = "clmlc_inside"
"""A key of external data, for a tensor with no location: `START+LENGTH` in the model's own file."""


def parts_of(proto: Message) -> Iterator[Message]:
    """Its graphs, functions, nodes, attributes and tensors, at every depth."""
    yield proto
    for field, value in () if isinstance(proto, onnx.TensorProto) else proto.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                if isinstance(part, HOLD_TENSORS):
                    yield from parts_of(part)


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """ONNX's own list leaves out sparse tensors, and the initializers inside functions."""
    tensors = (part for part in parts_of(model) if isinstance(part, onnx.TensorProto))
    return list(filter(external_data_helper.uses_external_data, tensors))


def location_of(tensor: onnx.TensorProto) -> str:
    return _entries(tensor).get("location", "")


def extent_of(tensor: onnx.TensorProto, model_path: Path) -> Extent:
    """ONNX's own reader refuses the links of a Hugging Face cache."""
    entries = _entries(tensor)
    if not (location := location_of(tensor)) and INSIDE in entries:
        start, _, length = entries[INSIDE].partition("+")
        return find_weights(model_path, model_path.name, start, length)
    return find_weights(model_path, location, entries.get("offset", 0), entries.get("length"))


def load_tensor(tensor: onnx.TensorProto, extent: Extent) -> None:
    """Moves its data into it."""
    tensor.raw_data = extent.read()
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}
