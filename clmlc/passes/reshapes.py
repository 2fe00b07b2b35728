"""Removes reshapes and slices that only spell out another op."""

import math

import numpy as np
from attrs import evolve

from clmlc.graph import Elementwise, Node, constant
from clmlc.graph.patterns import split_constant
from clmlc.graph.rewriting import UseCount
from clmlc.graph.types import replace_at
from clmlc.ops.movement import Concatenate, Reshape, Roll, Slice, any_index, depends, source_index
from clmlc.ops.normalization import GroupNormalize, Normalize
from clmlc.passes.matching import in_place_of

_LONGEST_CHAIN, _MOST_CHANNELS = 4, 2**14
_NEUTRAL = {"add": 0, "multiply": 1}


def unwrap_reshapes(node: Node, uses: UseCount) -> Node | None:
    """A norm or constants between a reshape and its inverse, as in a group norm.

    Without the reshapes, they keep their operand's layout and can fold into its weights.
    """
    if not isinstance(node.op, Reshape) or not node.type.size:
        return None
    chain, inner = list[Node](), node.args[0]
    while len(chain) < _LONGEST_CHAIN and uses(inner) == 1 and (before := _before(inner)):
        chain, inner = [inner, *chain], before
    if not chain or not isinstance(inner.op, Reshape) or inner.args[0].shape != node.shape:
        return None
    result = inner.args[0]
    for link in chain:
        if isinstance(link.op, Normalize):
            if not (norm := _group_norm(link.op, inner, node)):
                return None
            result = norm(result)
            continue
        table = next(arg for arg in link.args if arg.is_constant)
        if not (table.value == _NEUTRAL[link.op.name]).all():
            if not (reshaped := _in_shape_of(table, node)):
                return None
            result = link.op(result, reshaped)
    return in_place_of(result, node, inner.args[0])


def _before(node: Node) -> Node | None:
    if type(node.op) is Normalize:
        return node.args[0]
    is_affine = isinstance(node.op, Elementwise) and node.op.name in _NEUTRAL
    return parts[0] if is_affine and (parts := split_constant(node, node.op.name)) else None


def _varying_axes(closing: Node, inner_axes: list[int]) -> list[int]:
    """The axes of a reshape's result that move an element along some axes of its operand."""
    index = any_index(closing.shape)
    inner = source_index(closing, index)
    return [a for a, own in enumerate(index) if depends([inner[n] for n in inner_axes], own)]


def _in_shape_of(table: Node, closing: Node) -> Node | None:
    """A constant that broadcasts to a reshape's operand, for its result. None if it would grow."""
    if table.is_literal:
        return constant(table.value.reshape(()))
    values = np.broadcast_to(table.value, inner := closing.args[0].shape)
    own = (1,) * (len(inner) - table.type.rank) + table.shape
    axes = _varying_axes(closing, [axis for axis, extent in enumerate(own) if extent > 1])
    if len(axes) > 1 or any(closing.shape[a] > max(table.type.size, _MOST_CHANNELS) for a in axes):
        return None
    grid = np.indices([n if a in axes else 1 for a, n in enumerate(closing.shape)], sparse=True)
    places = np.unravel_index(np.ravel_multi_index(grid, closing.shape), inner)
    return evolve(constant(values[places]), name=table.name, origins=table.origins)


def _group_norm(norm: Normalize, opening: Node, closing: Node) -> Normalize | None:
    """If each row of the reshaped tensor is a run of whole channels."""
    shape, length = closing.shape, norm.row_length(opening.shape)
    kept = [axis for axis in range(opening.type.rank) if axis not in norm.axes]
    outer = _varying_axes(closing, kept)
    axes = tuple(axis for axis in range(len(shape)) if axis not in outer)
    size, rest = divmod(length, math.prod(shape[axis] for axis in axes))
    if rest or not axes:
        return None
    if size == 1:
        return evolve(norm, axes=axes)
    for axis in (axis for axis in outer if shape[axis] % size == 0):
        groups = shape[axis] // size
        group, member = any_index((groups, size))
        others = any_index((1, 1, *shape))[2:]
        inner = source_index(closing, replace_at(others, [axis], (group * size + member,)))
        if not depends([inner[n] for n in kept], member):
            return GroupNormalize(axes, norm.epsilon, norm.centre, channel_axis=axis, groups=groups)
    return None


def as_roll(node: Node, uses: UseCount) -> Node | None:
    """The end of a tensor, then its start."""
    if not isinstance(node.op, Concatenate) or len(node.args) != 2:
        return None
    (end, start), axis = node.args, node.op.axis
    if not (isinstance(end.op, Slice) and isinstance(start.op, Slice) and end.args == start.args):
        return None
    (x,), cut = end.args, start.shape[axis]
    whole = tuple(map(range, x.shape))
    wanted = [(*whole[:axis], kept, *whole[axis + 1 :]) for kept in (whole[axis][cut:], range(cut))]
    if [end.op.ranges, start.op.ranges] != wanted:
        return None
    return in_place_of(Roll(axis, end.shape[axis])(x), node, x)
