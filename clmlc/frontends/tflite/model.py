"""What a TFLite file holds, as plain records."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
from attrs import frozen

from clmlc.errors import ModelError, OptionError, unknown
from clmlc.graph import Array, Shape
from clmlc.graph.lazy import Lazy

COMPLEX = "complex64"
RESOURCE = "resource"
DEFAULT_SIGNATURE = "serving_default"
_UNSIGNED = "main"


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
class Blocks:
    """A scale and a zero point serve so many elements along each axis, or fewer at its end.

    They are constants with an element for each block, or with one along an axis that shares it.
    """

    sizes: Shape
    scales: "Tensor"
    zero_points: "Tensor | None"


@frozen(eq=False)
class Tensor:
    name: str
    shape: Shape
    dtype: str
    stored_type: str
    """The file's own type: `dtype`, or a narrower one that NumPy lacks."""
    open_axes: tuple[int, ...]
    value: Array | Lazy | None
    problem: str | None
    """Why no op can use it."""
    is_variable: bool = False
    """Whether it keeps its value from run to run."""
    quantization: Quantization | None = None
    blocks: Blocks | None = None
    """In the place of `quantization`, for a constant."""

    @property
    def is_quantised(self) -> bool:
        return bool(self.quantization or self.blocks)


@frozen(eq=False)
class Operator:
    op_type: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...]
    """They carry the scales of values inside a quantised op."""
    options: Mapping[str, Any]
    """By the schema's names, in camel case: `StrideW`."""
    custom_options: bytes
    has_unknown_options: bool

    @property
    def name(self) -> str:
        """The format names only tensors."""
        return self.outputs[0].name if self.outputs else self.op_type

    @property
    def is_hybrid(self) -> bool:
        """Whether float data meets quantised weights in it. LiteRT then rounds the data too."""
        inputs = list(filter(None, self.inputs))
        has_data = any("float" in tensor.dtype and tensor.value is None for tensor in inputs)
        return has_data and any(t.is_quantised and t.value is not None for t in inputs)


@frozen(eq=False)
class Subgraph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]


@frozen(eq=False)
class Signature:
    """A subgraph's inputs and outputs, under the names that LiteRT's signature runner uses."""

    key: str
    subgraph: Subgraph
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]

    @property
    def aliases(self) -> dict[str, dict[str, tuple[str, ...]]]:
        """For each side, the other names that it has for the subgraph's tensors."""
        sides = {
            "input": (self.subgraph.inputs, self.inputs),
            "output": (self.subgraph.outputs, self.outputs),
        }
        return {
            side: {
                t.name: tuple(n for n in named if named[n] is t and n != t.name) for t in tensors
            }
            for side, (tensors, named) in sides.items()
        }


@frozen(eq=False)
class Model:
    subgraphs: tuple[Subgraph, ...]
    """In the file's order, by which control flow calls them."""
    declared: tuple[Signature, ...]

    @property
    def signatures(self) -> dict[str, Signature]:
        """The default comes first, or else that of the subgraph that LiteRT's `invoke()` runs."""
        first, named = self.subgraphs[0], dict[str, Signature]()
        for signature in sorted(
            self.declared, key=lambda s: (s.key != DEFAULT_SIGNATURE, s.subgraph is not first)
        ):
            named.setdefault(signature.key or _UNSIGNED, signature)
        return named or {_UNSIGNED: Signature("", first, {}, {})}

    @property
    def has_default(self) -> bool:
        main, *others = self.signatures.values()
        is_marked = main.key == DEFAULT_SIGNATURE or main.subgraph is self.subgraphs[0]
        return is_marked or all(other.subgraph is main.subgraph for other in others)

    def signature(self, name: str | None = None) -> Signature:
        signatures = self.signatures
        if name is None and not self.has_default:
            raise ModelError(
                f"The model has the signatures {', '.join(map(repr, signatures))}, and no default. "
                f"Choose one as the entry, or name that one {DEFAULT_SIGNATURE!r}."
            )
        if name is not None and name not in signatures:
            raise OptionError(unknown("signature", name, signatures))
        return signatures[name or next(iter(signatures))]
