"""Tells the tables that a formula gives from trained weights.

Training leaves a model room for noise in its weights. A formula leaves none: a transform would
leak into its quiet bins, and a position would be another.
"""

import numpy as np

from clmlc.graph import Array, Node, constant
from clmlc.graph.identity import remembered
from clmlc.ops.derived import derived
from clmlc.ops.movement import Take, slice_axes
from clmlc.passes.weights import of_rows

_SAMPLED_CHANNELS, _SAMPLED_TERMS, _SAMPLED_TAPS = 96, 2048, 4
_MOST_LEVELS = 8
_SHORTEST_WAVE = 16
_LARGEST_RESIDUAL = 0.05
"""As a share of a line's energy. Noise leaves about 2."""


@remembered
def is_formula(weight: Node, summed: int, channel: int) -> bool:
    sample = _sample(weight, summed, channel)
    if not np.isfinite(sample).all():
        return False
    sums = of_rows(constant(sample), (1, 2))
    # Standardised weights sum to zero as well, but none of them is zero.
    is_stencil = sums.takes_differences and 2 * np.count_nonzero(sample) < sample.size
    is_counted = np.array_equal(sample, np.rint(sample)) or len(np.unique(sample)) <= _MOST_LEVELS
    lines = (np.moveaxis(sample, axis, 0).reshape(sample.shape[axis], -1) for axis in (0, 1))
    # Real and imaginary parts may alternate.
    has_waves = any(_are_waves(own) or _are_waves(own[::2]) for own in lines)
    return bool(sums.is_formula or is_stencil or is_counted or has_waves)


def _sample(weight: Node, summed: int, channel: int) -> Array:
    """Evenly spaced channels, by the middle of their terms, by that of the other axes."""

    def middle(axis: int) -> slice:
        most = _SAMPLED_TERMS if axis == summed else _SAMPLED_TAPS
        start = max(weight.shape[axis] - most, 0) // 2
        return slice(start, start + most)

    count = weight.shape[channel]
    picks = np.arange(0, count, -(-count // _SAMPLED_CHANNELS))
    cuts = {axis: middle(axis) for axis in range(weight.type.rank) if axis != channel}
    values = derived(Take(channel)(slice_axes(weight, cuts), constant(picks))).value
    values = np.moveaxis(values, (channel, summed), (0, 1))
    return np.ascontiguousarray(values, np.float32).reshape(*values.shape[:2], -1)


def _are_waves(lines: Array) -> bool:
    """Whether, in most columns, the two neighbours of each value add up to one multiple of it.

    That holds for a sinusoid of any frequency, for a ramp, and nearly for all that is smooth.
    """
    if len(lines) < _SHORTEST_WAVE:
        return False
    lines = lines.astype(float)
    inner, around = lines[1:-1], lines[:-2] + lines[2:]
    energy = np.square(inner).sum(0)
    live = energy > 0
    explained = np.square((inner * around).sum(0)[live]) / energy[live]
    residuals = (np.square(around).sum(0)[live] - explained) / energy[live]
    return 2 * np.count_nonzero(residuals < _LARGEST_RESIDUAL) > residuals.size
