"""Quantised tensors live as floats that lie on their grid, so they take the float kernels."""

import numpy as np

from clmlc.frontends.tflite.records import Quantization, Tensor
from clmlc.graph import Array, Node
from clmlc.ops.elementwise import cast, elementwise

_LARGEST_FLOAT_IN_INT32 = 2**31 - 128


def working_dtype(tensor: Tensor) -> str:
    return "float32" if tensor.quantization else tensor.dtype


def to_real(stored: Node, grid: Quantization | None) -> Node:
    if grid is None:
        return stored
    scale, zero_point = _parameters(grid, stored)
    return (cast(stored, "float32") - zero_point) * scale


def to_stored(real: Node, grid: Quantization | None) -> Node:
    if grid is None:
        return real
    return cast(_steps(real, grid) + _parameters(grid, real)[1], grid.dtype)


def snap(real: Node, grid: Quantization) -> Node:
    """The nearest value that the integer type can hold."""
    return _steps(real, grid) * _parameters(grid, real)[0]


def _steps(real: Node, grid: Quantization) -> Node:
    scale, zero_point = _parameters(grid, real)
    limits = np.iinfo(grid.dtype)
    low, high = limits.min - zero_point, min(limits.max, _LARGEST_FLOAT_IN_INT32) - zero_point
    steps = elementwise("round", real / scale)
    if zero_point.size == 1:
        return elementwise("clip", steps, parameters=(low.item(), high.item()))
    return elementwise("minimum", elementwise("maximum", steps, low), high)


def _parameters(grid: Quantization, x: Node) -> tuple[Array, Array]:
    shape = () if len(grid.scales) == 1 else (-1, *(1,) * (x.type.rank - grid.axis - 1))
    return np.reshape(grid.scales, shape), np.array(grid.zero_points, float).reshape(shape)
