"""Elementwise ops, and sorting."""

from clmlc.frontends.tflite.registry import TfliteNode, converts
from clmlc.frontends.tflite.stablehlo.bodies import COMPARISONS, sorts_downwards
from clmlc.graph import Node, elementwise
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.gather import gather_elements
from clmlc.ops.sorting import argsort

_FUNCTIONS = {
    **{name.upper(): name for name in (
        "abs", "add", "divide", "floor", "log", "maximum", "minimum", "multiply", "power", "rsqrt",
        "subtract", "tanh",
    )},
    "AND": "bitwise_and", "COSINE": "cos", "EXPONENTIAL": "exp", "LOGISTIC": "sigmoid",
    "NEGATE": "negative", "OR": "bitwise_or", "REMAINDER": "fmod", "SHIFT_LEFT": "left_shift",
}  # fmt: skip
_ON_BOOLS = {
    "add": "logical_or", "bitwise_or": "logical_or",
    "multiply": "logical_and", "bitwise_and": "logical_and",
}  # fmt: skip
_TOTAL_ORDER = 2


@converts(*(f"STABLEHLO_{name}" for name in _FUNCTIONS))
def _function(node: TfliteNode) -> Node:
    function = _FUNCTIONS[node.op_type.removeprefix("STABLEHLO_")]
    function = _ON_BOOLS.get(function, function) if node[0].dtype == "bool" else function
    return node.guards.elementwise(function, *node.operands)


@converts("STABLEHLO_SELECT")
def _select(node: TfliteNode) -> Node:
    return where(node[0], node[1], node[2])


@converts("STABLEHLO_CLAMP")
def _clamp(node: TfliteNode) -> Node:
    return elementwise("minimum", elementwise("maximum", node[1], node[0]), node[2])


@converts("STABLEHLO_COMPARE")
def _compare(node: TfliteNode) -> Node:
    """In a total order, every NaN counts as greater than all numbers."""
    comparison, operands = COMPARISONS[node.option("ComparisonDirection")], node.operands
    result = elementwise(comparison, *operands)
    if node.option("CompareType") != _TOTAL_ORDER:
        return result
    are_nan = [elementwise("not_equal", x, x) for x in operands]
    by_kind = elementwise(comparison, *(cast(is_nan, "int32") for is_nan in are_nan))
    return where(elementwise("logical_or", *are_nan), by_kind, result)


@converts("STABLEHLO_SORT")
def _sort(node: TfliteNode) -> list[Node]:
    """The first operand holds the keys."""
    axis = node.option("Dimension")
    order = argsort(node[0], axis, sorts_downwards(node, node.option("ComparatorSubgraphIndex")))
    return [gather_elements(x, order, axis) for x in node.operands]
