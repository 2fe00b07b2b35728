"""What a TFLite file holds, as plain records."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
from attrs import frozen

from clmlc.graph import Array, Shape

KEEPS_STATE = "It keeps state between runs. Make the state an input and an output."
COMPLEX = "complex64"
DEFAULT_SIGNATURE = "serving_default"


def limits_of(stored_type: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    limits = ml_dtypes.iinfo(stored_type)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


@frozen
class Quantization:
    """real = (stored - zero_point) * scale, with one pair in all, or one per index of `axis`."""

    dtype: str
    limits: tuple[int, int]
    """The least and the greatest stored value."""
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int


@frozen(eq=False)
class Tensor:
    name: str
    shape: Shape
    dtype: str
    stored_type: str
    """The file's own type: `dtype`, or a narrower one that NumPy lacks."""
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
    has_unknown_options: bool

    @property
    def name(self) -> str:
        """The format names only tensors."""
        return self.outputs[0].name if self.outputs else self.op_type


@frozen(eq=False)
class Signature:
    """A subgraph's inputs and outputs, under the names that LiteRT's signature runner uses."""

    key: str
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]


@frozen(eq=False)
class Subgraph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    signatures: tuple[Signature, ...]

    @property
    def signature(self) -> Signature | None:
        """The default one, or else the first."""
        return min(self.signatures, key=lambda s: s.key != DEFAULT_SIGNATURE, default=None)

    @property
    def aliases(self) -> dict[str, dict[str, tuple[str, ...]]]:
        """For each side, the other names that the signature has for its tensors."""
        signature = self.signature or Signature("", {}, {})
        sides = {
            "input": (self.inputs, signature.inputs),
            "output": (self.outputs, signature.outputs),
        }
        return {
            side: {
                t.name: tuple(n for n in named if named[n] is t and n != t.name) for t in tensors
            }
            for side, (tensors, named) in sides.items()
        }
