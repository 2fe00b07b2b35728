"""Evens out the inputs of a weight before it is rounded, and makes up for it in the norm before.

Training gives small weights to the inputs that are large. Beside the others of its block, such a
weight would be rounded to almost nothing, though it counts as much.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from attrs import evolve

from clmlc.graph import Array, Function, Node, lazy
from clmlc.graph.identity import remembered
from clmlc.graph.patterns import split_constant
from clmlc.graph.types import ROOM_IN_A_HALF
from clmlc.ops.derived import derived
from clmlc.ops.matmul import MatMul
from clmlc.ops.normalization import Normalize

_LARGEST_FACTOR = 16


def balanced(function: Function, layers: Collection[Node]) -> Function:
    """The same results, with other weights where only these layers read a norm."""
    users = function.users()
    new = dict(pair for node in users for pair in _rebuilt(node, users, layers))
    return function.substituted(new) if new else function


def _rebuilt(
    normed: Node, users: Mapping[Node, Sequence[Node]], layers: Collection[Node]
) -> Iterator[tuple[Node, Node]]:
    scaled, readers = split_constant(normed, "multiply"), users[normed]
    if not (scaled and isinstance(scaled[0].op, Normalize) and normed.dtype == "float32"):
        return
    if not readers or not all(_has_own_matrix(r, users) and r in layers for r in readers):
        return
    sizes = np.sqrt(sum(_squares_by_input(reader.args[1]) for reader in readers))
    if not (np.isfinite(sizes).all() and (usual := np.median(sizes))):
        return
    most = _largest_factors(scaled[0].op.pooled_length(normed.shape), scaled[1].value)
    # As halves, so that no order of the sum gives another entry other weights.
    factors = np.clip(sizes / usual, 1 / _LARGEST_FACTOR, most).astype(np.float16)
    factor = _in_place_of(scaled[1], scaled[1] * factors)
    source = evolve(scaled[0] * factor, name=normed.name, origins=normed.origins)
    for reader in readers:
        weight = reader.args[1]
        yield reader, reader.with_args(source, _in_place_of(weight, weight / factors[:, None]))


def _largest_factors(pooled: int, own: Array) -> Array:
    """For each input. A norm that fits a half whatever it is given must go on doing so."""
    peaks = math.sqrt(pooled) * np.abs(own).max(tuple(range(own.ndim - 1)))
    return np.asarray(
        ROOM_IN_A_HALF / np.clip(peaks, ROOM_IN_A_HALF / _LARGEST_FACTOR, ROOM_IN_A_HALF)
    )


def _has_own_matrix(layer: Node, users: Mapping[Node, Sequence[Node]]) -> bool:
    weight = layer.args[-1]
    is_product = isinstance(layer.op, MatMul) and weight.is_constant
    return is_product and weight.type.rank == 2 and len(users[weight]) == 1


def _in_place_of(old: Node, value: Node) -> Node:
    return evolve(derived(value), name=old.name, origins=old.origins)


@remembered
def _squares_by_input(weight: Node) -> Array:
    """Each output counts alike, however large its weights are."""
    (inputs, outputs), sums = weight.shape, np.zeros(weight.shape[0])
    step = max(lazy.PIECE_ELEMENTS // inputs, 1)
    with np.errstate(all="ignore"):
        for start in range(0, outputs, step):
            piece = weight.read((slice(0, inputs), slice(start, min(start + step, outputs))))
            squares = np.square(piece, dtype=np.float32)
            totals = squares.sum(0)
            sums += squares @ np.where(totals > 0, 1 / totals, 0)
    return sums
