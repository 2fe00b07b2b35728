"""The table of converters, and the view of a call that they get."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import frozen

from clmlc.errors import ModelError
from clmlc.frontends.registry import Converters
from clmlc.graph import Node, Shape, TensorType, constant
from clmlc.ops.cast_and_select import cast
from clmlc.ops.guards import Guards

IN_TRAINING = "It is in training mode. Call eval() on the module first."


@frozen
class TorchNode:
    op_type: str
    """With no overload: one converter serves `aten.add.Tensor` and `aten.add.Scalar`."""
    arguments: Mapping[str, Any]
    """By the schema's names and in its order, with defaults filled in. Tensors are nodes."""
    result: TensorType
    """What PyTorch inferred for the first result."""
    traced: Mapping[str, Any]
    """The tensors among the arguments as PyTorch traced them, with their strides."""
    guards: Guards
    uses_later_results: bool = True
    """Whether the model reads any result but the first."""

    def __getitem__(self, key: int | str) -> Any:
        return self.arguments[key] if isinstance(key, str) else [*self.arguments.values()][key]

    @property
    def name(self) -> str:
        return self.op_type.partition(".")[2]

    @property
    def shape(self) -> Shape:
        return self.result.shape

    def get(self, name: str, default: Any = None) -> Any:
        value = self.arguments.get(name)
        return default if value is None else value

    def promoted(self, key: int | str) -> Node:
        """A tensor or a number, in the result's dtype."""
        return as_dtype(self[key], self.result.dtype)

    def per_axis(self, name: str, rank: int, default: Sequence[int] = ()) -> Shape:
        """One number may stand for all axes."""
        value = self.arguments.get(name)
        values = (value,) if isinstance(value, int) else tuple(value or default)
        return values * rank if len(values) == 1 else values


def as_dtype(value: Node | float, dtype: str) -> Node:
    if isinstance(value, complex):
        raise ModelError("A complex number is not supported here.")
    with np.errstate(over="ignore", invalid="ignore"):
        return (
            cast(value, dtype)
            if isinstance(value, Node)
            else constant(np.array(value).astype(dtype))
        )


Converter = Callable[[TorchNode], Any]
"""Gives a node or a complex pair of them, or a list of those."""
CONVERTERS = Converters[Converter]("aten.")
converts = CONVERTERS.converts
"""The importer casts each result to the dtype that PyTorch inferred, and checks its shape."""
