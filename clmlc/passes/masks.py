"""Keeps the masks and biases of attention from taking memory for each query and key."""

import math

import numpy as np
from attrs import evolve

from clmlc.graph import Array, Function, Kind, Node, constant, post_order
from clmlc.graph.rewriting import UseCount, merged_origins, rewrite
from clmlc.ops.attention import Attention, Band, band, key_axis, score_product
from clmlc.ops.cast_and_select import Cast, Where
from clmlc.ops.movement import BroadcastTo, Diagonals, Reshape
from clmlc.passes.distances import Distances
from clmlc.passes.matching import scalar, split_scale

AS_GOOD_AS_INFINITE = -1e30
_SMALLEST_TABLE = 2**16
"""A smaller one stays as it is, where one read gives four values."""
_MOST_RECOMPUTED = 24
_DEEPEST_MASK = 10
DECIDED_BY_EITHER = {
    "add": -math.inf,
    **dict.fromkeys(("logical_and", "bitwise_and"), False),
    **dict.fromkeys(("logical_or", "bitwise_or"), True),
}

Sides = tuple[int | None, int | None]


def with_small_masks(function: Function) -> Function:
    masks = _Masks()

    def shrink(node: Node, uses: UseCount) -> Node | None:
        if not isinstance(node.op, Attention):
            return None
        scores, value = node.args
        return node.with_args(masks.with_own_formula(masks.banded(scores)), value)

    return rewrite(function, shrink)


