"""Refuses what no kernel can hold."""

from clmlc.errors import ModelError
from clmlc.graph import Function
from clmlc.plan import ITEM_SIZES

MOST_ELEMENTS = 2**30
"""Kernels index in `int`, with room to spare for padding and for tiles that overhang."""


def check_runnable(function: Function) -> Function:
    """Runs after constant folding, which removes many of the tensors that it would refuse."""
    problems = []
    for node in dict.fromkeys([*function.params, *function.nodes()]):
        if node.dtype not in ITEM_SIZES:
            problems.append(f"{node.name!r} is {node.dtype}, which Adreno lacks; use float32")
        elif node.type.size > MOST_ELEMENTS:
            problems.append(
                f"{node.name!r} has {node.type.size:,} elements, over the limit of "
                f"{MOST_ELEMENTS:,}; use a smaller input"
            )
    if problems:
        raise ModelError("Some tensors cannot run on a GPU:\n  " + "\n  ".join(problems))
    return function
