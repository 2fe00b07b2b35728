"""Refuses what no kernel can hold."""

import math

from clmlc.errors import ModelError
from clmlc.graph import Function, Kind, Node, post_order
from clmlc.graph.verifier import MOST_ELEMENTS, too_large
from clmlc.ops.attention import Attention, Band
from clmlc.ops.matmul import MatMul
from clmlc.ops.movement import Reshape
from clmlc.plan import ITEM_SIZES


def check_runnable(function: Function) -> Function:
    """Runs after constant folding, which removes many of the tensors that it would refuse."""
    problems, unstored = [], _scores(function)
    for node in dict.fromkeys([*function.params, *function.nodes()]):
        if node.dtype not in ITEM_SIZES:
            problems.append(f"{node.name!r} is {node.dtype}, which Adreno lacks; use float32")
        elif node.type.size > MOST_ELEMENTS and node not in unstored:
            problems.append(too_large(node, f"{node.type.size:,} elements"))
        elif max(node.shape, default=0) > MOST_ELEMENTS:
            problems.append(too_large(node, f"an axis of {max(node.shape):,}"))
    if problems:
        raise ModelError("Some tensors cannot run on a GPU:\n  " + "\n  ".join(problems))
    return function


def _scores(function: Function) -> set[Node]:
    """What attention can compute as it goes. If one is stored after all, its placement fails."""
    roots = (node.args[0] for node in function.nodes() if isinstance(node.op, Attention))
    return set(post_order(roots, lambda n: n.type.size <= MOST_ELEMENTS or not _goes_by_axes(n)))


def _goes_by_axes(node: Node) -> bool:
    """Whether it finds its operands' elements without counting through the whole tensor."""
    op = node.op
    if isinstance(op, Reshape):
        changed = node.shape[: node.type.rank - op.kept_axes(node.args[0].shape)]
        return math.prod(changed) <= MOST_ELEMENTS
    return op.is_view or op.kind is Kind.ELEMENTWISE or isinstance(op, MatMul | Band)
