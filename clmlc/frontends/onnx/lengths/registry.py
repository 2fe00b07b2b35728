"""The table of rules, and what they share."""

from collections.abc import Iterable, Sequence

from attrs import evolve

from clmlc.errors import ModelError
from clmlc.frontends.onnx.registry import (
    CONVERTERS,
    VARYING_INPUT,
    Converter,
    OnnxNode,
    as_padded,
    as_tensor,
)
from clmlc.frontends.registry import Converters
from clmlc.graph import Node, constant
from clmlc.ops.lengths import Extent, Padded

RULES = Converters[Converter]()
respects_lengths = RULES.converts


def involves_length(node: OnnxNode) -> bool:
    """Whether an input has a length, or is computed from one."""
    tensors = (value for value in node.inputs if isinstance(value, Node))
    return any(isinstance(value, Padded) for value in node.inputs) or any(
        node.context.measures.scalars(tensor) is not None for tensor in tensors
    )


def padded(node: OnnxNode, position: int) -> Padded:
    return as_padded(node.inputs[position])


def scalars(node: OnnxNode, position: int, name: str, default: Sequence[int] = ()) -> list[Node]:
    """Like `node.numbers`, for an input that may hold lengths."""
    value = node.optional(position)
    measured = node.context.measures.scalars(value) if value else None
    if measured is not None:
        return list(measured.flat)
    return [constant(number, "int64") for number in node.numbers(name, position, default)]


def convert(node: OnnxNode, *first: Node | None) -> list[Node]:
    """The results of the op's own converter, with these as its first inputs."""
    inputs = [*first, *node.inputs[len(first) :]]
    results = CONVERTERS[node.qualified_type](evolve(node, inputs=inputs))
    return [as_tensor(x) for x in (results if isinstance(results, Sequence) else [results])]


def like(x: Padded, result: Node) -> Padded:
    """A result that has the lengths of `x`, on the same axes. Its others are static."""
    extents = (x.extents[a] if a in x.lengths else Extent(n) for a, n in enumerate(result.shape))
    return Padded(result, tuple(extents))


def require_static(x: Padded, axes: Iterable[int]) -> None:
    if any(x.extents[axis].length for axis in axes):
        raise ModelError(VARYING_INPUT)
