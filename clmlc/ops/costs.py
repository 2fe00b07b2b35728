"""What it costs to evaluate nodes in NumPy, roughly in elements written."""

import math
from collections.abc import Container, Sequence

from clmlc.errors import ModelError
from clmlc.graph import Node
from clmlc.graph.interpreter import MOST_FOLDED_ELEMENTS
from clmlc.ops.convolution import Filter
from clmlc.ops.matmul import MatMul
from clmlc.ops.pooling import PeakPositions, Pool

CALL_COST = 1024
"""What any call of NumPy costs."""
_PRODUCTS_PER_ELEMENT = 256


def cost_of(node: Node) -> int:
    op, size = node.op.pool if isinstance(node.op, PeakPositions) else node.op, node.type.size
    if isinstance(op, MatMul):
        return size * (1 + node.args[0].shape[-1] // _PRODUCTS_PER_ELEMENT)
    if not isinstance(op, Filter | Pool):
        return size
    taps = math.prod(op.size if isinstance(op, Pool) else node.args[1].shape[2:])
    batch, channels, space = op.split(node.args[0].shape)
    sides = zip(space, op.padding, op.strides, strict=True)
    padded = math.prod(extent + sum(map(abs, pads)) + stride for extent, pads, stride in sides)
    return batch * channels * padded + taps * (size + CALL_COST)


def check_affordable(pending: Sequence[Node], evaluated: Container[Node]) -> None:
    """For the nodes that an importer must evaluate to learn a shape or an attribute."""
    seen = (n for node in pending for n in (node, *node.args))
    # What is no larger than a tensor in the file costs about as much as reading the file.
    stored = max((n.type.size for n in seen if n.is_constant or n in evaluated), default=0)
    work = sum(cost for cost in map(cost_of, pending) if cost > stored)
    if work > MOST_FOLDED_ELEMENTS:
        raise ModelError(
            f"Working out its constant inputs takes {work:,} elements, over the limit of "
            f"{MOST_FOLDED_ELEMENTS:,}. Store them in the model instead."
        )
