"""Recognises the subgraphs on scalars with which an op combines or compares its elements."""

import itertools

import numpy as np

from clmlc.errors import ModelError
from clmlc.frontends.tflite.registry import TfliteNode
from clmlc.graph import Input, Node, TensorType, post_order
from clmlc.graph.interpreter import evaluate
from clmlc.ops.reduction import PAIRWISE

COMPARISONS = ("equal", "not_equal", "greater_equal", "greater", "less_equal", "less")
_REDUCTIONS = {pair: name for name, pair in PAIRWISE.items()}
_REDUCTIONS |= {"logical_or": "max", "logical_and": "min"}
_ORDERING_OPS = {*COMPARISONS, "logical_and", "logical_or", "logical_not", "where"}


def _traced(node: TfliteNode, subgraph: int, count: int) -> tuple[Node, Node, Node]:
    """It takes two scalars for each of `count` operands. Gives its result and the first two."""
    dtypes = ["float32" if node.grid(n) else node[n].dtype for n in range(count)]
    scalars = [Node(Input(), (), TensorType((), dtype), side) for dtype in dtypes for side in "ab"]
    (result,) = node.call(subgraph, scalars)
    node.tracker.require_unblocked(result)
    return result, scalars[0], scalars[1]


def reduction_in(node: TfliteNode, subgraph: int) -> str:
    """How it combines an old value with a new one; `none` if it takes the new."""
    result, old, new = _traced(node, subgraph, 1)
    if result is new:
        return "none"
    if result.op.name not in _REDUCTIONS or set(result.args) != {old, new}:
        raise ModelError("Its subgraph is not one sum, product, maximum, minimum or logical op.")
    return _REDUCTIONS[result.op.name]


def sorts_downwards(node: TfliteNode, subgraph: int) -> bool:
    """A comparator that only compares its keys with each other and with 0 has few cases to try."""
    result, a, b = _traced(node, subgraph, len(node.operands))

    def only_orders(part: Node) -> bool:
        if part.is_constant:
            return part.dtype == "bool" or not np.nan_to_num(part.value).any()
        counts_bools = part.op.name == "cast" and part.args[0].dtype == "bool"
        return counts_bools or part.op.name in _ORDERING_OPS

    if all(map(only_orders, post_order([result], {a, b}.__contains__))):
        pairs = list(itertools.product(np.arange(-2, 3).astype(a.dtype), repeat=2))
        answers = [evaluate([result], {a: np.array(x), b: np.array(y)})[0] for x, y in pairs]
        for downwards, order in ((False, np.less), (True, np.greater)):
            if answers == [order(x, y) for x, y in pairs]:
                return downwards
    raise ModelError("Its comparator must order the first operand upwards or downwards.")
