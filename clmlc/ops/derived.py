"""Constants that ops make of other constants. Those of lazy weights are lazy too."""

import math
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np
from attrs import evolve

from clmlc.graph import (
    Array,
    Constant,
    Input,
    Node,
    Pointwise,
    Shape,
    TensorType,
    constant,
    lazy,
    post_order,
)
from clmlc.graph.identity import identity_of
from clmlc.graph.interpreter import apply
from clmlc.graph.lazy import Borrowed, Box, Identity, Lazy, shape_of, with_side
from clmlc.graph.quantized import Quantized, quantized_of
from clmlc.ops.cast_and_select import Cast
from clmlc.ops.costs import check_affordable
from clmlc.ops.movement import Concatenate, Reshape, Slice, Take, Transpose
from clmlc.ops.quantized_folding import quantized_form

_MOST_STEPS = 64
"""A read repeats every step, even one that two operands share."""
_MOVES = (Concatenate, Reshape, Slice, Take, Transpose)


def borrowed(constants: Collection[Node]) -> dict[Node, Node]:
    """Lazy twins for the weights of a large model in memory, so that no copies of them pile up."""
    constants = [node for node in constants if not quantized_of(node)]
    held = [node for node in constants if not node.lazy]
    if len(held) == len(constants) and not lazy.is_large(sum(n.value.nbytes for n in held)):
        return {}
    weights = (node for node in held if lazy.is_worth_deferring(node.type.size))
    return {node: evolve(node, op=Constant(Borrowed(node.value))) for node in weights}


def derived(root: Node) -> Node:
    """The constant that an expression of constants comes to."""
    made: dict[Node, Node] = {}
    for node in post_order([root], lambda node: node.is_constant):
        made[node] = _fold_one(node.with_args(*(made.get(arg, arg) for arg in node.args)))
    return made.get(root, root)


def folded(value: Node) -> Node | None:
    """As a constant, which is lazy if its sources are. None if it depends on an input."""
    pending = post_order([value])
    if any(isinstance(node.op, Input) for node in pending):
        return None
    check_affordable(pending, ())
    return derived(value)


def _fold_one(node: Node) -> Node:
    if form := quantized_form(node):
        codes, scales, zeros = map(derived, (form.codes, form.scales, form.zeros))
        offsets = form.offsets and derived(form.offsets)
        return constant(
            Quantized(codes, scales, zeros, form.blocks, node.dtype, offsets, form.given_field)
        )
    source = next(filter(None, (arg.lazy for arg in node.args)), None)
    if source is None:
        return constant(apply(node, [arg.value for arg in node.args]))
    if node.op == Cast("float32") and source.dtype == np.float16:
        return constant(source, "float32")
    if isinstance(node.op, (Pointwise, *_MOVES)) and all(x.type.size for x in (node, *node.args)):
        content: Lazy = _Derived(node)
    else:
        content = Borrowed(apply(node, [arg.value for arg in node.args]))
    if not (node.shape and lazy.is_worth_deferring(node.type.size)):
        return constant(content.whole(), node.dtype)
    is_deep = content.steps > _MOST_STEPS
    return constant(Borrowed(content.whole()) if is_deep else content, node.dtype)


