"""What the weights of a convolution or a matrix product say about its result."""

import numpy as np
from attrs import frozen

from clmlc.graph import Array, Node
from clmlc.ops.convolution import Filter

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
        return of_rows(right.value.reshape(right.shape[0], -1), right.shape[1] == 1)
    if right.is_constant:
        return of_rows(right.value.swapaxes(-1, -2))
    return of_rows(left.value) if left.is_constant else None


def of_rows(rows: Array, reads_one_channel: bool = False) -> Weights:
    """The last axis is summed."""
    with np.errstate(all="ignore"):
        rows = rows.astype(np.float32, copy=False)
        gains, nets = np.abs(rows).sum(-1), np.abs(rows.sum(-1))
        squares = np.einsum("...k,...k->...", rows, rows, dtype=np.float64)
    # An infinite weight gives infinities in any precision.
    finite = np.isfinite(gains)
    return Weights(
        rows.shape[-1],
        float(np.sqrt(squares[finite].sum() / gains.size)),
        float(gains[finite].max(initial=0)),
        float(nets[finite].sum(dtype=float) / (gains[finite].sum(dtype=float) or 1)),
        bool(rows.min() < 0),
        bool(2 * np.count_nonzero(nets < _CANCELLING * gains) >= gains.size),
        reads_one_channel,
    )
