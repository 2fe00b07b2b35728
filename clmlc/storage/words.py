"""A quantised weight as a device holds it: words of codes, and their scales and zero points.

Each is a constant with the weight's axes, in slices of four outputs. So one read gives a word for
each of four outputs, and a word holds the codes of four or eight neighbouring inputs.
"""

import math
import weakref
from collections.abc import Collection

import numpy as np
from attrs import evolve, frozen

from clmlc.graph import Array, Node, Shape, constant
from clmlc.graph.lazy import Box, Lazy, with_side
from clmlc.graph.quantized import Quantized, quantized_of
from clmlc.ops.attention import Attention
from clmlc.ops.convolution import Filter
from clmlc.ops.derived import derived
from clmlc.ops.matmul import MatMul
from clmlc.ops.movement import Take
from clmlc.ops.quantized_folding import form_of
from clmlc.storage.placement import Placement
from clmlc.target import Target

WORD = "uint32"
SMALLEST_HALF = 2.0**-14
"""Adreno has no denormals: smaller values become zero."""
SMALL_UNIT = 2.0**-10
"""In this unit, every half denormal is a normal half. An Adreno would flush the denormal."""


@frozen(eq=False)
class PackedWeight:
    bits: int
    axis: int
    """Along which a word holds its codes, the first in its lowest bits."""
    lane_axis: int
    blocks: Shape
    grid: Shape
    """How many blocks lie along each axis."""
    words: Node
    scales: Node | None
    """None if all are 1."""
    half_unit: float | None
    """If the scales are stored as halves: what to multiply those by."""
    zeros: Node | float
    """Words like the codes', floats, or the one value that all have."""

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def has_blocks(self) -> bool:
        """Whether an output has more than one scale."""
        return math.prod(self.grid) > self.grid[self.lane_axis]

    @property
    def form(self) -> tuple[object, ...]:
        """All that a kernel's source depends on, beside the placements."""
        zeros = self.zeros.dtype if isinstance(self.zeros, Node) else self.zeros
        return self.bits, self.axis, self.blocks, self.scales is None, self.half_unit, zeros

    def placements(self, order: tuple[int, ...] | None = None) -> dict[Node, Placement]:
        def placement(part: Node) -> Placement:
            dtype = "float16" if part is self.scales and self.half_unit else part.dtype
            return Placement(
                part.shape, dtype, self.lane_axis, order, bits=self.bits * (dtype == WORD)
            )

        parts = (self.words, self.scales, self.zeros)
        return {part: placement(part) for part in parts if isinstance(part, Node)}

    @property
    def nbytes(self) -> int:
        return sum(placement.nbytes for placement in self.placements().values())


_PACKED: weakref.WeakKeyDictionary[Node, dict[tuple[int, int], PackedWeight | None]]
_PACKED = weakref.WeakKeyDictionary()


def packed_operand(user: Node, position: int, target: Target) -> PackedWeight | None:
    """None unless it is a quantised weight or table that then takes no more than halves would."""
    weight = user.args[position]
    if not (target.unpacks and quantized_of(weight) and (axes := weight_axes(user, position))):
        return None
    known = _PACKED.setdefault(weight, {})
    if axes not in known:
        known[axes] = _smallest_enough(weight, *axes)
    return known[axes]


def arguments_for(tensors: Collection[Node]) -> int:
    """The most that a kernel takes for them: a packed weight is up to three."""
    return sum(3 if quantized_of(node) else 1 for node in tensors)


def weight_axes(user: Node, position: int) -> tuple[int, int] | None:
    """That of the outputs, and that of the inputs. A table is like the layer that is tied to it."""
    op, last = user.op, user.args[position].type.rank - 1
    if isinstance(op, MatMul) or (isinstance(op, Attention) and position == 1):
        return (last, last - 1) if position else (last - 1, last)
    if isinstance(op, Filter) and position == 1:
        return 0, 1
    if isinstance(op, Take) and position == 0 and last > 0:
        return op.axis, last - (op.axis == last)
    return None


def _smallest_enough(weight: Node, lane_axis: int, depth_axis: int) -> PackedWeight | None:
    """A depthwise filter has no depth to fill a word, so another axis has to."""
    halves = Placement(weight.shape, "float16", lane_axis).nbytes
    others = set(range(weight.type.rank)) - {lane_axis, depth_axis}
    for axis in (depth_axis, *sorted(others, key=lambda a: (-weight.shape[a], -a))[:1]):
        if (packed := _packed(weight, lane_axis, axis)).nbytes <= halves:
            return packed
    return None


def _packed(weight: Node, lane_axis: int, axis: int) -> PackedWeight:
    content, form = quantized_of(weight), form_of(weight)
    assert isinstance(content, Quantized) and form
    bits, least = content.field
    if math.prod(form.scales.shape) == form.scales.shape[lane_axis] > 1:
        # Layers that were merged. One read then gives the scales of four outputs.
        form = form.refined(lane_axis, 1)
    scales, zeros = derived(form.scales), derived(form.zeros)

    def named(part: Node, suffix: str = "") -> Node:
        return evolve(part, name=weight.name + suffix, origins=weight.origins)

    unit = _half_unit(scales) if scales.shape[axis] > 1 else None
    stored_scales = None
    if not content.is_unscaled:
        stored_scales = named(derived(scales / unit) if unit else scales, "/scales")
    stored_zeros: Node | float
    if (zero := _only_value(zeros)) is not None:
        stored_zeros = zero - least
    elif all(np.isin(piece - least, range(2**bits)).all() for piece in zeros.pieces()):
        stored_zeros = named(constant(_Words(zeros, axis, bits, least)), "/zeros")
    else:
        stored_zeros = named(derived(zeros - least), "/zeros")
    words = named(constant(_Words(content.codes, axis, bits, least)))
    return PackedWeight(
        bits, axis, lane_axis, form.blocks, scales.shape, words, stored_scales, unit, stored_zeros
    )


def _only_value(node: Node) -> float | None:
    first = next(node.pieces())[0]
    return float(first) if all((piece == first).all() for piece in node.pieces()) else None


def _half_unit(scales: Node) -> float | None:
    def are_normal_halves(values: Array) -> bool:
        is_normal = (np.abs(values) >= SMALLEST_HALF) | (values == 0)
        return bool((is_normal & (values.astype(np.float16) == values)).all())

    units = (1.0, SMALL_UNIT)
    with np.errstate(over="ignore"):
        fitting = (u for u in units if all(are_normal_halves(p / u) for p in scales.pieces()))
        return next(fitting, None)


class _Words(Lazy):
    """Of whole numbers from `least` on, which are stored from 0 on."""

    def __init__(self, numbers: Node, axis: int, bits: int, least: int) -> None:
        self._numbers, self._axis, self._bits, self._least = numbers, axis, bits, least
        shape = list(numbers.shape)
        shape[axis] = -(-shape[axis] * bits // 32)
        super().__init__(tuple(shape), WORD)

    def read(self, box: Box) -> Array:
        axis, count = self._axis, 32 // self._bits
        start, stop = box[axis].start * count, box[axis].stop * count
        numbers = self._numbers.read(
            with_side(box, axis, start, min(stop, self._numbers.shape[axis]))
        )
        numbers = np.moveaxis(numbers, axis, -1)
        fields = np.zeros((*numbers.shape[:-1], stop - start), np.uint8)
        np.subtract(numbers, self._least, out=fields[..., : numbers.shape[-1]], casting="unsafe")
        if self._bits == 4:
            fields = fields[..., ::2] | fields[..., 1::2] << 4
        return np.moveaxis(fields.view("<u4"), -1, axis)
