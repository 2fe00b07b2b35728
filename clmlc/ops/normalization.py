"""Normalisation layers."""

from collections.abc import Sequence

import numpy as np
from attrs import field, frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.errors import ModelError
from clmlc.expr import Expr
from clmlc.graph import Array, Index, Node, Operand, Shape, TensorType, elementwise
from clmlc.graph.type_rules import check, normalize_axis
from clmlc.graph.types import replace_at
from clmlc.ops.cast_and_select import cast
from clmlc.ops.movement import reshape
from clmlc.ops.reduction import Combine, RowOp, Summary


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

    def summarise(self, combine: Combine[Expr], count: Expr, x: TensorType) -> Summary:
        """The mean, and the sum of the squares around it."""
        mean = expr.const(0, "float32")
        if not self.centre:
            return mean, combine("sum", "v", lambda value, _: value * value)
        # Two passes: the mean of the squares less the squared mean would cancel.
        mean = combine("sum", "m", lambda value, _: value) / expr.cast(count, "float32")
        return mean, combine("sum", "v", lambda value, _: (value - mean) * (value - mean))

    def merge(self, combine: Combine[Summary], count: int) -> Summary:
        if not self.centre:
            return expr.const(0, "float32"), combine("sum", "v", lambda part, _: part[1])
        mean = combine("sum", "m", lambda part, n: part[0] * expr.cast(n, "float32")) / count

        def squares(part: Summary, size: Expr) -> Expr:
            return part[1] + (part[0] - mean) * (part[0] - mean) * expr.cast(size, "float32")

        return mean, combine("sum", "v", squares)

    def conclude(self, summary: Summary, count: int, x: Operand, index: Index) -> Expr:
        mean, squares = summary
        centred = x[index] - mean if self.centre else x[index]
        return centred * expr.call("rsqrt", squares / count + self.epsilon)

    def carries_axis(self, axis: int, source: TensorType, result: TensorType) -> int | None:
        return axis


@frozen(kw_only=True)
class GroupNormalize(Normalize):
    """Neighbouring channels share their statistics. `axes` are those of one channel's map."""

    channel_axis: int
    groups: int

    @property
    def name(self) -> str:
        return "group_norm"

    def reference(self, *arrays: Array) -> ArrayLike:
        shape, axis = arrays[0].shape, self.channel_axis
        grouped = arrays[0].reshape(*shape[:axis], self.groups, -1, *shape[axis + 1 :])
        axes = (axis + 1, *(a + (a > axis) for a in self.axes))
        return np.reshape(Normalize(axes, self.epsilon, self.centre).reference(grouped), shape)

    def pooled_rows(self, shape: Shape) -> int:
        return shape[self.channel_axis] // self.groups

    def pooled_row(self, index: Index, number: Expr, shape: Shape) -> Index:
        size = self.pooled_rows(shape)
        channel = index[self.channel_axis] // size * size + number
        return replace_at(index, [self.channel_axis], (channel,))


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
