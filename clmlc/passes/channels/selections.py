"""Recognises the slices, gathers and shuffles that only select channels, however they are spelt."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from attrs import frozen

from clmlc.graph import Array, Node
from clmlc.ops.movement import Reshape, Slice, Take, Transpose

Users = Mapping[Node, Sequence[Node]]


@frozen(eq=False)
class Selections:
    moves: list[Node]
    """All the ops between the source and those that compute with it."""
    channels: dict[Node, Array]
    """For each tensor that is computed with, the source's channels in it."""


def is_move(node: Node) -> bool:
    if isinstance(node.op, Take):
        return node.args[1].is_constant
    return isinstance(node.op, Reshape | Slice | Transpose)


def selections_of(
    source: Node, axis: int, users: Users, roots: Collection[Node]
) -> Selections | None:
    """None if an element reaches a reader in another pixel, or twice."""
    reached = [source]
    for node in reached:
        reached += filter(is_move, users[node])
    ends = [node for node in reached if node in roots or not all(map(is_move, users[node]))]
    if any(_pixels(end, axis) != _pixels(source, axis) for end in ends):
        return None
    channels = {source: np.arange(source.shape[axis])} if source in ends else {}
    if moves := reached[1:]:
        if any(move.type.size > source.type.size for move in moves):
            return None
        numbers = {source: np.arange(source.type.size, dtype=np.int32).reshape(source.shape)}
        for move in moves:
            operands = (numbers[move.args[0]], *(arg.value for arg in move.args[1:]))
            numbers[move] = np.asarray(move.op.reference(*operands))
        for end in ends:
            if (found := _channels_in(numbers[end], numbers[source], axis)) is None:
                return None
            channels[end] = found
    return Selections(moves, channels)


def _pixels(node: Node, axis: int) -> tuple[int, tuple[int, ...]]:
    return node.type.rank, node.shape[:axis] + node.shape[axis + 1 :]


def _channels_in(moved: Array, numbers: Array, axis: int) -> Array | None:
    """`numbers` counts the source's elements."""
    first_pixel = moved[tuple(slice(None) if a == axis else 0 for a in range(moved.ndim))]
    channels = np.unravel_index(first_pixel, numbers.shape)[axis]
    is_selection = np.array_equal(moved, numbers.take(channels, axis))
    return channels if is_selection and len(set(channels)) == len(channels) else None
