"""Splits each weight that is too large for one allocation, or for the image that it would be.

A product, a convolution or a look-up runs once for each part. Any other op reads the parts through
a concatenation, which must then fuse into its kernel.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence

from attrs import evolve, frozen

from clmlc.graph import Function, Node, Pointwise, elementwise
from clmlc.graph.rewriting import UseCount, rewrite
from clmlc.graph.verifier import MOST_ELEMENTS
from clmlc.ops.attention import Attention
from clmlc.ops.cast_and_select import where
from clmlc.ops.convolution import Filter
from clmlc.ops.derived import derived
from clmlc.ops.gather import Position
from clmlc.ops.matmul import MatMul
from clmlc.ops.movement import Take, concatenate, reshape, slice_axes
from clmlc.passes.precision import storage_types
from clmlc.passes.simplify import decompose
from clmlc.storage.placement import Placement
from clmlc.storage.tensors import stays_half
from clmlc.storage.words import PackedWeight, packed_operand
from clmlc.target import Target

_MOST_IMAGES, _FEWEST_FOR_IMAGES = 16, 2**12
"""A weight that would take more images, or has fewer elements, is better off in a buffer."""

_Parts = Sequence[tuple[slice, Node]]


@frozen
class _Way:
    """To cut a weight along an axis, at multiples of `step`, and to make its user of the parts."""

    axis: int
    step: int
    join: Callable[[_Parts], Node]


def split_weights(
    function: Function, target: Target, precision: str, pins: Collection[str]
) -> Function:
    # A part may be stored in another type than the whole would be, or need a cut on another axis.
    while any(_cuts(node, target, {}) for node in function.nodes()):
        dtypes = _storage(function, target, precision, pins)
        if not any(_cuts(node, target, dtypes) for node in function.nodes()):
            break
        function = decompose(_split(function, target, dtypes), target.max_arguments)
    return function


def _storage(
    function: Function, target: Target, precision: str, pins: Collection[str]
) -> Mapping[Node, str]:
    if precision == "float32":
        return {node: "float16" for node in function.nodes() if stays_half(node, target)}
    # A pin holds for all that its kernel reads, and there are no kernels yet.
    return {} if pins else storage_types(function, precision)


def _split(function: Function, target: Target, dtypes: Mapping[Node, str]) -> Function:
    @functools.cache
    def parts_of(weight: Node, axis: int, length: int) -> _Parts:
        """Layers that share a weight go on sharing it."""
        extent, parts = weight.shape[axis], []
        for number, start in enumerate(range(0, extent, length)):
            cut = slice(start, min(start + length, extent))
            part, name = derived(slice_axes(weight, {axis: cut})), f"{weight.name}/part{number}"
            parts.append((cut, evolve(part, name=name, origins=weight.origins)))
        return parts

    def split(node: Node, uses: UseCount) -> Node | None:
        if (cuts := _cuts(node, target, dtypes)) is None:
            return None
        weight, way, length = cuts
        return way.join(parts_of(weight, way.axis, length))

    return rewrite(function, split)


def _cuts(user: Node, target: Target, dtypes: Mapping[Node, str]) -> tuple[Node, _Way, int] | None:
    """A weight of the node's that needs splitting, how, and the length of a part."""
    for position, weight in enumerate(user.args):
        if not weight.is_constant or weight.is_literal:
            continue
        if packed := packed_operand(user, position, target):
            if cut := _of_packed(user, position, packed, target):
                return weight, *cut
            continue
        whole = _placement(user, position, dtypes.get(weight, weight.dtype))
        if weight.type.size >= _FEWEST_FOR_IMAGES and _would_be_image(user, position, target):
            if _fits_image(whole, target):
                continue
            for way in _ways(user, position):
                for length in (_length(whole, way, n) for n in range(2, _MOST_IMAGES + 1)):
                    if _fits_image(_part(whole, way, length), target):
                        return weight, way, length
        if not _fits(whole, target):
            return weight, *_within_allocation(user, position, whole, _ways(user, position), target)
    return None


