"""Normalisation layers."""

import math
from collections.abc import Sequence

import numpy as np
from attrs import field, frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.errors import ModelError
from clmlc.expr import Expr
from clmlc.graph import Array, Index, Node, Operand, TensorType, elementwise
from clmlc.graph.type_rules import check, normalize_axis
from clmlc.graph.types import replace_at
from clmlc.ops.cast_and_select import cast
from clmlc.ops.movement import reshape
from clmlc.ops.reduction import RowOp


@frozen
class Normalize(RowOp):
    """Layer norm, or RMS norm if it does not centre. Scale and bias are ops of their own."""

    axes: tuple[int, ...]
    epsilon: float
    centre: bool = field(default=True, repr=False)

    @property
    def name(self) -> str:
        return "layer_norm" if self.centre else "rms_norm"

    def infer(self, *types: TensorType) -> TensorType:
        check(self, types[0].is_float, "the operand must be a float tensor")
        return types[0]

    def reference(self, *arrays: Array) -> ArrayLike:
        x = arrays[0].astype(np.float64)
        x = x - x.mean(self.axes, keepdims=True) if self.centre else x
        return x / np.sqrt((x * x).mean(self.axes, keepdims=True) + self.epsilon)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        (x,) = operands
        extents = [x.shape[axis] for axis in self.axes]
        count = math.prod(extents)

        def element(position: Index) -> Expr:
            return x[replace_at(index, self.axes, expr.unravel(position[0], extents))]

        # Two passes: the mean of the squares less the squared mean would cancel.
        mean = expr.reduce("sum", "m", [count], element) / count if self.centre else 0.0
        squares = expr.reduce("sum", "v", [count], lambda r: (d := element(r) - mean) * d)
        return (x[index] - mean) * expr.call("rsqrt", squares / count + self.epsilon)

    def row_axes(self, *types: TensorType) -> tuple[int, ...]:
        return self.axes

    def carries_axis(self, axis: int, source: TensorType, result: TensorType) -> int | None:
        return None if axis in self.axes else axis


def normalize(x: Node, axes: Sequence[int], epsilon: float, centre: bool = True) -> Node:
    chosen = sorted({normalize_axis(axis, x.type.rank) for axis in axes})
    return Normalize(tuple(chosen), float(epsilon), centre)(x)


def along_axis(vector: Node, data: Node, axis: int) -> Node:
    """A vector, shaped to broadcast along one axis of `data`."""
    axis = normalize_axis(axis, data.type.rank)
    if vector.shape != (data.shape[axis],):
        raise ModelError(
            f"Axis {axis} of {data.shape} needs a vector of {data.shape[axis]} values, "
            f"not one of shape {vector.shape}."
        )
    return reshape(vector, (*vector.shape, *(1,) * (data.type.rank - axis - 1)))


def batch_norm(
    data: Node, scale: Node, bias: Node, mean: Node, variance: Node, axis: int, epsilon: float
) -> Node:
    """A multiply and an add, which fold into a convolution before them."""
    scale, bias, mean, variance = (cast(x, "float32") for x in (scale, bias, mean, variance))
    factor = scale / elementwise("sqrt", variance + epsilon)
    factor, shift = (
        along_axis(cast(x, data.dtype), data, axis) for x in (factor, bias - mean * factor)
    )
    return data * factor + shift
