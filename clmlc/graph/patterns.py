"""Small matchers that rewrite rules and backends share."""

from clmlc.graph.core import Array, Node


def split_constant(node: Node, name: str) -> tuple[Node, Node] | None:
    """(run-time operand, constant) of a commutative op that keeps the former's shape."""
    if node.op.name != name:
        return None
    for operand, other in (node.args, node.args[::-1]):
        if other.is_constant and not operand.is_constant and operand.type == node.type:
            return operand, other
    return None


def per_channel(constant: Node, shape: tuple[int, ...], axis: int) -> Array | None:
    """One value per index of `axis`, if the constant varies along no other axis of `shape`."""
    aligned = (1,) * (len(shape) - constant.type.rank) + constant.shape
    if constant.type.size != aligned[axis]:
        return None
    return constant.value.reshape(-1).repeat(shape[axis] // aligned[axis])