class _Masks:
    def __init__(self) -> None:
        self._distances = Distances()
        self._tables: dict[Node, Node] = {}

    def banded(self, scores: Node) -> Node:
        """Under a `Band`, whose kernel skips the keys outside it, if a mask hides them all."""
        if isinstance(scores.op, Band) or scores.shape[-2] == 1:
            return scores
        inner, seen = self._plain_mask(scores) or (scores, ~self._holds(scores, -math.inf))
        if (sides := _sides(seen, scores)) is None:
            return scores
        result = inner if sides == (None, None) else band(inner, *sides)
        if key_axis(result) is None:
            return scores
        if result is not inner:
            result.origins = scores.origins
        return result

    def with_own_formula(self, scores: Node) -> Node:
        """A mask that layers share would be stored. This kernel computes a copy of it."""
        chain, copies = chain_of(scores), dict[Node, Node]()
        for link in list(chain)[1:]:
            masks = [arg for arg in link.args if arg not in chain and _is_full(arg, link)]
            members = self._members(masks, link)
            if len(chain) + len(members) + len(copies.keys() - chain) <= _MOST_RECOMPUTED:
                self._copy(members, link, copies)
            copies[link] = link.with_args(*(copies.get(arg, arg) for arg in link.args))
        return copies.get(scores, scores)

    def _members(self, masks: list[Node], link: Node) -> list[Node]:
        """What makes the masks, as far as it has a value for each query and key."""

        def operands(node: Node) -> tuple[Node, ...]:
            return node.args if _is_cheap(node) and not self._table(node) else ()

        return post_order(masks, lambda node: not _is_full(node, link), operands)

    def _copy(self, members: list[Node], link: Node, copies: dict[Node, Node]) -> None:
        for member in (member for member in members if member not in copies):
            if table := self._table(member):
                spread = Diagonals(member.shape[-2])(table)
                copies[member] = evolve(spread, name=member.name, origins=table.origins)
            elif _is_cheap(member) and all(
                a in copies or not _is_full(a, link) for a in member.args
            ):
                copies[member] = evolve(member, args=tuple(copies.get(a, a) for a in member.args))

    def _table(self, node: Node) -> Node | None:
        if node not in self._tables and math.prod(node.shape[-2:]) >= _SMALLEST_TABLE:
            if (values := self._distances.diagonals(node)) is None:
                return None
            name, origins = f"{node.name}/diagonals", merged_origins(*post_order([node]))
            self._tables[node] = evolve(constant(values.copy()), name=name, origins=origins)
        return self._tables.get(node)

    def _plain_mask(self, scores: Node) -> tuple[Node, Array] | None:
        """The scores before a mask that a band can replace, and the diagonals that it shows."""
        chain = chain_of(scores)
        others = [arg for arg in scores.args if arg not in chain]
        if scores.op.name not in ("add", "where") or len(others) != len(scores.args) - 1:
            return None
        (inner,) = (arg for arg in scores.args if arg in chain)
        values = self._distances.diagonals(others[0]) if _is_full(others[0], scores) else None
        if values is None or inner.type != scores.type:
            return None
        values = values.reshape(-1, values.shape[-1])
        if isinstance(scores.op, Where):
            shown = values == (inner is scores.args[1])
            fills = np.array(scalar(others[1]) or 0)
        else:
            shown, fills = values == 0, values[values != 0].astype(float)
        seen = shown[0]
        if (shown != seen).any() or np.count_nonzero(
            np.diff(seen, prepend=False, append=False)
        ) != 2:
            return None
        if seen.all() or (fills == -math.inf).all():
            return inner, seen
        # Beside another mask, or in a row that sees nothing, a finite fill is the largest score.
        links = [link for link in chain if link is not scores]
        is_alone = all(a in chain or a.is_literal for link in links[1:] for a in link.args)
        is_alone = is_alone and not any(isinstance(link.op, Band) for link in links)
        rows, columns = scores.shape[-2:]
        all_see = seen[:columns].any() and seen[rows - 1 :].any()
        return (
            (inner, seen) if is_alone and all_see and (fills <= AS_GOOD_AS_INFINITE).all() else None
        )

    def _holds(self, node: Node, value: float, depth: int = _DEEPEST_MASK) -> Array:
        """The diagonals on which the node has that value, whatever the inputs are."""

        def of(arg: Node, wanted: float = value) -> Array:
            fits = depth and (arg.is_literal or _is_full(arg, node))
            return self._holds(arg, wanted, depth - 1) if fits else np.array(False)

        op, args = node.op, node.args
        values = node.value.reshape(1) if node.is_literal else self._distances.diagonals(node)
        if values is not None:
            return np.asarray((values == value).reshape(-1, values.shape[-1]).all(0))
        if isinstance(op, Where):
            return of(args[0], True) & of(args[1]) | of(args[0], False) & of(args[2])
        if DECIDED_BY_EITHER.get(op.name) == value:
            return of(args[0]) | of(args[1])
        if op.name == "logical_not":
            return of(args[0], not value)
        if value == -math.inf and (scaled := split_scale(node)) and scaled[1] > 0:
            return of(scaled[0])
        keeps = isinstance(op, Cast) and args[0].type.is_float and node.type.is_float
        return of(args[0]) if keeps or isinstance(op, BroadcastTo | Reshape) else np.array(False)


def chain_of(scores: Node) -> dict[Node, None]:
    """The product of queries and keys, and the ops that lead from it to the scores."""
    product = score_product(scores)
    assert product is not None
    chain = {product: None}
    for node in post_order([scores], lambda n: not _is_cheap(n) or n.type.size != scores.type.size):
        if any(arg in chain for arg in node.args):
            chain[node] = None
    return chain


def _is_cheap(node: Node) -> bool:
    return node.op.is_view or node.op.kind is Kind.ELEMENTWISE or isinstance(node.op, Band)


def _is_full(node: Node, scores: Node) -> bool:
    return node.type.rank > 1 and node.shape[-2:] == scores.shape[-2:] and min(node.shape[-2:]) > 1


def _sides(seen: Array, scores: Node) -> Sides | None:
    """How far before and after itself a query must look to find these diagonals."""
    rows, columns = scores.shape[-2:]
    if seen.all():
        return None, None
    ahead = np.flatnonzero(seen)
    if not ahead.size:
        return None
    before, after = rows - 1 - int(ahead[0]), int(ahead[-1]) - rows + 1
    return None if before == rows - 1 else before, None if after == columns - 1 else after
