"""Ops that move elements and compute nothing."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.errors import ModelError, unknown
from clmlc.expr import INDEX, Expr
from clmlc.graph import Array, Index, Node, Op, Operand, Shape, TensorType, constant
from clmlc.graph.type_rules import broadcast_shape, check, common_dtype, normalize_axis
from clmlc.graph.types import broadcast_index, replace_at
from clmlc.graph.verifier import MOST_ELEMENTS

PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


@frozen
class Reshape(Op):
    name = "reshape"
    is_view = True
    shape: Shape

    def infer(self, *types: TensorType) -> TensorType:
        fits = math.prod(self.shape) == types[0].size and min(self.shape, default=0) >= 0
        check(self, fits, f"{types[0].shape} cannot become {self.shape}")
        return TensorType(self.shape, types[0].dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        return arrays[0].reshape(self.shape)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        (x,) = operands
        # Attention's scores are never stored, so an index may not be able to count them all.
        kept = self.kept_axes(x.shape) if math.prod(x.shape) > MOST_ELEMENTS else 0
        own, other = len(index) - kept, x.rank - kept
        return x[
            *expr.unravel(expr.ravel(index[:own], self.shape[:own]), x.shape[:other]), *index[own:]
        ]

    def kept_axes(self, source: Shape) -> int:
        """How many of the last axes stay as they are."""
        pairs = zip(reversed(self.shape), reversed(source), strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def forward(self, index: Index, source: TensorType) -> Index:
        return expr.unravel(expr.ravel(index, source.shape), self.shape)


@frozen
class Transpose(Op):
    name = "transpose"
    is_view = True
    axes: tuple[int, ...]

    def infer(self, *types: TensorType) -> TensorType:
        (x,) = types
        valid = sorted(self.axes) == list(range(x.rank))
        check(self, valid, f"{self.axes} is not an order of the {x.rank} axes")
        return TensorType(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        return arrays[0].transpose(self.axes)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        return operands[0][replace_at(index, self.axes, index)]

    def forward(self, index: Index, source: TensorType) -> Index:
        return tuple(index[axis] for axis in self.axes)


@frozen
class BroadcastTo(Op):
    name = "broadcast_to"
    is_view = True
    shape: Shape

    def infer(self, *types: TensorType) -> TensorType:
        fits = broadcast_shape(self, types[0].shape, self.shape) == self.shape
        check(self, fits, f"{types[0].shape} does not broadcast to {self.shape}")
        return TensorType(self.shape, types[0].dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        return np.broadcast_to(arrays[0], self.shape)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        return operands[0][broadcast_index(index, operands[0].shape)]

    def carries_axis(self, axis: int, source: TensorType, result: TensorType) -> int:
        return axis + result.rank - source.rank


class KeepsAxes(Op):
    """An op whose result has the axes of its operand, and so keeps its layout."""

    __slots__ = ()

    def carries_axis(self, axis: int, source: TensorType, result: TensorType) -> int | None:
        return axis


@frozen
class Slice(KeepsAxes):
    name = "strided_slice"
    is_view = True
    ranges: tuple[range, ...]

    def infer(self, *types: TensorType) -> TensorType:
        (x,) = types
        fits = len(self.ranges) == x.rank and all(
            not kept or (0 <= kept[0] < extent and 0 <= kept[-1] < extent)
            for kept, extent in zip(self.ranges, x.shape, strict=True)
        )
        check(self, fits, f"{self.ranges} leaves the shape {x.shape}")
        return TensorType(tuple(map(len, self.ranges)), x.dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        cuts = (slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in self.ranges)
        return arrays[0][tuple(cuts)]

    def lower(self, index: Index, *operands: Operand) -> Expr:
        return operands[0][(i * r.step + r.start for i, r in zip(index, self.ranges, strict=True))]


@frozen
class Roll(KeepsAxes):
    """Elements that are shifted past the end of the axis come in at its start."""

    name = "roll"
    is_view = True
    axis: int
    shift: int

    def infer(self, *types: TensorType) -> TensorType:
        return types[0]

    def reference(self, *arrays: Array) -> ArrayLike:
        return np.roll(arrays[0], self.shift, self.axis)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        return operands[0][self._shifted(index, -self.shift, operands[0].shape)]

    def forward(self, index: Index, source: TensorType) -> Index:
        return self._shifted(index, self.shift, source.shape)

    def _shifted(self, index: Index, shift: int, shape: Shape) -> Index:
        extent = shape[self.axis]
        return replace_at(index, [self.axis], ((index[self.axis] + shift % extent) % extent,))


@frozen
class Concatenate(KeepsAxes):
    name = "concatenate"
    axis: int

    def infer(self, *types: TensorType) -> TensorType:
        others = {(x.rank, x.shape[: self.axis], x.shape[self.axis + 1 :]) for x in types}
        shapes = [x.shape for x in types]
        check(self, len(others) == 1, f"the shapes {shapes} differ outside axis {self.axis}")
        _, before, after = others.pop()
        length = sum(x.shape[self.axis] for x in types)
        return TensorType((*before, length, *after), common_dtype(self, types))

    def reference(self, *arrays: Array) -> ArrayLike:
        return np.concatenate(arrays, self.axis)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        position = index[self.axis]
        starts = [0, *itertools.accumulate(x.shape[self.axis] for x in operands)]

        def choose(first: int, end: int) -> Expr:
            if end - first == 1:
                return operands[first][replace_at(index, [self.axis], (position - starts[first],))]
            middle = (first + end) // 2
            is_before = position < starts[middle]
            if is_before.is_const:
                return choose(first, middle) if is_before.value else choose(middle, end)
            return expr.branch(is_before, choose(first, middle), choose(middle, end))

        return choose(0, len(operands))


@frozen
class Pad(KeepsAxes):
    """Its second operand is the scalar that fills the border in mode `constant`."""

    name = "pad"
    widths: tuple[tuple[int, int], ...]
    mode: str = "constant"

    def infer(self, *types: TensorType) -> TensorType:
        x, fill = types
        check(self, self.mode in PAD_MODES, unknown("mode", self.mode, PAD_MODES).rstrip("."))
        check(self, len(self.widths) == x.rank, f"it needs {x.rank} pairs of widths")
        check(self, fill.shape == (), "the fill value must be a scalar")
        check(self, self.mode == "constant" or x.size > 0, "an empty tensor has no border to copy")
        shape = tuple(n + sum(pair) for n, pair in zip(x.shape, self.widths, strict=True))
        return TensorType(shape, common_dtype(self, types))

    def reference(self, *arrays: Array) -> ArrayLike:
        x, fill = arrays
        options = {"constant_values": fill} if self.mode == "constant" else {}
        return np.pad(x, self.widths, self.mode, **options) if x.ndim else x  # type: ignore[call-overload]

    def lower(self, index: Index, *operands: Operand) -> Expr:
        x, fill = operands
        source, conditions = list(index), []
        for axis, (before, after) in enumerate(self.widths):
            if before or after:
                position = index[axis] - before
                conditions.append(expr.inside(position, x.shape[axis]))
                source[axis] = self._fold(position, x.shape[axis])
        if self.mode != "constant":
            return x[source]
        return expr.select(expr.all_of(conditions), x[source], fill[()])

    def _fold(self, position: Expr, extent: int) -> Expr:
        if self.mode == "constant":
            return position
        if self.mode == "edge" or extent == 1:
            return expr.clamp(position, extent)
        if self.mode == "wrap":
            return position % extent
        repeats_edge = self.mode == "symmetric"
        period = 2 * extent if repeats_edge else 2 * extent - 2
        phase = position % period
        return expr.clamp(expr.minimum(phase, period - repeats_edge - phase), extent)


@frozen
class Take(Op):
    """Negative indices count from the end; those still out of range are clamped."""

    name = "take"
    axis: int

    def infer(self, *types: TensorType) -> TensorType:
        x, indices = types
        check(self, "int" in indices.dtype, "the indices must be integers")
        check(self, x.shape[self.axis] > 0 or not indices.size, "the axis is empty")
        return TensorType(x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :], x.dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        x, indices = arrays[0], arrays[1].astype(np.int64)
        return x.take(indices + (indices < 0) * x.shape[self.axis], self.axis, mode="clip")

    def lower(self, index: Index, *operands: Operand) -> Expr:
        x, indices = operands
        end = self.axis + indices.rank
        picked = as_position(indices[index[self.axis : end]], x.shape[self.axis])
        return x[(*index[: self.axis], picked, *index[end:])]


def as_position(value: Expr, extent: int) -> Expr:
    """An index from an integer element, which counts from the end if it is negative."""
    signed = expr.minimum(expr.maximum(expr.cast(value, INDEX), -extent), extent - 1)
    return expr.clamp(expr.select(signed < 0, signed + extent, signed), extent)


@frozen
class DepthToSpace(KeepsAxes):
    """On NCHW. Mode `DCR` takes the block from the high part of the channel, `CRD` from the low."""

    name = "depth_to_space"
    is_view = True
    block: int
    mode: str = "DCR"

    def infer(self, *types: TensorType) -> TensorType:
        (x,) = types
        check(self, self.mode in ("DCR", "CRD"), "the mode must be DCR or CRD")
        fits = x.rank == 4 and self.block > 0 and x.shape[1] % self.block**2 == 0
        check(self, fits, f"{x.shape} has no blocks of {self.block}x{self.block} channels")
        n, c, h, w = x.shape
        return TensorType((n, c // self.block**2, h * self.block, w * self.block), x.dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        n, _, h, w = arrays[0].shape
        if self.mode == "DCR":
            cells = (
                arrays[0].reshape(n, self.block, self.block, -1, h, w).transpose(0, 3, 4, 1, 5, 2)
            )
        else:
            cells = (
                arrays[0].reshape(n, -1, self.block, self.block, h, w).transpose(0, 1, 4, 2, 5, 3)
            )
        return cells.reshape(n, -1, h * self.block, w * self.block)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        n, c, y, x = index
        cell, cells = y % self.block * self.block + x % self.block, self.block**2
        channels = operands[0].shape[1] // cells
        source = cell * channels + c if self.mode == "DCR" else c * cells + cell
        return operands[0][n, source, y // self.block, x // self.block]


@frozen
class Diagonals(Op):
    """Matrices that are constant along their diagonals, from one value for each, lowest first."""

    name = "diagonals"
    is_view = True
    rows: int

    def infer(self, *types: TensorType) -> TensorType:
        *batch, count = types[0].shape
        return TensorType((*batch, self.rows, count - self.rows + 1), types[0].dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        columns = arrays[0].shape[-1] - self.rows + 1
        return np.lib.stride_tricks.sliding_window_view(arrays[0], columns, -1)[..., ::-1, :]

    def lower(self, index: Index, *operands: Operand) -> Expr:
        return operands[0][*index[:-2], index[-1] - index[-2] + self.rows - 1]


def source_index(view: Node, index: Index) -> Index:
    """Which element of its operand a view shows at `index`."""
    seen: list[Index] = []

    def note(inner: Index) -> Expr:
        seen.append(inner)
        return expr.const(0)

    view.op.lower(index, Operand(view.args[0].shape, view.dtype, note))
    return seen[0]


def any_index(shape: Shape) -> Index:
    """Variables, for `depends` to ask about."""
    return tuple(expr.variable(f"axis{a}", n, "loop_var") for a, n in enumerate(shape))


def depends(index: Sequence[Expr], variable: Expr) -> bool:
    return not variable.is_const and any(i is variable or variable in i.free for i in index)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """One extent may be -1."""
    extents = [int(extent) for extent in shape]
    if extents.count(-1) == 1 and (known := -math.prod(extents)) > 0 and x.type.size % known == 0:
        extents[extents.index(-1)] = x.type.size // known
    return x if tuple(extents) == x.shape else Reshape(tuple(extents))(x)


def flatten(x: Node, axis: int) -> Node:
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(x: Node, axes: Sequence[int] | None = None) -> Node:
    ones = {axis for axis, extent in enumerate(x.shape) if extent == 1}
    dropped = ones if axes is None else {normalize_axis(axis, x.type.rank) for axis in axes}
    if not dropped <= ones:
        raise ModelError(f"squeeze: the axes {sorted(dropped)} of {x.shape} are not all 1.")
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


def unsqueeze(x: Node, axes: Sequence[int]) -> Node:
    shape = list(x.shape)
    for axis in sorted(normalize_axis(axis, x.type.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def transpose(x: Node, axes: Sequence[int] | None = None) -> Node:
    rank = x.type.rank
    order = tuple(normalize_axis(a, rank) for a in (range(rank)[::-1] if axes is None else axes))
    return x if order == tuple(range(rank)) else Transpose(order)(x)


def swap_last_axes(x: Node) -> Node:
    return transpose(x, [*range(x.type.rank - 2), -1, -2])


def broadcast_to(x: Node, shape: Sequence[int]) -> Node:
    extents = tuple(map(int, shape))
    return x if extents == x.shape else BroadcastTo(extents)(x)


def slice_axes(x: Node, cuts: dict[int, slice]) -> Node:
    """Python's slicing, on the given axes."""
    ranges = [range(extent) for extent in x.shape]
    for axis, cut in cuts.items():
        if cut.step == 0:
            raise ModelError("strided_slice: a stride is zero.")
        kept = ranges[normalize_axis(axis, x.type.rank)][cut]
        ranges[axis] = range(kept.start, kept.start + 1) if len(kept) == 1 else kept
    return x if ranges == [range(n) for n in x.shape] else Slice(tuple(ranges))(x)


