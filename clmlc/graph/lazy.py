"""The weights of a large model, which are read a box at a time and are never all in memory."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from clmlc.arrays import Array
from clmlc.graph.types import Shape

Box = tuple[slice, ...]
"""A start and a stop on each axis. It is never empty."""

LARGE_MODEL_BYTES = 2**26
"""A smaller model is quicker to compile in memory."""
FEWEST_LAZY_ELEMENTS = 2**14
PIECE_ELEMENTS = 2**21
_MOST_PIECES = 32


class Identity:
    """Shared by lazy constants that are made in one way of the same sources, and so are equal."""

    def __init__(self) -> None:
        self.facts: dict[Hashable, object] = {}
        """What scans have found, and the identities of what is made of it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Identity, ()


class Lazy(ABC):
    """The elements of a constant, in its own dtype or as halves that stand for float32."""

    steps = 1
    """How many sources and ops one read goes through."""

    def __init__(self, shape: Shape, dtype: Any) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)

    @cached_property
    def identity(self) -> Identity:
        return Identity()

    @abstractmethod
    def read(self, box: Box) -> Array:
        """The result must not be written to."""

    def whole(self) -> Array:
        return assembled(all_of(self.shape), self.dtype, self.read)


class Borrowed(Lazy):
    """An array that is in memory anyway. What is derived from it need not be."""

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, array.dtype)
        self._array = array

    def read(self, box: Box) -> Array:
        return self._array[box]

    def whole(self) -> Array:
        return self._array


def is_large(model_bytes: int) -> bool:
    return model_bytes >= LARGE_MODEL_BYTES


def is_worth_deferring(elements: int) -> bool:
    """For a tensor of a large model."""
    return elements >= FEWEST_LAZY_ELEMENTS


def all_of(shape: Shape) -> Box:
    return tuple(slice(0, extent) for extent in shape)


def shape_of(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def with_side(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], slice(start, stop), *box[axis + 1 :])


def piece_size(elements: int) -> int:
    """Each piece of a transposed weight visits all of its pages, so their number is bounded."""
    return max(PIECE_ELEMENTS, elements // _MOST_PIECES)


def slabs(box: Box, most: int) -> Iterator[Box]:
    """Boxes of at most so many elements, or of one, that follow each other in row-major order."""
    shape = shape_of(box)
    if math.prod(shape) <= max(most, 1):
        yield box
        return
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= max(most, 1))
    step, cut = max(most // math.prod(shape[axis + 1 :]), 1), box[axis]
    for index in itertools.product(*(range(side.start, side.stop) for side in box[:axis])):
        outer = (*(slice(i, i + 1) for i in index), *box[axis:])
        for start in range(cut.start, cut.stop, step):
            yield with_side(outer, axis, start, min(start + step, cut.stop))


def assembled(box: Box, dtype: Any, read: Callable[[Box], Array], most: int | None = None) -> Array:
    """Reads a box in slabs."""
    result = np.empty(shape_of(box), dtype)
    for slab in slabs(box, piece_size(result.size) if most is None else most):
        result[within(slab, box)] = read(slab)
    return result


def matching_runs(left: Shape, right: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold as many elements in both shapes."""
    ends = [{math.prod(s[:n]): n for n in range(1, len(s) + 1)} | {1: 0} for s in (left, right)]
    for before, after in itertools.pairwise(sorted(ends[0].keys() & ends[1].keys())):
        yield slice(ends[0][before], ends[0][after]), slice(ends[1][before], ends[1][after])


def within(inner: Box, outer: Box) -> Box:
    return tuple(
        slice(i.start - o.start, i.stop - o.start) for i, o in zip(inner, outer, strict=True)
    )
