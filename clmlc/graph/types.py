"""Shapes, indices and the types of tensors."""

import math
from collections.abc import Callable, Iterable

from attrs import frozen

from clmlc.expr import Expr

Shape = tuple[int, ...]
Index = tuple[Expr, ...]

LARGEST_HALF = 65504.0
ROOM_IN_A_HALF = 2.0**15
"""A tensor that stays below this may be stored as halves."""


@frozen
class TensorType:
    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def __str__(self) -> str:
        return f"Tensor[({', '.join(map(str, self.shape))}), {self.dtype}]"


@frozen
class Operand(TensorType):
    """An argument of an op that is being lowered: `operand[index]` is one element.

    Any index is safe to read. One outside the shape gives an arbitrary value.
    """

    read: Callable[[Index], Expr]

    def __getitem__(self, index: Iterable[Expr]) -> Expr:
        return self.read(tuple(index))


def broadcast_index(index: Index, shape: Shape) -> Index:
    """The index into an operand of `shape`, for an index into the broadcast result."""
    trailing = index[len(index) - len(shape) :]
    return tuple(i * 0 if extent == 1 else i for i, extent in zip(trailing, shape, strict=True))


def replace_at(index: Index, axes: Iterable[int], values: Index) -> Index:
    changed = dict(zip(axes, values, strict=True))
    return tuple(changed.get(axis, coordinate) for axis, coordinate in enumerate(index))
