"""The table of converters, and the view of an operator that they get."""

from collections.abc import Callable, Sequence
from typing import Any

from attrs import frozen

from clmlc.errors import ModelError
from clmlc.frontends.tflite.records import Operator
from clmlc.frontends.tracking import Tracker
from clmlc.graph import Array, Node


@frozen
class TfliteNode:
    """Quantised inputs come as real numbers."""

    operator: Operator
    inputs: Sequence[Node | None]
    tracker: Tracker
    call: Callable[[int, Sequence[Node]], list[Node]]
    """Inlines another subgraph of the file."""

    def __getitem__(self, position: int) -> Node:
        value = self.optional(position)
        if value is None:
            raise ModelError(f"Input {position} is missing.")
        return value

    @property
    def op_type(self) -> str:
        return self.operator.op_type

    @property
    def operands(self) -> list[Node]:
        return [value for value in self.inputs if value is not None]

    @property
    def result_dtype(self) -> str:
        return self.operator.outputs[0].dtype

    def optional(self, position: int) -> Node | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def option(self, name: str) -> Any:
        """An operator with no table of options has zeros, as in LiteRT."""
        return self.operator.options.get(name, 0)

    def constant(self, position: int) -> Array:
        """An input that sets a shape or an attribute."""
        self.tracker.require_unblocked(self[position])
        value = self.tracker.evaluate(self[position])
        if value is None:
            raise ModelError(
                f"Its input {position} must be known at compile time. "
                "Freeze the model inputs that it depends on with params=."
            )
        return value

    def ints(self, position: int) -> list[int]:
        return [int(value) for value in self.constant(position).flat]


Converter = Callable[[TfliteNode], Node | Sequence[Node]]
CONVERTERS: dict[str, Converter] = {}
PICKING_OPS: set[str] = set()
"""Ops whose results are elements of their operands, or zero, and so stay on their grid."""


def converts(*op_types: str, picks: bool = False) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        PICKING_OPS.update(op_types if picks else ())
        return converter

    return register
