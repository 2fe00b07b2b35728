"""Positions in a shape: clamping, bounds, and row-major order."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

from clmlc.expr.core import Expr, add, const, floordiv, lift, make, mod, scale
from clmlc.expr.spans import INDEX


def smaller(left: Expr, right: Expr) -> Expr:
    if left.high <= right.low or right.high <= left.low:
        return left if left.high <= right.low else right
    bounds = (min(left.low, right.low), min(left.high, right.high))
    return make("min", INDEX, (left, right), bounds=bounds)


def larger(left: Expr, right: Expr) -> Expr:
    if left.high <= right.low or right.high <= left.low:
        return right if left.high <= right.low else left
    bounds = (max(left.low, right.low), max(left.high, right.high))
    return make("max", INDEX, (left, right), bounds=bounds)


def clamp(index: Expr, extent: int) -> Expr:
    """The nearest index in `range(extent)`."""
    return smaller(larger(index, const(0)), const(extent - 1))


def inside(index: Expr, extent: int) -> Expr:
    return (index >= 0) & (index < extent)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, conditions, const(True, "bool"))


def ravel(index: Sequence[Expr | int], shape: Sequence[int]) -> Expr:
    """The row-major position of an index."""
    return _ravel(tuple(index), tuple(shape))


@functools.lru_cache(1 << 14)
def _ravel(index: tuple[Expr | int, ...], shape: tuple[int, ...]) -> Expr:
    # Neighbouring elements share all but the last coordinate, and so the cache has the rest.
    if not index and not shape:
        return const(0)
    return add(scale(_ravel(index[:-1], shape[:-1]), shape[-1]), lift(index[-1]))


def unravel(position: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    """The index of a row-major position. The first long axis does not wrap."""
    return _unravel(position, tuple(shape))


@functools.lru_cache(1 << 12)
def _unravel(position: Expr, shape: tuple[int, ...]) -> tuple[Expr, ...]:
    index = []
    for axis, extent in enumerate(shape):
        coordinate = floordiv(position, math.prod(shape[axis + 1 :]))
        outermost = extent > 1 and math.prod(shape[:axis]) == 1
        index.append(coordinate if outermost else mod(coordinate, extent))
    return tuple(index)
