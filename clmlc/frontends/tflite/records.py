"""What a TFLite file holds, as plain records."""

from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
from attrs import frozen

from clmlc.graph import Array, Shape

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

    def aliases(self, tensors: Iterable[Tensor]) -> dict[str, tuple[str, ...]]:
        """By each tensor's own name, the other names that the signature has for it."""
        signature = self.signature
        pairs = [*signature.inputs.items(), *signature.outputs.items()] if signature else []
        return {
            tensor.name: tuple(name for name, own in pairs if own is tensor and name != own.name)
            for tensor in tensors
        }
