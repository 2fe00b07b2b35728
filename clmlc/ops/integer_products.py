"""Exact sums of products of quantised values, in the float kernels, which read packed weights."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from attrs import evolve, frozen

from clmlc.expr.spans import LIMITS
from clmlc.graph import Node, constant, elementwise
from clmlc.graph.quantized import CODE_TYPES
from clmlc.ops import movement
from clmlc.ops.cast_and_select import cast
from clmlc.ops.derived import folded
from clmlc.ops.quantization import dequantize

_WIDEST_BYTE = 255
_HEAVIEST = 2**24 // _WIDEST_BYTE
"""Bytes times weights that add up to no more stay among the integers that a float32 holds."""
_MOST_PARTS = 64
_ALIGNMENT = 8


@frozen
class Factor:
    """Integers, a zero point that broadcasts against them, and the axes that a product sums."""

    codes: Node
    zero: Node
    summed: Sequence[int]
    """The first is the depth."""

    def integers(self) -> Node:
        return cast(self.codes, "int32") - cast(self.zero, "int32")

    def floats(self) -> Node:
        return dequantize(self.codes, constant(1, "float32"), self.zero)

    @property
    def depth(self) -> int:
        return self.codes.shape[self.summed[0]]

    @property
    def has_zeros_along_depth(self) -> bool:
        return self.zero.type.rank >= -self._axis and self.zero.shape[self._axis] > 1

    @property
    def _axis(self) -> int:
        """The depth's, from the end."""
        return self.summed[0] % self.codes.type.rank - self.codes.type.rank

    def part(self, start: int, stop: int) -> "Factor":
        cut = {self._axis: slice(start, stop)}
        zero = movement.slice_axes(self.zero, cut) if self.has_zeros_along_depth else self.zero
        return evolve(self, codes=movement.slice_axes(self.codes, cut), zero=zero)


def exact_product(
    product: Callable[[Node, Node], Node], x: Factor, weights: Factor, groups: int = 1
) -> Node:
    """In int32. A sum too long for a float32 is made in parts, and failing that in integers."""
    parts = None
    if all(f.codes.dtype in CODE_TYPES and f.codes.type.size for f in (x, weights)):
        can_split = groups == 1 and x.depth == weights.depth
        parts = _parts(x, weights, _MOST_PARTS if can_split else 1)
    if parts is None:
        return product(x.integers(), weights.integers())
    sums = (elementwise("round", product(a.floats(), b.floats())) for a, b in parts)
    return functools.reduce(operator.add, (cast(total, "int32") for total in sums))


def _parts(x: Factor, weights: Factor, most: int) -> list[tuple[Factor, Factor]] | None:
    """Ranges of the depth in which every partial sum is exact. None if it takes too many."""
    heaviest, count = _heaviest(weights, x.has_zeros_along_depth), 1
    parts = [(x, weights)]
    while heaviest > _HEAVIEST:
        count = max(count + 1, math.ceil(count * heaviest / _HEAVIEST))
        if count > min(most, x.depth):
            return None
        step = -(-x.depth // count)
        step += -step % _ALIGNMENT if step > _ALIGNMENT else 0
        edges = itertools.pairwise([*range(0, x.depth, step), x.depth])
        parts = [(x.part(*ends), weights.part(*ends)) for ends in edges]
        heaviest = max(_heaviest(part, x.has_zeros_along_depth) for _, part in parts)
    return parts


def _heaviest(weights: Factor, signs_add_up: bool) -> float:
    """A bound on any partial sum, in units of 255.

    Bytes less one zero point span 255, so a sum reaches no further than the weights of one sign.
    """
    summed = tuple(axis % weights.codes.type.rank for axis in weights.summed)
    known = folded(weights.floats())
    if known is None:
        zero, widest = folded(weights.zero), _WIDEST_BYTE
        if zero is not None:
            low, high = LIMITS[weights.codes.dtype]
            widest = max(high - int(zero.value.min()), int(zero.value.max()) - low)
        return widest * math.prod(weights.codes.shape[axis] for axis in summed)
    kept = [axis for axis in range(known.type.rank) if axis not in summed]
    sizes, totals = np.zeros((2, *(known.shape[axis] for axis in kept), 1))
    for box in known.boxes():
        piece, rows = known.read(box), (*(box[axis] for axis in kept), 0)
        sizes[rows] += np.abs(piece).sum(summed, np.float64)
        totals[rows] += piece.sum(summed, np.float64)
    return float((sizes if signs_add_up else (sizes + np.abs(totals)) / 2).max())
