"""Between floats and the integers that stand for them. Scales and zero points broadcast."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.expr import Expr
from clmlc.graph import Array, Index, Node, Op, Operand, Pointwise, Shape, TensorType, elementwise
from clmlc.graph.quantized import grid_of
from clmlc.graph.type_rules import broadcast_shape, check, common_dtype
from clmlc.ops.cast_and_select import BitCast, where

_QUANTIZED = ("int8", "uint8", "int16", "uint16")
_BFLOAT16_BITS = 0xFFFF0000


@frozen
class Quantize(Pointwise):
    """Rounds half to even, and saturates."""

    name = "quantize"

    def infer(self, *types: TensorType) -> TensorType:
        dtype = types[2].dtype
        check(self, types[0].is_float and types[1].is_float, "the data and scale must be floats")
        check(self, dtype in _QUANTIZED, f"{dtype} is not supported; quantise to integers")
        return TensorType(broadcast_shape(self, *(type.shape for type in types)), dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        x, scale, zero_point = arrays
        limits = np.iinfo(zero_point.dtype)
        return np.fmin(np.fmax(np.rint(x / scale) + zero_point, limits.min), limits.max)

    def compute(self, *values: Expr) -> Expr:
        x, scale, zero_point = values
        limits = np.iinfo(zero_point.dtype)
        low, high = (expr.const(limit, "float32") for limit in (limits.min, limits.max))
        steps = expr.call("rint", x / scale) + expr.cast(zero_point, "float32")
        return expr.cast(expr.call("fmin", expr.call("fmax", steps, low), high), zero_point.dtype)


@frozen
class Dequantize(Pointwise):
    name = "dequantize"

    def infer(self, *types: TensorType) -> TensorType:
        common_dtype(self, types[::2])
        check(self, types[1].is_float, "the scale must be a float")
        return TensorType(broadcast_shape(self, *(type.shape for type in types)), types[1].dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        x, scale, zero_point = arrays
        return (x.astype(np.float32) - zero_point.astype(np.float32)) * scale

    def compute(self, *values: Expr) -> Expr:
        x, scale, zero_point = values
        return (expr.cast(x, "float32") - expr.cast(zero_point, "float32")) * scale


@frozen
class DequantizeBlocks(Op):
    """A scale and a zero point serve so many elements along each axis, or fewer at its end."""

    name = "dequantize"
    blocks: Shape

    def infer(self, *types: TensorType) -> TensorType:
        x, scale, zero_point = types
        fits = len(self.blocks) == x.rank and min(self.blocks, default=1) > 0
        check(self, fits, f"a tensor of the shape {x.shape} has no blocks of {self.blocks}")
        check(self, scale.is_float, "the scale must be a float")
        grid = grid_of(x.shape, self.blocks)
        for kind, shape in (("scales", scale.shape), ("zero points", zero_point.shape)):
            problem = f"{x.shape} in blocks of {self.blocks} takes {grid} {kind}, not {shape}"
            check(self, shape in (grid, ()), problem)
        return TensorType(x.shape, scale.dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        x, *parameters = arrays
        cells = np.ix_(
            *(np.arange(n) // size for n, size in zip(x.shape, self.blocks, strict=True))
        )
        return Dequantize().reference(x, *(p[cells] if p.ndim else p for p in parameters))

    def lower(self, index: Index, *operands: Operand) -> Expr:
        x, *parameters = operands
        cell = tuple(i // size for i, size in zip(index, self.blocks, strict=True))
        return Dequantize().compute(x[index], *(p[cell[: p.rank]] for p in parameters))


def quantize(x: Node, scale: Node, zero_point: Node) -> Node:
    """The result has the zero point's dtype."""
    return Quantize()(x, scale, zero_point)


def dequantize(x: Node, scale: Node, zero_point: Node) -> Node:
    """The result has the scale's dtype."""
    return Dequantize()(x, scale, zero_point)


def dequantize_blocks(x: Node, scale: Node, zero_point: Node, blocks: Sequence[int]) -> Node:
    """The scales and the zero points, which may be floats, are one for each block, or scalars."""
    return DequantizeBlocks(tuple(blocks))(x, scale, zero_point)


def to_bfloat16(x: Node) -> Node:
    """The nearest value that it can hold, still as a float32."""
    bits = BitCast("uint32")(x)
    is_odd = elementwise("bitwise_and", elementwise("right_shift", bits, 16), 1)
    rounded = elementwise("bitwise_and", bits + is_odd + 0x7FFF, _BFLOAT16_BITS)
    return where(elementwise("isnan", x), x, BitCast("float32")(rounded))


def rounds_to_bfloat16(node: Node) -> bool:
    """Whether it is the step of `to_bfloat16` that drops the low bits."""
    masks = (arg.value.item() for arg in node.args if arg.is_literal)
    return node.op.name == "bitwise_and" and _BFLOAT16_BITS in masks
