"""The table of converters, and the view of a node that they get."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from attrs import frozen

from clmlc.errors import ModelError
from clmlc.frontends.onnx.reading import to_array
from clmlc.graph import Array, Node

_REQUIRED: Any = object()


@frozen
class OnnxNode:
    proto: onnx.NodeProto
    opset: int
    inputs: Sequence[Node | None]
    evaluate: Callable[[Node], Array | None]
    """The value of a node that does not depend on the model's inputs."""

    def __getitem__(self, position: int) -> Node:
        value = self.optional(position)
        if value is None:
            raise ModelError(f"Input {position} is missing.")
        return value

    @property
    def op_type(self) -> str:
        return self.proto.op_type

    @property
    def operands(self) -> list[Node]:
        return [value for value in self.inputs if value is not None]

    def optional(self, position: int) -> Node | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def wants_output(self, position: int) -> bool:
        return position < len(self.proto.output) and bool(self.proto.output[position])

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                if isinstance(value, onnx.TensorProto):
                    return to_array(value)
                return value.decode(errors="replace") if isinstance(value, bytes) else value
        if default is _REQUIRED:
            raise ModelError(f"The attribute {name!r} is missing.")
        return default

    def constant(self, position: int) -> Array:
        """An input that sets a shape or an attribute."""
        value = self.evaluate(self[position])
        if value is None:
            raise ModelError(
                f"Its input {self.proto.input[position]!r} must be known at compile time. "
                "Freeze the model inputs that it depends on with params=."
            )
        return value

    def numbers(self, name: str, position: int, default: Any = _REQUIRED) -> Any:
        """A list that was an attribute in older opsets, and is an input in newer ones."""
        if self.optional(position) is None:
            return self.attribute(name, default)
        return self.constant(position).reshape(-1).tolist()


Converter = Callable[[OnnxNode], Node | Sequence[Node]]
CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register