def _of_packed(
    user: Node, position: int, packed: PackedWeight, target: Target
) -> tuple[_Way, int] | None:
    """Between words and blocks, and first between outputs: a tied table then has the same parts."""
    whole = Placement(user.args[position].shape, "uint8")
    largest = max(placement.nbytes for placement in packed.placements().values())
    room = evolve(target, max_allocation=target.max_allocation * whole.nbytes // largest)
    if _fits(whole, room):
        return None
    steps = [block if block < n else 1 for block, n in zip(packed.blocks, whole.shape, strict=True)]
    steps[packed.axis] = math.lcm(steps[packed.axis], packed.per_word)
    steps[packed.lane_axis] = 4
    ways = sorted(_ways(user, position), key=lambda way: way.axis != packed.lane_axis)
    ways = [evolve(way, step=math.lcm(way.step, steps[way.axis])) for way in ways]
    return _within_allocation(user, position, whole, ways, room)


def _within_allocation(
    user: Node, position: int, whole: Placement, ways: Sequence[_Way], target: Target
) -> tuple[_Way, int]:
    ways = [way for way in ways if whole.shape[way.axis] > way.step]
    ways = ways or [_joined(user, position)]
    for way in ways:
        if _fits(_part(whole, way, way.step), target):
            counts = itertools.count(max(whole.nbytes // target.max_allocation, 2))
            lengths = (_length(whole, way, count) for count in counts)
            return way, next(n for n in lengths if _fits(_part(whole, way, n), target))
    way = min(ways, key=lambda way: whole.shape[way.axis] // way.step)
    return way, way.step


def _length(whole: Placement, way: _Way, count: int) -> int:
    """Of all but the last of at most so many parts."""
    return -(-whole.shape[way.axis] // (count * way.step)) * way.step


def _part(whole: Placement, way: _Way, length: int) -> Placement:
    axis, shape = way.axis, whole.shape
    return evolve(whole, shape=(*shape[:axis], min(length, shape[axis]), *shape[axis + 1 :]))


def _placement(user: Node, position: int, dtype: str) -> Placement:
    """In a buffer, with the most padding that the user's kernel may ask for."""
    shape, axis = user.args[position].shape, None
    if position == 1 and isinstance(user.op, MatMul | Filter):
        axis = 0 if isinstance(user.op, Filter) else len(shape) - 1
    elif isinstance(user.op, Pointwise):
        axes = (a for a, extent in enumerate(shape) if extent > 1)
        axis = max(axes, key=lambda a: -shape[a] % 4 / shape[a], default=None)
    return Placement(shape, dtype, axis)


def _would_be_image(user: Node, position: int, target: Target) -> bool:
    if not (target.textures and position == 1 and user.type.is_float):
        return False
    if isinstance(user.op, MatMul):
        # The weights of one row are read once, from a buffer.
        is_batched = math.prod(user.args[1].shape[:-2]) > 1
        return (user.shape[-2] if is_batched else math.prod(user.shape[:-1])) > 1
    return isinstance(user.op, Filter)


def _fits(placement: Placement, target: Target) -> bool:
    return placement.nbytes <= target.max_allocation and placement.elements <= MOST_ELEMENTS


def _fits_image(placement: Placement, target: Target) -> bool:
    image, _ = placement.as_texture(target.texture_spatial_limit)
    return image.is_image and _fits(image, target)


def _ways(user: Node, position: int) -> list[_Way]:
    """Those that need no sum come first."""
    if isinstance(user.op, MatMul):
        return _of_product(user, position)
    if isinstance(user.op, Attention) and position == 1:
        # The softmax needs all of the keys.
        return _of_product(user, position)[:-1]
    if isinstance(user.op, Filter) and position == 1:
        return _of_filter(user, user.op)
    if isinstance(user.op, Take) and position == 0:
        return _of_look_up(user, user.op)
    return []


def _of_product(product: Node, position: int) -> list[_Way]:
    other, rank = product.args[1 - position], product.args[position].type.rank
    kept, summed = (-1, -2) if position else (-2, -1)

    def times(part: Node, axis: int | None, cut: slice) -> Node:
        """`axis` is the other operand's that goes with the cut, counted from the end."""
        rest = other
        if axis and -axis <= other.type.rank and other.shape[axis] > 1:
            rest = slice_axes(other, {axis: cut})
        return product.op(rest, part) if position else product.op(part, rest)

    def side_by_side(axis: int, parts: _Parts) -> Node:
        shared = None if axis == kept else axis
        return concatenate([times(part, shared, cut) for cut, part in parts], axis)

    return [
        _Way(rank + kept, 4, functools.partial(side_by_side, kept)),
        *(_Way(a, 1, functools.partial(side_by_side, a - rank)) for a in range(rank - 2)),
        _Way(rank + summed, 4, lambda parts: _sum([times(p, kept, cut) for cut, p in parts])),
    ]


def _of_filter(layer: Node, op: Filter) -> list[_Way]:
    data, (outputs, inputs) = layer.args[0], layer.args[1].shape[:2]
    axis, in_group = op.channel_axis, outputs // op.groups

    def of_groups(cut: slice, part: Node) -> Node:
        channels = slice(cut.start // in_group * inputs, cut.stop // in_group * inputs)
        groups = part.shape[0] // in_group
        return evolve(op, groups=groups)(slice_axes(data, {axis: channels}), part)

    if op.groups > 1:
        steps = (math.lcm(in_group, 4), in_group)
        return [
            _Way(0, step, lambda parts: concatenate([of_groups(*part) for part in parts], axis))
            for step in steps
        ]
    return [
        _Way(0, 4, lambda parts: concatenate([op(data, part) for _, part in parts], axis)),
        _Way(1, 4, lambda parts: _sum([op(slice_axes(data, {axis: c}), p) for c, p in parts])),
    ]


def _of_look_up(look_up: Node, op: Take) -> list[_Way]:
    table, indices = look_up.args

    def side_by_side(axis: int, parts: _Parts) -> Node:
        moved = axis + (indices.type.rank - 1) * (axis > op.axis)
        return concatenate([op(part, indices) for _, part in parts], moved)

    def from_the_part_that_has_it(parts: _Parts) -> Node:
        positions = Position(table.shape[op.axis])(indices)
        spread = reshape(positions, (*indices.shape, *(1,) * (table.type.rank - op.axis - 1)))
        result = op(parts[0][1], positions)
        for cut, part in parts[1:]:
            is_past = elementwise("greater_equal", spread, cut.start)
            result = where(is_past, op(part, positions - cut.start), result)
        return result

    others = (axis for axis in range(table.type.rank) if axis != op.axis)
    ways = [_Way(axis, 4, functools.partial(side_by_side, axis)) for axis in others]
    if op.axis == table.type.rank - 1 > 0:
        # Columns are cut as a product's are, which may have the same matrix.
        return [_Way(op.axis, 4, from_the_part_that_has_it), *ways]
    return [*ways, _Way(op.axis, 1, from_the_part_that_has_it)]


def _joined(user: Node, position: int) -> _Way:
    weight = user.args[position]
    axis = weight.shape.index(max(weight.shape))

    def join(parts: _Parts) -> Node:
        whole = evolve(concatenate([part for _, part in parts], axis), name=weight.name)
        return user.op(*(whole if arg is weight else arg for arg in user.args))

    return _Way(axis, 1, join)


def _sum(terms: Sequence[Node]) -> Node:
    return functools.reduce(operator.add, terms)
