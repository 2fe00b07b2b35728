"""Arithmetic, reductions and changes of shape. Several names here hide Python's built-ins."""

import itertools
from collections.abc import Callable, Sequence

from numpy.typing import ArrayLike, DTypeLike

from clmlc.errors import ModelError
from clmlc.graph import Node, as_nodes, elementwise
from clmlc.graph.type_rules import normalize_axis
from clmlc.ir.values import dtype_name
from clmlc.ops import cast_and_select, movement, reduction
from clmlc.ops import matmul as products

Axes = int | Sequence[int] | None


def _unary(name: str) -> Callable[[Node], Node]:
    def build(data: Node) -> Node:
        return elementwise(name, data)

    build.__name__ = build.__qualname__ = name
    return build


def _binary(name: str) -> Callable[[Node | ArrayLike, Node | ArrayLike], Node]:
    def build(lhs: Node | ArrayLike, rhs: Node | ArrayLike) -> Node:
        return elementwise(name, lhs, rhs)

    build.__name__ = build.__qualname__ = name
    return build


def _as_axes(axis: Axes) -> Sequence[int] | None:
    return axis if axis is None or isinstance(axis, Sequence) else [axis]


def _reduction(name: str) -> Callable[..., Node]:
    def build(data: Node, axis: Axes = None, keepdims: bool = False, exclude: bool = False) -> Node:
        axes = _as_axes(axis)
        if exclude and axes is not None:
            spared = {normalize_axis(a, data.type.rank) for a in axes}
            axes = [a for a in range(data.type.rank) if a not in spared]
        return reduction.reduce(name, data, axes, keepdims)

    build.__name__ = build.__qualname__ = name
    return build


def _arg_reduction(name: str) -> Callable[..., Node]:
    def build(
        data: Node, axis: int | None = None, keepdims: bool = False, select_last_index: bool = False
    ) -> Node:
        if axis is not None:
            return reduction.arg_reduce(name, data, axis, keepdims, select_last_index)
        found = build(movement.reshape(data, [-1]), 0, False, select_last_index)
        return movement.reshape(found, (1,) * data.type.rank) if keepdims else found

    build.__name__ = build.__qualname__ = f"arg{name}"
    return build


add, subtract, multiply, divide = map(_binary, ("add", "subtract", "multiply", "divide"))
power, maximum, minimum, equal = map(_binary, ("power", "maximum", "minimum", "equal"))
less, less_equal = map(_binary, ("less", "less_equal"))
greater, greater_equal = map(_binary, ("greater", "greater_equal"))
logical_and, logical_or = map(_binary, ("logical_and", "logical_or"))
negative, abs, sign, logical_not = map(_unary, ("negative", "abs", "sign", "logical_not"))
exp, log, sqrt, rsqrt, erf = map(_unary, ("exp", "log", "sqrt", "rsqrt", "erf"))
sin, cos, tanh, sigmoid = map(_unary, ("sin", "cos", "tanh", "sigmoid"))
floor, ceil, round = map(_unary, ("floor", "ceil", "round"))
sum, mean, prod, max, min = map(_reduction, ("sum", "mean", "prod", "max", "min"))
argmax, argmin = map(_arg_reduction, ("max", "min"))


def clip(a: Node, a_min: float, a_max: float) -> Node:
    if not a.type.is_float:
        return minimum(maximum(a, a_min), a_max)
    return elementwise("clip", a, parameters=(a_min, a_max))


def cast(data: Node, dtype: DTypeLike) -> Node:
    return cast_and_select.cast(data, dtype_name(dtype))


def where(condition: Node, x: Node | ArrayLike, y: Node | ArrayLike) -> Node:
    return cast_and_select.where(condition, x, y)


def matmul(lhs: Node, rhs: Node) -> Node:
    """NumPy's `@`."""
    return products.matmul(*as_nodes(lhs, rhs))


def reshape(data: Node, newshape: int | Sequence[int]) -> Node:
    """An extent of 0 keeps the operand's; one of -1 is inferred."""
    extents = newshape if isinstance(newshape, Sequence) else [newshape]
    kept = [data.shape[a] if n == 0 and a < data.type.rank else n for a, n in enumerate(extents)]
    return movement.reshape(data, kept)


def transpose(data: Node, axes: Sequence[int] | None = None) -> Node:
    return movement.transpose(data, axes)


def squeeze(data: Node, axis: Axes = None) -> Node:
    return movement.squeeze(data, _as_axes(axis))


def expand_dims(data: Node, axis: int, num_newaxis: int = 1) -> Node:
    first = normalize_axis(axis, data.type.rank + 1)
    return movement.unsqueeze(data, range(first, first + num_newaxis))


def broadcast_to(data: Node, shape: Sequence[int]) -> Node:
    return movement.broadcast_to(data, shape)


def concatenate(data: Sequence[Node], axis: int) -> Node:
    return movement.concatenate(as_nodes(*data), axis)


def split(data: Node, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Node]:
    extent = data.shape[normalize_axis(axis, data.type.rank)]
    if isinstance(indices_or_sections, Sequence):
        sizes = [b - a for a, b in itertools.pairwise([0, *indices_or_sections, extent])]
    else:
        sizes = [extent // indices_or_sections for _ in range(indices_or_sections)]
    return movement.split(data, sizes, axis)


def strided_slice(
    data: Node,
    begin: Sequence[int | None],
    end: Sequence[int | None],
    strides: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
) -> Node:
    steps = [1] * len(begin) if strides is None else strides
    chosen = range(len(begin)) if axes is None else axes
    if not len(begin) == len(end) == len(steps) == len(chosen):
        raise ModelError("strided_slice: begin, end, strides and axes differ in length.")
    return movement.slice_axes(data, dict(zip(chosen, map(slice, begin, end, steps), strict=True)))


def take(data: Node, indices: Node, axis: int | None = None) -> Node:
    source = movement.reshape(data, [-1]) if axis is None else data
    return movement.Take(normalize_axis(axis or 0, source.type.rank))(source, indices)