class _Derived(Lazy):
    def __init__(self, node: Node) -> None:
        moved = node.args[:1] if isinstance(node.op, Take) else node.args
        keeps_halves = isinstance(node.op, _MOVES) and all(x.is_half for x in moved)
        super().__init__(node.shape, "float16" if keeps_halves else node.dtype)
        self._node = node
        below = [arg.lazy.steps for arg in node.args if arg.lazy]
        self.steps = 1 + (max(below) if isinstance(node.op, Concatenate) else sum(below))

    @cached_property
    def identity(self) -> Identity:
        """The `repr` of an op tells 0.0 from -0.0."""
        return identity_of((self._node.op, repr(self._node.op)), self._node.args)

    def read(self, box: Box) -> Array:
        op, args = self._node.op, self._node.args
        if isinstance(op, Transpose):
            return args[0].read(tuple(box[a] for a in np.argsort(op.axes))).transpose(op.axes)
        if isinstance(op, Slice):
            return _sliced(args[0], [kept[side] for kept, side in zip(op.ranges, box, strict=True)])
        if isinstance(op, Reshape):
            return self._reshaped(box)
        if isinstance(op, Concatenate):
            return np.concatenate(list(_parts(args, op.axis, box)), op.axis, dtype=self.dtype)
        if isinstance(op, Take):
            return _taken(args[0], args[1], op.axis, box)
        pieces = [arg.read(_before_broadcast(box, arg.shape)) for arg in args]
        return apply(evolve(self._node, type=TensorType(shape_of(box), self._node.dtype)), pieces)

    def _reshaped(self, box: Box) -> Array:
        """Each run of axes reads a range of the source's run, and picks from that."""
        (source,) = self._node.args
        around: Box = ()
        lengths, picks = [], []
        for own, other in lazy.matching_runs(self.shape, source.shape):
            first, last = (_flat(corner, self.shape[own]) for corner in _corners(box[own]))
            hull = _hull(first, last, source.shape[other])
            start = _flat(_corners(hull)[0], source.shape[other])
            around += hull
            lengths.append(math.prod(shape_of(hull)))
            picks.append((own, first - start, last - start))
        size = math.prod(shape_of(box))
        if math.prod(lengths) > 2 * max(size, lazy.PIECE_ELEMENTS) and size > 1:
            return lazy.assembled(box, self.dtype, self._reshaped, size // 2)
        values = source.read(around).reshape(lengths)
        for axis, (own, first, last) in enumerate(picks):
            if last - first + 1 == math.prod(shape_of(box[own])):
                values = values[(slice(None),) * axis + (slice(first, last + 1),)]
            else:
                places = np.ravel_multi_index(np.ogrid[box[own]], self.shape[own]).ravel()
                values = values.take(places - places[0] + first, axis)
        return values.reshape(shape_of(box))


def _corners(box: Box) -> tuple[Shape, Shape]:
    return tuple(side.start for side in box), tuple(side.stop - 1 for side in box)


def _flat(index: Shape, shape: Shape) -> int:
    return int(np.ravel_multi_index(index, shape))


def _hull(first: int, last: int, shape: Shape) -> Box:
    """The smallest slab that holds a range of row-major positions."""
    low, high = np.unravel_index(first, shape), np.unravel_index(last, shape)
    return tuple(
        slice(int(low[a]), int(high[a]) + 1) if low[:a] == high[:a] else slice(0, extent)
        for a, extent in enumerate(shape)
    )


def _sliced(source: Node, ranges: list[range]) -> Array:
    around = tuple(slice(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for r in ranges)
    return source.read(around)[tuple(slice(None, None, r.step) for r in ranges)]


def _parts(parts: tuple[Node, ...], axis: int, box: Box) -> Iterator[Array]:
    start, stop = box[axis].start, box[axis].stop
    for part in parts:
        extent = part.shape[axis]
        if start < extent and stop > 0:
            yield part.read(with_side(box, axis, max(start, 0), min(stop, extent)))
        start, stop = start - extent, stop - extent


def _taken(table: Node, indices: Node, axis: int, box: Box) -> Array:
    """Reads each run of neighbours among the wanted positions."""
    end, extent = axis + indices.type.rank, table.shape[axis]
    signed = indices.read(box[axis:end]).astype(np.int64)
    wanted, places = np.unique(np.clip(signed + (signed < 0) * extent, 0, extent - 1), False, True)
    runs = [
        table.read((*box[:axis], slice(int(run[0]), int(run[-1]) + 1), *box[end:]))
        for run in np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
    ]
    return np.asarray(np.concatenate(runs, axis).take(places.reshape(signed.shape), axis))


def _before_broadcast(box: Box, shape: Shape) -> Box:
    sides = zip(box[len(box) - len(shape) :], shape, strict=True)
    return tuple(side if extent > 1 else slice(0, 1) for side, extent in sides)
