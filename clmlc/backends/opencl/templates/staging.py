"""A product's operands in local memory, so that a work-group reads each from the device once.

The items that share some rows, or some columns, divide the reading of them. They read the next
block into registers while they multiply this one.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from attrs import frozen

from clmlc import expr
from clmlc.backends.cost.needs import Count
from clmlc.backends.opencl.kernel import Kernel
from clmlc.backends.opencl.templates.base import ceil_div
from clmlc.backends.opencl.templates.sums import vector_named
from clmlc.expr import Expr
from clmlc.expr.vectors import vectorize
from clmlc.graph import Index

T = TypeVar("T")


def in_squares(down: Expr, across: Expr, height: int) -> tuple[Expr, Expr]:
    """Places four neighbouring items two by two, so that pairs share each of both operands.

    A read of local memory serves twice as many items at once where such pairs read the same.
    """
    square = across % 2 * (height // 4) + down // 4
    return square * 2 + down % 2, across // 2 * 2 + down // 2 % 2


@frozen
class Stage:
    """One operand of a block. `kinds` items need different values, and `sharers` the same."""

    shape: tuple[Count, ...]
    """Of the vectors that one item needs."""
    kinds: Count
    sharers: Count

    @property
    def reads(self) -> Count:
        return ceil_div(math.prod(self.shape), self.sharers)

    @property
    def cells(self) -> Count:
        """An odd pitch spreads the writes over the banks."""
        return math.prod(self.shape) * (self.kinds + 1)


@frozen
class StagedOperand:
    """The part of one item in a stage, which starts at the cell `first` of the array `shared`."""

    name: str
    stage: Stage
    first: Expr
    kind: Expr
    sharer: Expr

    def fetch(self, kernel: Kernel, read: Callable[..., tuple[Expr, Expr]]) -> list[Expr]:
        """`read(*index)` gives a vector, and whether it lies within the depth."""
        fetched = []
        for turn, number in enumerate(self._numbers()):
            vector, exists = read(*self._index(expr.clamp(number, math.prod(self.stage.shape))))
            if not (exists.is_const and exists.value):
                vector = vectorize([expr.select(exists, expr.lane(vector, n), 0) for n in range(4)])
            fetched.append(self._held(kernel, f"{self.name}{turn}", vector))
        return fetched

    def publish(self, kernel: Kernel, fetched: Sequence[Expr]) -> None:
        for number, vector in zip(self._numbers(), fetched, strict=True):
            with kernel.only_if(number < math.prod(self.stage.shape)):
                kernel.line(f"{self._cell(kernel, number)} = {kernel.code(vector)};")

    def read(self, kernel: Kernel, *index: Expr | int) -> Expr:
        name, cell = kernel.fresh("t"), self._cell(kernel, self._number(index))
        kernel.line(f"const float4 {name} = {cell};")
        return vector_named(name)

    def _held(self, kernel: Kernel, name: str, vector: Expr) -> Expr:
        kernel.line(f"const float4 {name} = {kernel.code(vector)};")
        return vector_named(name)

    def _index(self, number: Expr) -> Index:
        return expr.unravel(number, self.stage.shape)

    def _number(self, index: Sequence[Expr | int]) -> Expr:
        return expr.ravel(index, self.stage.shape)

    def _numbers(self) -> list[Expr]:
        return [self.sharer + turn * self.stage.sharers for turn in range(self.stage.reads)]

    def _cell(self, kernel: Kernel, number: Expr) -> str:
        return f"shared[{kernel.code(self.first + number * (self.stage.kinds + 1) + self.kind)}]"


class StagedWords(StagedOperand):
    """Packed weights, by slice, lane and column. An item's vectors share their words."""

    def _held(self, kernel: Kernel, name: str, vector: Expr) -> Expr:
        """To unpack the words now would be to wait for them."""
        kernel.start_reads(vector)
        return vector

    def _index(self, number: Expr) -> Index:
        column, *others = expr.unravel(number, _last_first(self.stage.shape))
        return (*others, column)

    def _number(self, index: Sequence[Expr | int]) -> Expr:
        return expr.ravel(_last_first(index), _last_first(self.stage.shape))

    def _numbers(self) -> list[Expr]:
        return [self.sharer * self.stage.reads + turn for turn in range(self.stage.reads)]


def _last_first(items: Sequence[T]) -> tuple[T, ...]:
    return (items[-1], *items[:-1])
