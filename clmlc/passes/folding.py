"""Computes at compile time what depends only on constants, unless that costs too much."""

import numpy as np

from clmlc.graph import Function, Kind, Node, constant, post_order
from clmlc.graph.interpreter import MOST_FOLDED_ELEMENTS, check_table_size
from clmlc.graph.rewriting import UseCount, merged_origins, rewrite
from clmlc.ops.costs import CALL_COST, cost_of
from clmlc.ops.derived import borrowed, derived

LARGEST_FOLDED_GROWTH = 2**22
"""A constant that would outgrow its operands by more elements is left to a kernel."""
_PASSES_OVER_WEIGHTS = 16
"""The budget grows with the model, whose weights may all be cast, scaled and rearranged."""


def fold_constants(function: Function) -> Function:
    constants = [node for node in function.nodes() if node.is_constant]
    stored = sum(node.type.size for node in constants)
    if loans := borrowed(constants):
        function = rewrite(function, lambda node, _: loans.get(node))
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
        cost, growth = cost_of(node), node.type.size - sum(arg.type.size for arg in node.args)
        if not all(arg.type.size for arg in node.args):
            # No kernel can stand in for this one.
            check_table_size(growth)
        elif growth > LARGEST_FOLDED_GROWTH or cost > max(budget, CALL_COST):
            return None
        budget -= cost
        folded = derived(node)
        if not folded.is_literal:
            computed_by[folded] = (node,)
        return folded

    function = rewrite(function, fold)
    # A pin on a node that computes a weight holds for that weight.
    for weight in filter(computed_by.get, function.nodes()):
        behind = post_order([weight], operands=lambda node: computed_by.get(node, node.args))
        weight.origins = merged_origins(*behind)
    return function
