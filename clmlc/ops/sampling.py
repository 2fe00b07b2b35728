"""Sampling at positions that are known only at run time."""

import functools
import itertools
import operator
from typing import TypeVar

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.errors import unknown
from clmlc.expr import INDEX, Expr
from clmlc.graph import Array, Index, Kind, Node, Op, Operand, TensorType
from clmlc.ops.checks import check

_TAPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_PADDINGS = ("zeros", "border", "reflection")
_CUBIC_ALPHA = -0.75
_FARTHEST = 2.0**24
"""Coordinates are clamped to this, so that they fit an index."""

T = TypeVar("T", Expr, Array)


@frozen
class GridSample(Op):
    """Data (batch, channels, *space) at a grid (batch, *points, axes), whose last axis is x, y, z.

    Coordinates run from -1 to 1.
    """

    name = "grid_sample"
    kind = Kind.ANCHOR
    method: str
    padding: str
    align_corners: bool

    def infer(self, *types: TensorType) -> TensorType:
        x, grid = types
        for what, word, known in (
            ("method", self.method, _TAPS),
            ("padding", self.padding, _PADDINGS),
        ):
            check(self, word in known, unknown(what, word, known).rstrip("."))
        fits = x.rank > 2 and grid.rank > 1 and grid.shape[-1] == x.rank - 2
        fits = fits and grid.shape[0] == x.shape[0] and 0 not in x.shape[2:]
        check(self, fits, f"a grid of shape {grid.shape} does not fit {x.shape}")
        check(self, x.is_float and grid.is_float, "the operands must be float tensors")
        return TensorType((*x.shape[:2], *grid.shape[1:-1]), x.dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        x, grid = np.moveaxis(arrays[0], 1, -1), arrays[1]
        batch = np.arange(len(x)).reshape(-1, *(1,) * (grid.ndim - 2))
        axes = [self._array_taps(grid[..., -1 - a], n) for a, n in enumerate(x.shape[1:-1])]
        total = np.zeros((*grid.shape[:-1], x.shape[-1]))
        for taps in itertools.product(*axes):
            positions, weights, inside = zip(*taps, strict=True)
            term = x[batch, *positions] * np.prod(weights, 0)[..., None]
            total += np.where(np.all(inside, 0)[..., None], term, 0)
        return np.moveaxis(total, -1, 1)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        x, grid = operands
        batch, channel, *point = index
        axes = [
            self._taps(grid[batch, *point, expr.const(x.rank - 3 - axis)], extent)
            for axis, extent in enumerate(x.shape[2:])
        ]
        terms = []
        for taps in itertools.product(*axes):
            positions, weights, inside = zip(*taps, strict=True)
            term = x[batch, channel, *positions] * functools.reduce(operator.mul, weights)
            terms.append(expr.select(expr.all_of(inside), term, 0))
        return functools.reduce(operator.add, terms)

    def carries_axis(self, axis: int, source: TensorType, result: TensorType) -> int | None:
        return axis if axis == 1 and source.shape[:2] == result.shape[:2] else None

    def _pixel(self, coordinate: T, extent: int) -> T:
        return ((coordinate + 1) * (extent - self.align_corners) - (not self.align_corners)) * 0.5

    def _weights(self, fraction: T) -> list[T]:
        if self.method != "cubic":
            return [1 - fraction, fraction] if self.method == "linear" else [fraction * 0 + 1]
        a = _CUBIC_ALPHA
        near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (fraction, 1 - fraction)]
        far = [a * (((d - 5) * d + 8) * d - 4) for d in (fraction + 1, 2 - fraction)]
        return [far[0], near[0], near[1], far[1]]

    def _period(self, extent: int) -> tuple[int, int]:
        """The period of the reflected axis, and the sum of two positions that mirror each other."""
        period = max(2 * (extent - self.align_corners), 1)
        return period, period - (not self.align_corners)

    def _taps(self, coordinate: Expr, extent: int) -> list[tuple[Expr, Expr, Expr]]:
        """Along one axis: each position, its weight, and whether it counts."""
        pixel = expr.minimum(expr.maximum(self._pixel(coordinate, extent), -_FARTHEST), _FARTHEST)
        whole = expr.call("rint" if self.method == "nearest" else "floor", pixel)
        bound = int(_FARTHEST)
        first = expr.minimum(expr.maximum(expr.cast(whole, INDEX), -bound), bound)
        taps = []
        for offset, weight in zip(_TAPS[self.method], self._weights(pixel - whole), strict=True):
            position = first + offset
            counts = expr.inside(position, extent) | expr.const(self.padding != "zeros", "bool")
            if self.padding == "reflection":
                period, mirror = self._period(extent)
                position = expr.minimum(position % period, mirror - position % period)
            taps.append((expr.clamp(position, extent), weight, counts))
        return taps

    def _array_taps(self, coordinate: Array, extent: int) -> list[tuple[Array, Array, Array]]:
        pixel = np.clip(self._pixel(coordinate, extent), -_FARTHEST, _FARTHEST)
        whole = np.rint(pixel) if self.method == "nearest" else np.floor(pixel)
        taps = []
        for offset, weight in zip(_TAPS[self.method], self._weights(pixel - whole), strict=True):
            position = np.nan_to_num(whole).astype(np.int64) + offset
            counts = (position >= 0) & (position < extent) | (self.padding != "zeros")
            if self.padding == "reflection":
                period, mirror = self._period(extent)
                position = np.minimum(position % period, mirror - position % period)
            taps.append((position.clip(0, extent - 1), weight, counts))
        return taps


def grid_sample(
    x: Node, grid: Node, method: str = "linear", padding: str = "zeros", align_corners: bool = False
) -> Node:
    """`method` is `nearest`, `linear` or `cubic`; `padding` `zeros`, `border` or `reflection`."""
    return GridSample(method, padding, bool(align_corners))(x, grid)
