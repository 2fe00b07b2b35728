"""Quantised tensors live as floats that lie on their grid, so they take the float kernels.

Weights are spelled with the op `dequantize`, which folding keeps as integers and scales.
"""

from collections.abc import Callable, Iterable
from fractions import Fraction

import numpy as np

from clmlc.frontends.tflite.model import COMPLEX, Blocks, Quantization, Tensor
from clmlc.graph import Array, Node, constant, elementwise
from clmlc.graph.quantized import CODE_TYPES
from clmlc.ops.cast_and_select import cast
from clmlc.ops.movement import broadcast_to, reshape
from clmlc.ops.quantization import dequantize, dequantize_blocks

_LARGEST_FLOAT_IN_INT32 = 2**31 - 128
# Float rounding must not decide a tie, so a value this close to one counts as one.
_TIE_IN_STEPS = 2**-12
_TIE_IN_PROPORTION = 2**-21
_GREATEST_DENOMINATOR = 64


def working_dtype(tensor: Tensor) -> str:
    return "float32" if tensor.is_quantised or tensor.dtype == COMPLEX else tensor.dtype


def to_real(stored: Node, grid: Quantization | None) -> Node:
    if grid is None:
        return stored
    scale, zero_point = _parameters(grid, stored)
    return (cast(stored, "float32") - zero_point) * scale


def to_weight(stored: Node, grid: Quantization | None) -> Node:
    """`to_real`, for integers that are known at compile time."""
    if grid is None or stored.dtype != grid.dtype or grid.dtype not in CODE_TYPES:
        return to_real(stored, grid)
    scale, zero_point = _parameters(grid, stored)
    return dequantize(stored, constant(scale, "float32"), constant(zero_point.astype(grid.dtype)))


def from_blocks(stored: Node, blocks: Blocks) -> Node:
    def numbers(tensor: Tensor | None) -> Node:
        if tensor is None or tensor.value is None:
            return constant(0, "float32")
        return reshape(cast(constant(tensor.value), "float32"), tensor.shape)

    parameters = numbers(blocks.scales), numbers(blocks.zero_points)
    counts = np.broadcast_shapes(*(x.shape for x in parameters))
    sides = zip(blocks.sizes, counts, stored.shape, strict=True)
    sizes = tuple(size if count > 1 else extent for size, count, extent in sides)
    scales, zeros = (broadcast_to(x, counts) if x.shape else x for x in parameters)
    return dequantize_blocks(stored, scales, zeros, sizes)


def to_stored(real: Node, grid: Quantization | None, ties_up: bool = False) -> Node:
    if grid is None:
        return real
    return cast(_steps(real, grid, ties_up) + _parameters(grid, real)[1], grid.dtype)


def snap(real: Node, grid: Quantization, ties_up: bool, is_weight: bool = False) -> Node:
    """The nearest value that the integer type can hold."""
    if is_weight and grid.dtype in CODE_TYPES:
        return to_weight(to_stored(real, grid, ties_up), grid)
    return _steps(real, grid, ties_up) * _parameters(grid, real)[0]


def gives_ties(sources: Iterable[Quantization], grid: Quantization) -> bool:
    """Only scales in simple ratios do. Elsewhere, a value close to a tie is not one."""
    ratios = [Fraction(source.scales[0]) / Fraction(grid.scales[0]) for source in sources]
    gaps = (abs(ratio.limit_denominator(_GREATEST_DENOMINATOR) - ratio) for ratio in ratios)
    return bool(ratios) and max(gaps) < _TIE_IN_PROPORTION * max(ratios)


def averaged(average: Callable[[Node], Node], x: Node) -> Node:
    """An average of integers rounds its ties away from zero, in all of LiteRT's kernels."""
    if x.type.is_float:
        return average(x)
    mean = average(cast(x, "float32"))
    pushed = mean * (1 + _TIE_IN_PROPORTION) + elementwise("sign", mean) * 0.5
    return cast(elementwise("trunc", pushed), x.dtype)


def _steps(real: Node, grid: Quantization, ties_up: bool) -> Node:
    (scale, zero_point), (least, greatest) = _parameters(grid, real), grid.limits
    low, high = least - zero_point, min(greatest, _LARGEST_FLOAT_IN_INT32) - zero_point
    if ties_up:
        steps = elementwise("floor", real / scale + (0.5 + _TIE_IN_STEPS))
    else:
        steps = elementwise("round", real / scale)
    if zero_point.size == 1:
        return elementwise("clip", steps, parameters=(low.item(), high.item()))
    return elementwise("minimum", elementwise("maximum", steps, low), high)


def _parameters(grid: Quantization, x: Node) -> tuple[Array, Array]:
    shape = () if len(grid.scales) == 1 else (-1, *(1,) * (x.type.rank - grid.axis - 1))
    return np.reshape(grid.scales, shape), np.array(grid.zero_points, float).reshape(shape)
