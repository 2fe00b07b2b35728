"""What the rewrite rules of several passes share."""

from clmlc.graph import Kind, Node, post_order
from clmlc.graph.patterns import split_constant
from clmlc.graph.rewriting import merged_origins


def scalar(node: Node) -> float | None:
    return float(node.value.item()) if node.is_literal else None


def split_scalar(node: Node, name: str) -> tuple[Node, float] | None:
    """(run-time operand, number) of a commutative op on floats."""
    parts = split_constant(node, name) if node.type.is_float else None
    number = scalar(parts[1]) if parts else None
    return None if parts is None or number is None else (parts[0], number)


def split_scale(node: Node) -> tuple[Node, float] | None:
    """(run-time operand, factor) of a product with a number, or of a division by one."""
    if node.op.name != "divide":
        return split_scalar(node, "multiply")
    operand, divisor = node.args[0], scalar(node.args[1])
    if not divisor or not node.type.is_float or operand.type != node.type:
        return None
    return operand, 1 / divisor


def in_place_of(result: Node, original: Node, *operands: Node) -> Node:
    """Gives the new nodes from `operands` to `result` the model's names for the old ones.

    Steps report those names, and pins to float32 find their nodes by them.
    """

    def is_outside(node: Node) -> bool:
        return node in operands or node.op.kind is Kind.LEAF

    origins = merged_origins(*post_order([original], is_outside))
    for node in post_order([result], is_outside):
        node.origins = origins
    return result
