"""Computes at compile time what depends only on constants, unless that costs too much."""

import math

import numpy as np

from clmlc.graph import Function, Kind, Node, constant, post_order
from clmlc.graph.interpreter import MOST_FOLDED_ELEMENTS, apply, check_table_size
from clmlc.graph.rewriting import UseCount, merged_origins, rewrite
from clmlc.ops.convolution import Filter
from clmlc.ops.matmul import MatMul
from clmlc.ops.pooling import PeakPositions, Pool

LARGEST_FOLDED_GROWTH = 2**22
"""A constant that would outgrow its operands by more elements is left to a kernel."""
_PASSES_OVER_WEIGHTS = 16
"""The budget grows with the model, whose weights may all be cast, scaled and rearranged."""
_CALL_COST = 1024
"""What any call of NumPy costs, in elements. Such a node is folded even with no budget left."""
_PRODUCTS_PER_ELEMENT = 256


def fold_constants(function: Function) -> Function:
    stored = sum(node.type.size for node in function.nodes() if node.is_constant)
    budget = MOST_FOLDED_ELEMENTS + _PASSES_OVER_WEIGHTS * stored
    computed_by: dict[Node, tuple[Node]] = {}

    def fold(node: Node, uses: UseCount) -> Node | None:
        nonlocal budget
        if node.is_constant:
            return None
        if node.type.size == 0:
            return constant(np.zeros(node.shape, node.dtype))
        if node.op.kind is Kind.LEAF or not all(arg.is_constant for arg in node.args):
            return None
        cost, growth = _cost(node), node.type.size - sum(arg.type.size for arg in node.args)
        if not all(arg.type.size for arg in node.args):
            # No kernel can stand in for this one.
            check_table_size(growth)
        elif growth > LARGEST_FOLDED_GROWTH or cost > max(budget, _CALL_COST):
            return None
        budget -= cost
        folded = constant(apply(node, [arg.value for arg in node.args]))
        if not folded.is_literal:
            computed_by[folded] = (node,)
        return folded

    function = rewrite(function, fold)
    # A pin on a node that computes a weight holds for that weight.
    for weight in filter(computed_by.get, function.nodes()):
        behind = post_order([weight], operands=lambda node: computed_by.get(node, node.args))
        weight.origins = merged_origins(*behind)
    return function


def _cost(node: Node) -> int:
    """Roughly the elements that NumPy writes."""
    op, size = node.op.pool if isinstance(node.op, PeakPositions) else node.op, node.type.size
    if isinstance(op, MatMul):
        return size * (1 + node.args[0].shape[-1] // _PRODUCTS_PER_ELEMENT)
    if not isinstance(op, Filter | Pool):
        return size
    taps = math.prod(op.size if isinstance(op, Pool) else node.args[1].shape[2:])
    batch, channels, space = op.split(node.args[0].shape)
    sides = zip(space, op.padding, op.strides, strict=True)
    padded = math.prod(extent + sum(map(abs, pads)) + stride for extent, pads, stride in sides)
    return batch * channels * padded + taps * (size + _CALL_COST)
