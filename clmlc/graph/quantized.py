"""A float constant that is known as small integers and their scales."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from clmlc.arrays import Array
from clmlc.graph.core import Node
from clmlc.graph.lazy import Box, Lazy
from clmlc.graph.types import Shape

CODE_TYPES = ("int8", "uint8")


class Quantized(Lazy):
    """Each element is `(code - zero) * scale`. Passes see floats; kernels may read the codes.

    The three are constants. Codes are int8 or uint8, and scales and zeros float32. One scale and
    one zero serve a block, which has `blocks[axis]` elements along each axis, or fewer at its end.
    """

    def __init__(self, codes: Node, scales: Node, zeros: Node, blocks: Shape, dtype: str) -> None:
        super().__init__(codes.shape, dtype)
        self.codes, self.scales, self.zeros = codes, scales, zeros
        self.blocks = tuple(map(min, blocks, codes.shape))
        assert scales.shape == zeros.shape == grid_of(codes.shape, self.blocks)

    def read(self, box: Box) -> Array:
        with np.errstate(over="ignore"):
            steps = self.codes.read(box) - spread(self.zeros.read, self.blocks, box)
            steps *= spread(self.scales.read, self.blocks, box)
            return steps.astype(self.dtype, copy=False)

    @cached_property
    def field(self) -> tuple[int, int]:
        """The bits that hold each code, and the least code that they can stand for."""
        is_signed = self.codes.dtype == "int8"
        for piece in self.codes.pieces():
            if piece.min() < -8 or piece.max() > (7 if is_signed else 15):
                return 8, -128 * is_signed
        return 4, -8 * is_signed

    @cached_property
    def has_zero_points(self) -> bool:
        """Other than the middle of the codes' range."""
        bits, least = self.field
        return any((piece != least + 2 ** (bits - 1)).any() for piece in self.zeros.pieces())

    @cached_property
    def is_unscaled(self) -> bool:
        """As the weights of an integer layer are."""
        return all((piece == 1).all() for piece in self.scales.pieces())


def grid_of(shape: Shape, blocks: Shape) -> Shape:
    """How many blocks lie along each axis."""
    return tuple(-(-extent // block) for extent, block in zip(shape, blocks, strict=True))


def spread(read_grid: Callable[[Box], Array], blocks: Shape, box: Box) -> Array:
    """The value of each element's block, in an array that broadcasts to the box."""
    sides = list(zip(box, blocks, strict=True))
    values = read_grid(tuple(slice(side.start // n, -(-side.stop // n)) for side, n in sides))
    for axis, (side, n) in enumerate(sides):
        if n > 1 and values.shape[axis] > 1:
            values = values.take(np.arange(side.start, side.stop) // n - side.start // n, axis)
    return values


def quantized_of(node: Node) -> Quantized | None:
    return node.lazy if isinstance(node.lazy, Quantized) else None
