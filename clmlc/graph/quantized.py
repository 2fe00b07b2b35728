"""A float constant that is known as small integers and their scales."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from clmlc.arrays import Array
from clmlc.graph.core import Node
from clmlc.graph.identity import identity_of, remembered
from clmlc.graph.lazy import Box, Identity, Lazy
from clmlc.graph.types import Shape

CODE_TYPES = ("int8", "uint8")
Field = tuple[int, int]
"""The bits that hold each code, and the least code that they can stand for."""


class Quantized(Lazy):
    """Each element is `(code - zero) * scale + offset`. Passes see floats; kernels may read codes.

    The four are constants. Codes are int8 or uint8. The others are float32, and may be `Quantized`
    themselves. One of each serves a block, which has `blocks[axis]` elements along each axis, or
    fewer at its end.
    """

    def __init__(
        self,
        codes: Node,
        scales: Node,
        zeros: Node,
        blocks: Shape,
        dtype: str,
        offsets: Node | None = None,
        given_field: Field | None = None,
    ) -> None:
        """A given field has 4, 5, 6 or 8 bits. Without one, a scan of the codes finds 4 or 8."""
        super().__init__(codes.shape, dtype)
        self.codes, self.scales, self.zeros, self.offsets = codes, scales, zeros, offsets
        self.blocks, self.given_field = tuple(map(min, blocks, codes.shape)), given_field
        assert scales.shape == zeros.shape == (offsets or zeros).shape
        assert scales.shape == grid_of(codes.shape, self.blocks)

    @cached_property
    def identity(self) -> Identity:
        parts = list(filter(None, (self.codes, self.scales, self.zeros, self.offsets)))
        return identity_of((Quantized, self.blocks, self.dtype, self.given_field), parts)

    def read(self, box: Box) -> Array:
        with np.errstate(over="ignore"):
            steps = self.codes.read(box) - spread(self.zeros.read, self.blocks, box)
            steps *= spread(_widened(self.scales), self.blocks, box)
            if self.offsets:
                steps += spread(_widened(self.offsets), self.blocks, box)
            return steps.astype(self.dtype, copy=False)

    def ceilings(self, cells: Box) -> Array:
        """For some blocks: a size that no element passes, whatever the codes are."""
        (bits, least), zero = self.field, only_value(self.zeros)
        zeros = self.zeros.read(cells) if zero is None else np.float32(zero)
        scales = _widened(self.scales)(cells)
        offsets = _widened(self.offsets)(cells) if self.offsets else np.float32(0)
        low, high = ((code - zeros) * scales + offsets for code in (least, least + 2**bits - 1))
        return np.asarray(np.maximum(np.abs(low), np.abs(high)))

    @cached_property
    def field(self) -> Field:
        return self.given_field or _field_of(self.codes)

    @cached_property
    def has_zero_points(self) -> bool:
        """Other than the middle of the codes' range."""
        bits, least = self.field
        return only_value(self.zeros) != least + 2 ** (bits - 1)

    @cached_property
    def is_unscaled(self) -> bool:
        """As the weights of an integer layer are."""
        return not self.offsets and only_value(self.scales) == 1


def _widened(grid: Node) -> Callable[[Box], Array]:
    return lambda cells: grid.read(cells).astype(np.float32, copy=False)


@remembered
def _field_of(codes: Node) -> Field:
    is_signed = codes.dtype == "int8"
    for piece in codes.pieces():
        if piece.min() < -8 or piece.max() > (7 if is_signed else 15):
            return 8, -128 * is_signed
    return 4, -8 * is_signed


@remembered
def only_value(node: Node) -> float | None:
    """None if a constant's elements differ."""
    corner = node.read(tuple(slice(0, min(extent, 2)) for extent in node.shape))
    first = corner.flat[0]
    is_same = (corner == first).all() and all((p == first).all() for p in node.pieces())
    return float(first) if is_same else None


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
