"""Normalisation layers."""

from clmlc.errors import ModelError
from clmlc.graph import Node
from clmlc.ops.checks import normalize_axis
from clmlc.ops.elementwise import cast, elementwise
from clmlc.ops.movement import reshape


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