def split(x: Node, sizes: Sequence[int], axis: int) -> list[Node]:
    extent = x.shape[normalize_axis(axis, x.type.rank)]
    if sum(sizes) != extent or min(sizes, default=0) < 0:
        raise ModelError(f"split: the parts {list(sizes)} do not add up to {extent}.")
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [slice_axes(x, {axis: slice(start, end)}) for start, end in edges]


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    if not parts:
        raise ModelError("concatenate: there is nothing to join.")
    op = Concatenate(normalize_axis(axis, parts[0].type.rank))
    op.infer(*(part.type for part in parts))
    parts = [part for part in parts if part.shape[op.axis]] or parts[:1]
    return parts[0] if len(parts) == 1 else op(*parts)


def pad(x: Node, widths: Sequence[Sequence[int]], fill: Node, mode: str = "constant") -> Node:
    """A negative width crops."""
    pairs = [(int(before), int(after)) for before, after in widths]
    op = Pad(tuple((max(before, 0), max(after, 0)) for before, after in pairs), mode)
    op.infer(x.type, fill.type)
    if any(extent + sum(pair) < 0 for extent, pair in zip(x.shape, pairs, strict=True)):
        raise ModelError(f"pad: the widths {pairs} crop more than all of {x.shape}.")

    def cropped(y: Node) -> Node:
        ends = enumerate(zip(pairs, y.shape, strict=True))
        return slice_axes(y, {a: slice(max(-lo, 0), n - max(-hi, 0)) for a, ((lo, hi), n) in ends})

    if not any(map(any, op.widths)):
        return cropped(x)
    # A crop may reach into the constant border of the other side.
    return cropped(op(x, fill)) if mode == "constant" else op(cropped(x), fill)


