"""Converters for sequences and optionals. Lengths and presence are settled at compile time."""

from clmlc.errors import ModelError
from clmlc.frontends.onnx.registry import OnnxNode, Value, converts
from clmlc.graph import Node, constant
from clmlc.ops import movement

_REMARK = "Not as an input or output of the model"


def _sequence(node: OnnxNode) -> tuple[Node, ...]:
    if not isinstance(items := node.inputs[0], tuple):
        raise ModelError("Its first input is not a sequence.")
    return items


@converts("SequenceEmpty", "SequenceConstruct", remark=_REMARK)
def _construct(node: OnnxNode) -> list[Value]:
    return [tuple(node.operands)]


@converts("SequenceLength")
def _length(node: OnnxNode) -> Node:
    return constant(len(_sequence(node)), "int64")


@converts("SequenceAt")
def _at(node: OnnxNode) -> Node:
    return _sequence(node)[node.constant(1).item()]


@converts("SequenceInsert", remark=_REMARK)
def _insert(node: OnnxNode) -> list[Value]:
    items = _sequence(node)
    position = node.constant(2).item() if node.optional(2) else len(items)
    if abs(position) > len(items):
        raise ModelError(f"Position {position} is outside a sequence of {len(items)}.")
    return [(*items[:position], node[1], *items[position:])]


@converts("SequenceErase", remark=_REMARK)
def _erase(node: OnnxNode) -> list[Value]:
    items = list(_sequence(node))
    del items[node.constant(1).item() if node.optional(1) else -1]
    return [tuple(items)]


@converts("SplitToSequence", remark=_REMARK)
def _split(node: OnnxNode) -> list[Value]:
    x, axis = node[0], node.attribute("axis", 0)
    extent, sizes = x.shape[axis], node.constant(1).tolist() if node.optional(1) else 1
    node.context.unroll(len(sizes) if isinstance(sizes, list) else extent // sizes)
    if not isinstance(sizes, list):
        sizes = [min(sizes, extent - start) for start in range(0, extent, sizes)]
    parts = movement.split(x, sizes, axis)
    keeps_axis = node.optional(1) or node.attribute("keepdims", 1)
    return [tuple(part if keeps_axis else movement.squeeze(part, [axis]) for part in parts)]


@converts("ConcatFromSequence")
def _concat(node: OnnxNode) -> Node:
    join = movement.stack if node.attribute("new_axis", 0) else movement.concatenate
    return join(_sequence(node), node.attribute("axis"))


@converts("Optional", remark=_REMARK)
def _optional(node: OnnxNode) -> list[Value | None]:
    return [node.inputs[0] if node.inputs else None]


@converts("OptionalHasElement")
def _has_element(node: OnnxNode) -> Node:
    return constant(any(value is not None for value in node.inputs))


@converts("OptionalGetElement")
def _get_element(node: OnnxNode) -> list[Value]:
    if (value := node.inputs[0]) is None:
        raise ModelError("The optional is empty.")
    return [value]
