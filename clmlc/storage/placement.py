"""How a logical index becomes an address or a texel. It drives kernels and weight packing alike."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
from attrs import evolve, frozen

from clmlc import expr
from clmlc.expr import Expr
from clmlc.graph import Array, Index, Node, Shape, lazy

T = TypeVar("T")

# How many of the four outer axes make up an image's rows. The order breaks ties, as in TVM.
_ROW_AXES = {"global.texture-weight": 1, "global.texture-nhwc": 2, "global.texture": 3}


@frozen
class Placement:
    shape: Shape
    dtype: str
    """The storage type."""
    blocked_axis: int | None = None
    """The axis that is cut into slices of four. The four lanes of a slice lie together."""
    order: tuple[int, ...] | None = None
    """The stored order of the axes, if it is not the logical one."""
    scope: str = "global"
    start: int = 0
    """For a part of a concatenation, where it starts along the blocked axis of `shape`."""
    wrap: int = 0
    """If a row is too long for an image: the texels after which it goes on in the next."""
    bits: int = 0
    """For the words of a packed weight: of each code in them."""

    @property
    def is_image(self) -> bool:
        return self.scope != "global"

    @cached_property
    def outer_shape(self) -> Shape:
        """The stored shape without its lanes."""
        extents = [-(-n // 4) if a == self.blocked_axis else n for a, n in enumerate(self.shape)]
        return self._stored_order(extents)

    @cached_property
    def elements(self) -> int:
        cells = math.prod(self.image_size if self.wrap else self.outer_shape)
        return cells * (1 if self.blocked_axis is None else 4)

    @property
    def nbytes(self) -> int:
        return self.elements * np.dtype(self.dtype).itemsize

    @cached_property
    def image_size(self) -> tuple[int, int]:
        """Width and height."""
        width, height = self._unwrapped_size
        return (self.wrap, height * -(-width // self.wrap)) if self.wrap else (width, height)

    @cached_property
    def pitches(self) -> tuple[int, ...]:
        """The elements between neighbours on each axis; on the blocked one, a slice's quarter."""
        outer, lanes = self.outer_shape, 1 if self.blocked_axis is None else 4
        stored = enumerate(self._stored_order(range(len(outer))))
        steps = {axis: math.prod(outer[place + 1 :]) for place, axis in stored}
        return tuple(steps[a] * (1 if a == self.blocked_axis else lanes) for a in sorted(steps))

    @property
    def layout(self) -> str:
        if self.blocked_axis is None:
            return "flat"
        order = "" if self.order is None else f", order {self.order}"
        codes = f"{self.bits}-bit codes, " if self.bits else ""
        return f"{codes}axis {self.blocked_axis} in fours{order}"

    @property
    def clamped_axis(self) -> int | None:
        """The logical axis beyond whose ends the sampler gives zeros for free."""
        last = self._stored_order(range(len(self.shape)))[-1:]
        if self.scope == "global.texture" and last != (self.blocked_axis,) and not self.wrap:
            return last[0]
        return None

    def address(self, index: Index) -> Expr:
        position = expr.ravel(self._outer_index(index), self.outer_shape)
        return position if self.blocked_axis is None else position * 4 + self.lane(index)

    def texel(self, index: Index) -> tuple[Expr, Expr]:
        outer, extents, rows = self._outer_index(index), self.outer_shape, self._row_axes
        x, y = expr.ravel(outer[rows:], extents[rows:]), expr.ravel(outer[:rows], extents[:rows])
        if not self.wrap:
            return x, y
        return x % self.wrap, y * -(-self._unwrapped_size[0] // self.wrap) + x // self.wrap

    def lane(self, index: Index) -> Expr:
        assert self.blocked_axis is not None
        return index[self.blocked_axis] % 4

    def pack(self, array: Array) -> Array:
        """The stored form of an array. Padding lanes are zero."""
        axis = self.blocked_axis
        stored = array.astype(self.dtype, copy=False)
        if axis is None:
            return np.ascontiguousarray(stored.transpose(self.order) if self.order else stored)
        if missing := -self.shape[axis] % 4:
            stored = np.pad(stored, [(0, missing * (a == axis)) for a in range(stored.ndim)])
        sliced = stored.reshape(*self.shape[:axis], -1, 4, *self.shape[axis + 1 :])
        lanes_last = np.moveaxis(sliced, axis + 1, -1)
        order = (*self._stored_order(range(len(self.shape))), len(self.shape))
        stored = np.ascontiguousarray(lanes_last.transpose(order))
        if not self.wrap:
            return stored
        width, height = self._unwrapped_size
        return np.pad(stored.reshape(height, width, 4), [(0, 0), (0, -width % self.wrap), (0, 0)])

    def pack_in_pieces(self, node: Node) -> Iterator[Array]:
        """The stored form of a constant, as contiguous arrays that follow each other."""
        if not node.lazy:
            yield self.pack(node.value)
            return
        logical_order = np.argsort(self._stored_order(range(len(self.shape))))
        lanes = [4 if axis == self.blocked_axis else 1 for axis in range(len(self.shape))]
        width = self._unwrapped_size[0] if self.wrap else 1
        cells, done = lazy.piece_size(self.elements) // max(lanes), 0
        for slab in lazy.slabs(lazy.all_of(self.outer_shape), cells):
            sides = zip((slab[place] for place in logical_order), lanes, self.shape, strict=True)
            box = tuple(slice(s.start * n, min(s.stop * n, extent)) for s, n, extent in sides)
            piece = evolve(self, shape=lazy.shape_of(box), wrap=0).pack(node.read(box))
            if self.wrap:
                # A slab is some whole rows of the image, or a part of one.
                done += (count := piece.size // 4)
                spare = 0 if done % width else -width % self.wrap
                piece = np.pad(
                    piece.reshape(-1, min(count, width), 4), [(0, 0), (0, spare), (0, 0)]
                )
            yield piece

    def unpack(self, stored: Array) -> Array:
        """The inverse of `pack`."""
        axis, rank = self.blocked_axis, len(self.shape)
        logical_order = np.argsort(self._stored_order(range(rank))).tolist()
        if axis is None:
            return stored.reshape(self.outer_shape).transpose(logical_order)
        if self.wrap:
            width, height = self._unwrapped_size
            stored = stored.reshape(height, -1, 4)[:, :width]
        lanes_last = stored.reshape(*self.outer_shape, 4).transpose(*logical_order, rank)
        sliced = np.moveaxis(lanes_last, -1, axis + 1)
        padded = sliced.reshape(*self.shape[:axis], -1, *self.shape[axis + 1 :])
        return padded.take(range(self.shape[axis]), axis)

    def as_texture(self, limit: int) -> tuple["Placement", str]:
        """The most nearly square folding whose sides are below `limit`, else a buffer; and why."""
        if self.blocked_axis is None:
            return self, "not blocked"
        if not (self.dtype.startswith("float") or self.bits) or len(self.shape) > 4:
            return self, "only float tensors of up to four axes are textures"
        foldings = [evolve(self, scope=scope) for scope in _ROW_AXES]
        fitting = [folding for folding in foldings if max(folding.image_size) < limit]
        if not fitting:
            longest = max(self.outer_shape)
            if longest >= limit and (
                wrapped := self.folded(self.outer_shape.index(longest), limit)
            ):
                return wrapped, "one axis is longer than an image, so its rows wrap"
            return self, f"no folding has both sides below {limit}"
        best = min(fitting, key=lambda folding: abs(folding.image_size[0] - folding.image_size[1]))
        return best, "the most nearly square folding that fits"

    def folded(self, row_axes: int, limit: int) -> "Placement | None":
        """As an image whose rows so many axes make up, if its sides can be below `limit`."""
        for scope in _ROW_AXES:
            if (image := evolve(self, scope=scope))._row_axes == row_axes:
                width = image.image_size[0]
                # A short wrap pads little, and a power of two needs no division.
                wraps = (1 << power for power in range(limit.bit_length()) if 1 << power < limit)
                wider = [wrap for wrap in wraps if 16 * wrap >= min(width, 4 * limit)]
                for wrap in [0] if width < limit else wider:
                    if max(evolve(image, wrap=wrap).image_size) < limit:
                        return evolve(image, wrap=wrap)
        return None

    @property
    def _unwrapped_size(self) -> tuple[int, int]:
        rows = self._row_axes
        return math.prod(self.outer_shape[rows:]), math.prod(self.outer_shape[:rows])

    @cached_property
    def _row_axes(self) -> int:
        # A tensor of fewer than four axes folds as if it had leading ones.
        return max(_ROW_AXES[self.scope] - max(4 - len(self.shape), 0), 0)

    def _stored_order(self, values: Sequence[T]) -> tuple[T, ...]:
        return tuple(values) if self.order is None else tuple(values[axis] for axis in self.order)

    def _outer_index(self, index: Index) -> Index:
        blocked = self.blocked_axis
        sliced = [(i + self.start) // 4 if a == blocked else i for a, i in enumerate(index)]
        return self._stored_order(sliced)