def pad_axis(x: Node, axis: int, widths: Sequence[int], fill: float = 0) -> Node:
    axis = normalize_axis(axis, x.type.rank)
    pairs = [widths if other == axis else (0, 0) for other in range(x.type.rank)]
    return pad(x, pairs, constant(fill, x.dtype))


def move_axis(x: Node, source: int, target: int) -> Node:
    order = list(range(x.type.rank))
    order.insert(normalize_axis(target, len(order)), order.pop(normalize_axis(source, len(order))))
    return transpose(x, order)


def pick(x: Node, axis: int, position: int) -> Node:
    """`x[position]` along an axis, which goes away."""
    start = range(x.shape[axis])[position]
    return squeeze(slice_axes(x, {axis: slice(start, start + 1)}), [axis])


def stack(parts: Sequence[Node], axis: int) -> Node:
    return concatenate([unsqueeze(part, [axis]) for part in parts], axis)


def flip(x: Node, axes: Sequence[int]) -> Node:
    return slice_axes(x, dict.fromkeys(axes, slice(None, None, -1)))


def tile(x: Node, repeats: Sequence[int]) -> Node:
    if len(repeats) != x.type.rank or min(repeats, default=0) < 0:
        raise ModelError(f"tile: {x.shape} cannot be repeated {list(repeats)} times.")
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = broadcast_to(unsqueeze(x, range(0, 2 * len(pairs), 2)), [n for p in pairs for n in p])
    return reshape(spread, [count * extent for count, extent in pairs])
