"""Refuses what no kernel can hold."""

from clmlc.errors import ModelError
from clmlc.graph import Function
from clmlc.graph.verifier import MOST_ELEMENTS, too_large
from clmlc.plan import ITEM_SIZES


def check_runnable(function: Function) -> Function:
    """Runs after constant folding, which removes many of the tensors that it would refuse."""
    problems = []
    for node in dict.fromkeys([*function.params, *function.nodes()]):
        if node.dtype not in ITEM_SIZES:
            problems.append(f"{node.name!r} is {node.dtype}, which Adreno lacks; use float32")
        elif node.type.size > MOST_ELEMENTS:
            problems.append(too_large(node, f"{node.type.size:,} elements"))
        elif max(node.shape, default=0) > MOST_ELEMENTS:
            problems.append(too_large(node, f"an axis of {max(node.shape):,}"))
    if problems:
        raise ModelError("Some tensors cannot run on a GPU:\n  " + "\n  ".join(problems))
    return function
