"""Chooses an order of channels in which every reader finds its own as a range that starts a slice.

The tensor is made of parts, and no slice holds channels of two. One part, the carrier, stays in one
piece, so that its kernel can write the whole.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from attrs import frozen

from clmlc.graph import Array
from clmlc.ops.channels import is_run


@frozen(eq=False)
class Demand:
    channels: Array
    takes_any_order: bool

    @property
    def is_met(self) -> bool:
        """By the model's own order."""
        run = np.sort(self.channels) if self.takes_any_order else self.channels
        return is_run(run) and run[0] % 4 == 0


@frozen(eq=False)
class Piece:
    part: int
    order: Array
    """In the numbers of the whole."""


def arrange(part_of: Array, carrier: int, demands: Sequence[Demand]) -> list[Piece] | None:
    """`part_of` has an entry for each channel. None if the demands conflict."""

    def pieces_of(channels: Array) -> list[Piece]:
        parts = sorted(set(part_of[channels].tolist()), key=lambda part: (part == carrier, part))
        return [Piece(part, channels[part_of[channels] == part]) for part in parts]

    ranges = _distinct(demands)
    if ranges is None:
        return None
    outside: list[Piece] = []
    inside: list[Piece] = []
    shared: list[list[Piece]] = []
    for demand in ranges:
        pieces = pieces_of(demand.channels)
        if len(pieces) > 1 and not demand.takes_any_order:
            return None
        if pieces[-1].part != carrier:
            outside += pieces
        elif len(pieces) == 1:
            inside += pieces
        else:
            shared.append(pieces)
    # The carrier can share one range at each of its ends.
    if len(shared) > 2:
        return None
    before, after = [*shared, [], []][:2]
    asked = np.concatenate([demand.channels for demand in ranges])
    spare = pieces_of(np.setdiff1d(np.arange(len(part_of)), asked))
    own_spare = [spare.pop()] if spare and spare[-1].part == carrier else []
    return _padded([*spare, *outside, *before, *inside, *own_spare, *after[::-1]], own_spare)


def _distinct(demands: Sequence[Demand]) -> list[Demand] | None:
    """One for each set of channels. None if two sets overlap, or one is needed in two orders."""
    found: dict[bytes, Demand] = {}
    for demand in sorted(demands, key=lambda demand: demand.takes_any_order):
        ascending = np.sort(demand.channels)
        own = Demand(ascending, True) if demand.takes_any_order else demand
        first = found.setdefault(ascending.tobytes(), own)
        if not demand.takes_any_order and not np.array_equal(first.channels, demand.channels):
            return None
    uses = np.bincount(np.concatenate([demand.channels for demand in found.values()]))
    return list(found.values()) if uses.max() == 1 else None


def _padded(pieces: list[Piece], unaligned: list[Piece]) -> list[Piece]:
    """Repeats channels so that each piece starts a slice, and merges the neighbours of one part."""
    merged = pieces[:1]
    for previous, piece in itertools.pairwise(pieces):
        part, order = merged[-1].part, merged[-1].order
        if part != piece.part or piece not in unaligned:
            order = np.concatenate([order, np.resize(previous.order, -len(order) % 4)])
        if part == piece.part:
            merged[-1] = Piece(part, np.concatenate([order, piece.order]))
        else:
            merged[-1:] = Piece(part, order), piece
    return merged
