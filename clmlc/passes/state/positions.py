"""Makes a cache's position a length, so that attention stops at the last key that is filled."""

import functools
import math

import numpy as np

from clmlc.expr import Expr
from clmlc.graph import Function, Index, Node, elementwise, post_order
from clmlc.graph.rewriting import UseCount, rewrite
from clmlc.graph.types import broadcast_index
from clmlc.ops import movement
from clmlc.ops.attention import Attention, Band, band, key_axis
from clmlc.ops.cast_and_select import Cast, Where, cast
from clmlc.ops.overwrite import Cleared, Overwrite
from clmlc.ops.reduction import reduce
from clmlc.passes.masks import DECIDED_BY_EITHER, chain_of
from clmlc.passes.matching import scalar

_DEEPEST_MASK = 12
_MIRRORED = {"less": "greater", "less_equal": "greater_equal"}
_MIRRORED |= {other: name for name, other in _MIRRORED.items()}
_FROM_POSITION_PLUS = {
    ("greater", True): 1,
    ("less_equal", False): 1,
    ("greater_equal", True): 0,
    ("less", False): 0,
}
"""For `key OP position` and a truth value: the first key from which it has that value."""

_Limit = tuple[Node, int]
"""Positions, and what to add to the greatest."""


def stop_at_positions(function: Function) -> Function:
    @functools.cache
    def length(positions: Node, added: int, keys: int) -> Node:
        last = cast(reduce("max", positions, None), "int64")
        return elementwise("minimum", elementwise("maximum", last, -1), keys) + added

    def stop(node: Node, uses: UseCount) -> Node | None:
        if not isinstance(node.op, Attention):
            return None
        scores, value = node.args
        if isinstance(scores.op, Band):
            return _without_clearing(node)
        index = movement.any_index(scores.shape)
        if not (limit := _limit(scores, index, index[-1], -math.inf, _DEEPEST_MASK)):
            return None
        banded = band(scores, None, None, length=length(*limit, scores.shape[-1]))
        return node.with_args(banded, value) if key_axis(banded) else None

    return rewrite(function, stop) if function.state else function


def _limit(node: Node, index: Index, key: Expr, value: float, depth: int) -> _Limit | None:
    """From which key on the node's element at `index` has that value, whatever else it meets."""

    def of(arg: Node, wanted: float = value) -> _Limit | None:
        return _limit(arg, broadcast_index(index, arg.shape), key, wanted, depth - 1)

    op, args = node.op, node.args
    if not depth:
        return None
    if op.is_view:
        return _limit(args[0], movement.source_index(node, index), key, value, depth - 1)
    if isinstance(op, Where):
        fills = [
            taken for taken, arg in ((True, args[1]), (False, args[2])) if scalar(arg) == value
        ]
        return of(args[0], fills[0]) if fills else None
    if DECIDED_BY_EITHER.get(op.name) == value:
        return of(args[0]) or of(args[1])
    if op.name == "logical_not":
        return of(args[0], not value)
    if isinstance(op, Cast) and args[0].type.is_float and node.type.is_float:
        return of(args[0])
    if op.name in _MIRRORED and "int" in args[0].dtype:
        for name, (numbers, positions) in ((op.name, args), (_MIRRORED[op.name], args[::-1])):
            added = _FROM_POSITION_PLUS.get((name, bool(value)))
            if added is not None and _counts_keys(numbers, index, key):
                return None if positions.is_constant else (positions, added)
    return None


def _counts_keys(node: Node, index: Index, key: Expr) -> bool:
    if not node.is_constant or not np.array_equal(node.value.ravel(), np.arange(key.high + 1)):
        return False
    pairs = zip(broadcast_index(index, node.shape), node.shape, strict=True)
    return any(own is key and extent == node.type.size for own, extent in pairs)


def _without_clearing(attention: Node) -> Node | None:
    """Its kernel reads no key beyond the band, so a cache's old rows there do no harm."""
    chain = list(chain_of(attention.args[0]))
    copies: dict[Node, Node] = {}
    for operand in (attention.args[1], *chain[0].args):
        views = post_order(
            [operand], operands=lambda n: n.args * (n.op.is_view or n.op.name == "cast")
        )
        if isinstance(views[0].op, Cleared) and isinstance(views[0].args[1].op, Overwrite):
            copies[views[0]] = views[0].args[1]
            for view in views[1:]:
                copies[view] = view.with_args(copies[view.args[0]])
    for node in (*chain, attention) if copies else ():
        copies[node] = node.with_args(*(copies.get(arg, arg) for arg in node.args))
    return copies.get(attention)
