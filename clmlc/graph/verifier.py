"""Checks that a function is well formed."""

from collections import Counter

from clmlc.errors import ModelError
from clmlc.graph.core import Input, Kind, Node
from clmlc.graph.function import Function

MOST_NODES = 200_000
MOST_ELEMENTS = 2**30
"""Kernels index in `int`, with room to spare for padding and for tiles that overhang."""


def check_node_count(count: int) -> None:
    if count > MOST_NODES:
        raise ModelError(
            f"The model has {count:,} nodes, over the limit of {MOST_NODES:,}. Compile it in parts."
        )


def too_large(node: Node, size: str) -> str:
    return f"{node.name!r} has {size}, over the limit of {MOST_ELEMENTS:,}; use a smaller input"


def verify(function: Function) -> None:
    """Raises ModelError for a free variable, a repeated parameter or a wrong type."""
    if not function.outputs:
        raise ModelError("The model has no outputs. Give it at least one.")
    for name, output in function.outputs.items():
        if not isinstance(output, Node):
            raise ModelError(f"Output {name!r} is not a value built with clmlc.ir.")
    for param in function.params:
        if not (isinstance(param, Node) and isinstance(param.op, Input)):
            raise ModelError(f"Parameter {param!r} is not a variable. Make it with ir.var.")
    for name, count in Counter(param.name for param in function.params).items():
        if count > 1:
            raise ModelError(f"{count} parameters are named {name!r}. Rename all but one.")
    params, nodes = set(function.params), function.nodes()
    check_node_count(sum(node.op.kind is not Kind.LEAF for node in nodes))
    for node in nodes:
        if isinstance(node.op, Input) and node not in params:
            raise ModelError(f"Variable {node.name!r} is free. Add it to the function's params.")
        if node.op.kind is not Kind.LEAF:
            inferred = node.op.infer(*(arg.type for arg in node.args))
            if inferred != node.type:
                raise ModelError(f"{node} should have the type {inferred}. Build it again.")
