"""What the weights of a convolution or a matrix product say about its result."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import evolve, frozen

from clmlc.graph import Node
from clmlc.graph.identity import remembered
from clmlc.ops.convolution import Filter
from clmlc.passes.sampled_weights import channel_ceilings, sample_of, sampled_axis

FEWEST_TRAINED_TERMS = 5
"""A shorter sum is geometry, a change of colour space or a difference of neighbours."""
_COHERENT = 0.9
_CANCELLING = 1e-3


@frozen
class Weights:
    terms: int
    """In each sum."""
    usual_gain: float
    """For unrelated values."""
    largest_gain: float
    net_share: float
    """How much of the sums is left of equal values: 1 for a blur."""
    has_negative: bool
    takes_differences: bool
    """Most sums are zero for equal values, as an edge detector's or a Fourier transform's are."""
    reads_one_channel: bool

    @property
    def is_fixed_difference(self) -> bool:
        """Standardised weights sum to zero too, but they mix channels."""
        return self.takes_differences and self.reads_one_channel

    @property
    def is_formula(self) -> bool:
        """Training gives long sums of mixed signs, and keeps their results ordinary."""
        is_short = self.terms < FEWEST_TRAINED_TERMS
        return is_short or self.net_share >= _COHERENT or self.is_fixed_difference

    @property
    def removes_offset(self) -> bool:
        return self.takes_differences or (self.is_formula and self.net_share < _COHERENT)


def weights_of(layer: Node) -> Weights | None:
    """None if neither operand is a constant that weighs the other."""
    left, right = layer.args
    if not layer.type.size or not right.type.size:
        return None
    if isinstance(layer.op, Filter):
        if not right.is_constant:
            return None
        return of_rows(right, range(1, right.type.rank), right.shape[1] == 1)
    if right.is_constant:
        return of_rows(right, [-2])
    return of_rows(left) if left.is_constant else None


def of_rows(
    weight: Node, summed: Sequence[int] = (-1,), reads_one_channel: bool = False
) -> Weights:
    return _of_rows(weight, tuple(axis % weight.type.rank for axis in summed), reads_one_channel)


@remembered
def _of_rows(weight: Node, axes: tuple[int, ...], reads_one_channel: bool) -> Weights:
    kept = [axis for axis in range(weight.type.rank) if axis not in axes]
    if kept == [sampled_axis(weight)]:
        sampled = _of_rows(sample_of(weight), axes, reads_one_channel)
        return evolve(sampled, largest_gain=channel_ceilings(weight)[1])
    shape = [weight.shape[axis] for axis in kept]
    gains, sums, squares = np.zeros(shape, "f"), np.zeros(shape, "f"), np.zeros(shape)
    has_negative = False
    with np.errstate(all="ignore"):
        for box in weight.boxes():
            piece: Any = weight.read(box).astype(np.float32, copy=False)
            rows, every = tuple(box[axis] for axis in kept), list(range(piece.ndim))
            gains[rows] += np.abs(piece).sum(axes)
            sums[rows] += piece.sum(axes)
            squares[rows] += np.einsum(piece, every, piece, every, kept, dtype=np.float64)
            has_negative |= bool(piece.min() < 0)
    nets = np.abs(sums)
    # An infinite weight gives infinities in any precision.
    finite = np.isfinite(gains)
    return Weights(
        math.prod(weight.shape[axis] for axis in axes),
        float(np.sqrt(squares[finite].sum() / gains.size)),
        float(gains[finite].max(initial=0)),
        float(nets[finite].sum(dtype=float) / (gains[finite].sum(dtype=float) or 1)),
        has_negative,
        bool(2 * np.count_nonzero(nets < _CANCELLING * gains) >= gains.size),
        reads_one_channel,
    )
