"""Keeps the masks and biases of attention from taking memory for each query and key."""

import functools
import math
from collections.abc import Callable

import numpy as np
from attrs import evolve

from clmlc.graph import Array, Function, Kind, Node, constant, post_order
from clmlc.graph.patterns import split_constant
from clmlc.graph.rewriting import UseCount, rewrite
from clmlc.ops.attention import Attention, Band, band, product_behind
from clmlc.ops.cast_and_select import Where
from clmlc.ops.movement import Diagonals, any_index
from clmlc.passes.matching import in_place_of, scalar

_SMALLEST_TABLE = 2**16
"""A smaller one stays as it is, where one read gives four values."""
_MOST_RECOMPUTED = 24
_AS_GOOD_AS_INFINITE = -1e30


def with_small_masks(function: Function) -> Function:
    diagonals = functools.cache(_diagonals)

    def shrink(node: Node, uses: UseCount) -> Node | None:
        if not isinstance(node.op, Attention):
            return None
        scores, value = node.args
        return node.with_args(_with_own_formula(_banded(scores) or scores, diagonals), value)

    return rewrite(function, shrink)


def _formula(scores: Node) -> tuple[list[Node], set[Node]]:
    """The cheap ops with a value for each query and key, and those that follow their product."""
    found = product_behind(scores, any_index(scores.shape))
    assert found

    def is_outside(node: Node) -> bool:
        is_cheap = node.op.is_view or node.op.kind is Kind.ELEMENTWISE or isinstance(node.op, Band)
        return not (is_cheap and (node.type.size == scores.type.size or _is_full(node, scores)))

    members, scored = post_order([scores], is_outside), {found[0]}
    for member in members:
        scored.update([] if scored.isdisjoint(member.args) else [member])
    return members, scored


def _is_full(node: Node, scores: Node) -> bool:
    return node.shape[-2:] == scores.shape[-2:] and min(node.shape[-2:]) > 1


def _with_own_formula(scores: Node, diagonals: Callable[[Node], Node | None]) -> Node:
    """A mask that layers share would be stored. A copy of its ops is computed in this kernel."""
    members, scored = _formula(scores)
    if len(members) > _MOST_RECOMPUTED:
        return scores
    copies: dict[Node, Node] = {}
    for member in members:
        for arg in member.args:
            is_large = _is_full(arg, scores) and math.prod(arg.shape[-2:]) >= _SMALLEST_TABLE
            if arg.is_constant and is_large and (values := diagonals(arg)):
                copies[arg] = evolve(Diagonals(arg.shape[-2])(values), name=arg.name)
        args = tuple(copies.get(arg, arg) for arg in member.args)
        if member in scored:
            copies[member] = member.with_args(*args)
        elif all(arg in copies or not _is_full(arg, scores) for arg in member.args):
            copies[member] = evolve(member, args=args)
    return copies.get(scores, scores)


def _banded(scores: Node) -> Node | None:
    """With a constant mask as a `Band`, whose kernel skips the keys outside it."""
    if not (masked := _constant_mask(scores)):
        return None
    inner, seen, fill = masked
    members, scored = _formula(scores)
    # Beside another mask, a finite fill can be the largest score of a row.
    is_alone = all(
        not isinstance(member.op, Band) and all(a in scored or a.is_literal for a in member.args)
        for member in members[:-1]
    )
    if fill != -math.inf and not (fill <= _AS_GOOD_AS_INFINITE and is_alone and seen.any(1).all()):
        return None
    if not (sides := _band_of(seen)):
        return None
    return inner if sides == (None, None) else in_place_of(band(inner, *sides), scores, inner)


def _diagonals(table: Node) -> Node | None:
    """One value for each diagonal, if the constant depends on distances alone."""
    values = table.value
    if not np.array_equal(values[..., 1:, 1:], values[..., :-1, :-1]):
        return None
    lowest_first = np.concatenate([values[..., :0:-1, 0], values[..., 0, :]], -1)
    return evolve(constant(lowest_first), name=f"{table.name}/diagonals", origins=table.origins)


def _constant_mask(scores: Node) -> tuple[Node, Array, float] | None:
    """The scores before it, where they may be seen, and what the others become."""
    if added := split_constant(scores, "add"):
        inner, values = added[0], added[1].value
        seen, fill = values == 0, float(values.min())
        if not (seen | (values == fill)).all():
            return None
    elif isinstance(scores.op, Where) and scores.args[0].is_constant:
        condition, inner, other = scores.args
        seen = condition.value
        if inner.is_literal:
            inner, other, seen = other, inner, ~seen
        fill = scalar(other) or 0
    else:
        return None
    sides = scores.shape[-2:]
    fits = inner.type == scores.type and seen.shape[-2:] == sides and seen.size == math.prod(sides)
    return (inner, seen.reshape(sides), fill if not seen.all() else -math.inf) if fits else None


def _band_of(seen: Array) -> tuple[int | None, int | None] | None:
    """How far before and after itself a query sees, if that describes the mask."""
    rows, columns = seen.shape
    if not np.array_equal(seen[1:, 1:], seen[:-1, :-1]):
        return None
    (ahead,) = np.nonzero(np.concatenate([seen[:0:-1, 0], seen[0]]))
    if not ahead.size or ahead[-1] - ahead[0] + 1 != ahead.size:
        return None
    before, after = rows - 1 - int(ahead[0]), int(ahead[-1]) - rows + 1
    return None if before == rows - 1 else before, None if after == columns - 1 else after
