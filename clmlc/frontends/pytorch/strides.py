"""Converters for ops that step through a tensor. Kernels compute the positions: no table does."""

import math
from collections.abc import Sequence

import numpy as np
from attrs import evolve

from clmlc.errors import ModelError
from clmlc.frontends.pytorch.registry import TorchNode, converts
from clmlc.graph import Array, Node, Shape, TensorType, constant
from clmlc.graph.interpreter import check_table_size
from clmlc.ops import gather, movement, scatter
from clmlc.ops.cast_and_select import where
from clmlc.ops.movement import broadcast_to, pad_axis, reshape, slice_axes, transpose

_OUTSIDE = "It reads memory outside its operand."


def _replace(x: Node, axis: int, places: range, source: Node) -> Node:
    axis %= x.type.rank
    if not places:
        return x
    if places.step == 1 or len(places) == 1:
        before, after = (
            slice_axes(x, {axis: s}) for s in (slice(places[0]), slice(places[-1] + 1, None))
        )
        return movement.concatenate([before, source, after], axis)

    def spread(values: Node) -> Node:
        rows = pad_axis(movement.unsqueeze(values, [axis + 1]), axis + 1, (0, places.step - 1))
        length = len(places) * places.step
        row = reshape(rows, (*values.shape[:axis], length, *values.shape[axis + 1 :]))
        return pad_axis(row, axis, (places.start, x.shape[axis] - places.start - length))

    shape = [len(places) if n == axis else 1 for n in range(x.type.rank)]
    return where(spread(broadcast_to(constant(True), shape)), spread(source), x)


@converts("slice_scatter")
def _slice_scatter(node: TorchNode) -> Node:
    places = range(node.shape[node["dim"]])[node["start"] : node["end"] : node["step"]]
    return _replace(node[0], node["dim"], places, node.promoted("src"))


@converts("select_scatter")
def _select_scatter(node: TorchNode) -> Node:
    axis = node["dim"]
    place = range(node.shape[axis])[node["index"]]
    source = movement.unsqueeze(node.promoted("src"), [axis])
    return _replace(node[0], axis, range(place, place + 1), source)


@converts("diagonal", "diagonal_scatter")
def _diagonal(node: TorchNode) -> Node:
    x, axes = node[0], [node[name] % node[0].type.rank for name in ("dim1", "dim2")]
    order = [*(axis for axis in range(x.type.rank) if axis not in axes), *axes]
    matrices = transpose(x, order)
    *batch, rows, columns = matrices.shape
    row, column = max(-node["offset"], 0), max(node["offset"], 0)
    start, count = row * columns + column, max(min(rows - row, columns - column), 0)
    cut = slice(start, start + count * (columns + 1), columns + 1)
    flat = reshape(matrices, (*batch, rows * columns))
    if node.name == "diagonal":
        return slice_axes(flat, {-1: cut})
    written = _replace(flat, -1, range(rows * columns)[cut], node.promoted("src"))
    return transpose(reshape(written, matrices.shape), np.argsort(order).tolist())


def _positions(shape: Shape, strides: Sequence[int], offset: int) -> Node:
    steps = (gather.iota(shape, n) * stride for n, stride in enumerate(strides) if shape[n] > 1)
    return broadcast_to(sum(steps, constant(offset, "int32")), shape)


@converts("unfold")
def _unfold(node: TorchNode) -> Node:
    x = node[0] if node[0].shape else reshape(node[0], [1])
    axis, size, step = node["dimension"] % x.type.rank, node["size"], node["step"]
    count = (x.shape[axis] - size) // step + 1
    windows = gather.take(x, _positions((count, size), (step, 1), 0), axis)
    return reshape(movement.move_axis(windows, axis + 1, -1), node.shape)


def _is_contiguous(shape: Shape, strides: Sequence[int]) -> bool:
    return all(shape[n] == 1 or step == math.prod(shape[n + 1 :]) for n, step in enumerate(strides))


@converts("as_strided")
def _as_strided(node: TorchNode) -> Node:
    """Finds the operand's element at each address of the view."""
    traced, strides = node.traced["self"], node["stride"]
    if not node.result.size:
        return broadcast_to(constant(0, node.result.dtype), node.shape)
    start = node.get("storage_offset", traced.storage_offset()) - traced.storage_offset()
    order = sorted(range(traced.ndim), key=traced.stride, reverse=True)
    repeats = {axis: slice(1) for axis in order if not traced.stride(axis)}
    x, held_strides = transpose(slice_axes(node[0], repeats), order), [*map(traced.stride, order)]
    flat = reshape(x, [x.type.size])
    if not _is_contiguous(x.shape, held_strides):
        return gather.take(flat, _search(x.shape, held_strides, node.shape, strides, start), 0)
    last = start + sum((n - 1) * stride for n, stride in zip(node.shape, strides, strict=True))
    if start < 0 or last >= x.type.size:
        raise ModelError(_OUTSIDE)
    if _is_contiguous(node.shape, strides):
        return reshape(slice_axes(flat, {0: slice(start, last + 1)}), node.shape)
    return gather.take(flat, _positions(node.shape, strides, start), 0)


@converts("as_strided_scatter")
def _as_strided_scatter(node: TorchNode) -> Node:
    """What `fill_diagonal_`, and any other write through `as_strided`, becomes."""
    x, source = node[0], node.promoted("src")
    numbers = _positions(x.shape, [math.prod(x.shape[n + 1 :]) for n in range(x.type.rank)], 0)
    arguments = {**node.arguments, "self": numbers}
    view = evolve(node, arguments=arguments, result=TensorType(source.shape, "int32"))
    places = reshape(_as_strided(view), (source.type.size, 1))
    flat, values = (reshape(tensor, [tensor.type.size]) for tensor in (x, source))
    return reshape(scatter.scatter_nd(flat, places, values, "none"), x.shape)


def _search(
    held_shape: Shape, held_strides: Sequence[int], shape: Shape, strides: Shape, start: int
) -> Node:
    """The exception: an operand with gaps or overlaps needs both sets of addresses, and sorted."""
    check_table_size(2 * (math.prod(held_shape) + math.prod(shape)))
    held, wanted = _addresses(held_shape, held_strides), _addresses(shape, strides) + start
    order = np.argsort(held)
    positions = order.take(np.searchsorted(held, wanted, sorter=order), mode="clip")
    if not np.array_equal(held[positions], wanted):
        raise ModelError(_OUTSIDE)
    return constant(positions.reshape(shape), "int32")


def _addresses(shape: Shape, strides: Sequence[int]) -> Array:
    steps = zip(np.indices(shape, sparse=True), strides, strict=True)
    return np.ravel(sum(index * stride for index, stride in steps))
