"""A product's operands in local memory, so that a work-group reads each from the device once.

The items that share some rows, or some columns, divide the reading of them. They read the next
block into registers while they multiply this one.
"""

import math
from collections.abc import Callable

from attrs import frozen

from clmlc import expr
from clmlc.backends.cost.needs import Count
from clmlc.backends.opencl.kernel import Kernel
from clmlc.backends.opencl.templates.base import ceil_div
from clmlc.backends.opencl.templates.sums import vector_named
from clmlc.expr import Expr
from clmlc.expr.vectors import vectorize
from clmlc.graph import Shape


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

    def fetch(self, kernel: Kernel, read: Callable[..., tuple[Expr, Expr]]) -> None:
        """`read(*index)` gives a vector, and whether it lies within the depth."""
        shape: Shape = self.stage.shape
        for turn, number in enumerate(self._numbers()):
            vector, exists = read(*expr.unravel(expr.clamp(number, math.prod(shape)), shape))
            if not (exists.is_const and exists.value):
                vector = vectorize([expr.select(exists, expr.lane(vector, n), 0) for n in range(4)])
            kernel.line(f"const float4 {self.name}{turn} = {kernel.code(vector)};")

    def publish(self, kernel: Kernel) -> None:
        for turn, number in enumerate(self._numbers()):
            with kernel.only_if(number < math.prod(self.stage.shape)):
                kernel.line(f"{self._cell(kernel, number)} = {self.name}{turn};")

    def read(self, kernel: Kernel, *index: Expr | int) -> Expr:
        name, cell = kernel.fresh("t"), self._cell(kernel, expr.ravel(index, self.stage.shape))
        kernel.line(f"const float4 {name} = {cell};")
        return vector_named(name)

    def _numbers(self) -> list[Expr]:
        return [self.sharer + turn * self.stage.sharers for turn in range(self.stage.reads)]

    def _cell(self, kernel: Kernel, number: Expr) -> str:
        return f"shared[{kernel.code(self.first + number * (self.stage.kinds + 1) + self.kind)}]"
