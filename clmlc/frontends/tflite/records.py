"""What a TFLite file holds, as plain records."""

from collections.abc import Mapping
from typing import Any

from attrs import frozen

from clmlc.graph import Array, Shape


@frozen
class Quantization:
    """real = (stored - zero_point) * scale, with one pair in all, or one per index of `axis`."""

    dtype: str
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int


@frozen(eq=False)
class Tensor:
    name: str
    shape: Shape
    dtype: str
    open_axes: tuple[int, ...]
    quantization: Quantization | None
    value: Array | None
    problem: str | None
    """Why no op can use it."""


@frozen(eq=False)
class Operator:
    op_type: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any]
    """By the schema's names, in camel case: `StrideW`."""
    custom_options: bytes

    @property
    def name(self) -> str:
        """The format names only tensors."""
        return self.outputs[0].name if self.outputs else self.op_type


@frozen(eq=False)
class Subgraph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
