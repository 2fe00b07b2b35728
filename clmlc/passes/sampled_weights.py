"""What passes ask of a large model's quantised weight, without making floats of all of it.

Estimates come from a sample of its channels, and ceilings from the scales of all its blocks.
"""

import math

import numpy as np

from clmlc.graph import Node, constant
from clmlc.graph.identity import remembered
from clmlc.graph.interpreter import finite_peak
from clmlc.graph.lazy import all_of, with_side
from clmlc.graph.quantized import quantized_of

FEWEST_SAMPLED = 2**19
_RUNS, _RUN = 8, 8
"""Of neighbouring channels, which are quick to read together."""


def sampled_axis(weight: Node) -> int | None:
    """That of the channels, which have scales of their own. None for a weight to scan whole."""
    content = quantized_of(weight)
    if not (content and content.codes.lazy and weight.type.size >= FEWEST_SAMPLED):
        return None
    sides = enumerate(zip(content.blocks, weight.shape, strict=True))
    return next((axis for axis, (block, n) in sides if block == 1 and n > _RUNS * _RUN), None)


def sample_of(weight: Node) -> Node:
    if (axis := sampled_axis(weight)) is None:
        return weight
    starts = np.linspace(0, weight.shape[axis] - _RUN, _RUNS, dtype=int).tolist()
    runs = (with_side(all_of(weight.shape), axis, start, start + _RUN) for start in starts)
    return constant(np.concatenate([weight.read(run) for run in runs], axis))


@remembered
def peak_of(weight: Node) -> float:
    """No finite element of a constant is larger in size."""
    if sampled_axis(weight) is None:
        return max(map(finite_peak, weight.pieces()))
    return channel_ceilings(weight)[0]


@remembered
def channel_ceilings(weight: Node) -> tuple[float, float]:
    """Of a sampled weight: for the size of an element, and for the sum of a channel's sizes."""
    content, axis = quantized_of(weight), sampled_axis(weight)
    assert content and axis is not None
    others = tuple(other for other in range(weight.type.rank) if other != axis)
    peak, sums = 0.0, np.zeros(weight.shape[axis])
    with np.errstate(over="ignore"):
        for cells in content.scales.boxes():
            ceilings = content.ceilings(cells)
            peak = max(peak, finite_peak(ceilings))
            sums[cells[axis]] += ceilings.sum(others)
    return peak, finite_peak(sums) * math.prod(content.blocks)
