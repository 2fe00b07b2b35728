"""Converters for ops that make, copy, cut and join tensors."""

import numpy as np

from clmlc.errors import ModelError
from clmlc.frontends.pytorch.registry import TorchNode, as_dtype, converts
from clmlc.graph import Array, Node, Shape, constant
from clmlc.ops import gather, movement
from clmlc.ops.movement import broadcast_to, reshape, slice_axes

_PAD_MODES = {"constant": "constant", "reflection": "reflect", "replication": "edge"}


@converts("_to_copy", "alias", "clone", "detach", "lift_fresh_copy")
def _identity(node: TorchNode) -> Node:
    return node.promoted(0)


@converts("view", "_unsafe_view", "squeeze", "unsqueeze")
def _reshape(node: TorchNode) -> Node:
    if "dtype" in node.arguments and node["dtype"] != node.traced["self"].dtype:
        raise ModelError("A view as another dtype, which reinterprets bits, is not supported.")
    return reshape(node[0], node.shape)


@converts("permute")
def _permute(node: TorchNode) -> Node:
    return movement.transpose(node[0], node["dims"])


@converts("expand")
def _expand(node: TorchNode) -> Node:
    return broadcast_to(node[0], node.shape)


@converts("copy", "fill", "full", "full_like")
def _fill(node: TorchNode) -> Node:
    return broadcast_to(node.promoted(1), node.shape)


@converts("empty", "empty_like", "empty_permuted", "empty_strided")
def _empty(node: TorchNode) -> Node:
    return broadcast_to(constant(0, node.result.dtype), node.shape)


@converts("repeat")
def _repeat(node: TorchNode) -> Node:
    x, repeats = node[0], node["repeats"]
    return movement.tile(movement.unsqueeze(x, range(len(repeats) - x.type.rank)), repeats)


@converts("flip")
def _flip(node: TorchNode) -> Node:
    return movement.flip(node[0], node["dims"] if node.shape else [])


@converts("roll")
def _roll(node: TorchNode) -> Node:
    x = node[0] if node["dims"] else reshape(node[0], [node.result.size])
    for shift, axis in zip(node["shifts"], node["dims"] or [0], strict=True):
        tail = shift % max(x.shape[axis], 1)
        x = movement.concatenate(movement.split(x, [x.shape[axis] - tail, tail], axis)[::-1], axis)
    return reshape(x, node.shape)


@converts("cat")
def _concatenate(node: TorchNode) -> Node:
    # An empty vector may stand beside tensors of any rank.
    parts = [as_dtype(part, node.result.dtype) for part in node[0] if part.type.size]
    return movement.concatenate(parts, node["dim"]) if parts else _empty(node)


@converts("split_with_sizes")
def _split(node: TorchNode) -> list[Node]:
    return movement.split(node[0], node["split_sizes"], node["dim"])


@converts("slice")
def _slice(node: TorchNode) -> Node:
    return slice_axes(node[0], {node["dim"]: slice(node["start"], node["end"], node["step"])})


@converts("select")
def _select(node: TorchNode) -> Node:
    return movement.pick(node[0], node["dim"], node["index"])


@converts(
    "constant_pad_nd",
    *(f"{mode}_pad{n}d" for mode in ("reflection", "replication") for n in (1, 2, 3)),
)
def _pad(node: TorchNode) -> Node:
    x, mode = node[0], _PAD_MODES[node.name.partition("_")[0]]
    # The list starts at the last axis.
    pairs = list(zip(node[1][::2], node[1][1::2], strict=True))
    widths = np.array([(0, 0)] * (x.type.rank - len(pairs)) + pairs[::-1], int).reshape(-1, 2)
    fill = as_dtype(node.get("value", 0), x.dtype)
    # A border is copied from the whole tensor, and only then cropped.
    padded = movement.pad(x, widths.clip(min=0).tolist(), fill, mode)
    return movement.pad(padded, widths.clip(max=0).tolist(), fill)


@converts("triu", "tril")
def _triangle(node: TorchNode) -> Node:
    return gather.triangle(node[0], node["diagonal"], upper=node.name == "triu")


@converts("diagonal")
def _diagonal(node: TorchNode) -> Node:
    x, axes = node[0], [node[name] % node[0].type.rank for name in ("dim1", "dim2")]
    matrices = movement.transpose(x, [*(a for a in range(x.type.rank) if a not in axes), *axes])
    rows, columns = matrices.shape[-2:]
    positions = np.arange(rows * columns).reshape(rows, columns).diagonal(node["offset"])
    flat = reshape(matrices, (*matrices.shape[:-2], rows * columns))
    return gather.take(flat, constant(positions, "int32"), -1)


@converts("unfold")
def _unfold(node: TorchNode) -> Node:
    x = node[0] if node[0].shape else reshape(node[0], [1])
    axis, size = node["dimension"] % x.type.rank, node["size"]
    positions = np.arange(0, x.shape[axis] - size + 1, node["step"])[:, None] + np.arange(size)
    windows = gather.take(x, constant(positions, "int32"), axis)
    return reshape(movement.move_axis(windows, axis + 1, -1), node.shape)


@converts("as_strided")
def _as_strided(node: TorchNode) -> Node:
    """Finds the operand's element at each address of the view."""
    x, traced = node[0], node.traced["self"]
    held = _addresses(x.shape, traced.stride(), traced.storage_offset())
    offset = node.get("storage_offset", traced.storage_offset())
    wanted = _addresses(node.shape, node["stride"], offset)
    if np.array_equal(held, wanted):
        return reshape(x, node.shape)
    if not np.isin(wanted, held).all():
        raise ModelError("It reads memory outside its operand.")
    order = np.argsort(held)
    positions = order[np.searchsorted(held, wanted, sorter=order)].reshape(node.shape)
    return gather.take(reshape(x, [-1]), constant(positions, "int32"), 0)


def _addresses(shape: Shape, strides: Shape, offset: int) -> Array:
    steps = zip(np.indices(shape, sparse=True), strides, strict=True)
    return np.ravel(sum(index * stride for index, stride in steps) + offset)
