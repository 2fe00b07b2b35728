"""Finds and reads the tensors that an ONNX model keeps in other files."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message
from onnx import external_data_helper

from clmlc.frontends.weight_files import read_weights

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


def location_of(tensor: onnx.TensorProto) -> str:
    return _entries(tensor).get("location", "")


def load_tensor(tensor: onnx.TensorProto, model_path: Path) -> None:
    """Moves its data into it. ONNX's own reader refuses the links of a Hugging Face cache."""
    entry = _entries(tensor).get
    tensor.raw_data = read_weights(
        model_path, location_of(tensor), entry("offset", 0), entry("length")
    )
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}
