"""A quantised weight as a device holds it: words of codes, and the numbers of their blocks.

Each is a constant with the weight's axes, in slices of four outputs. So one read gives a word for
each of four outputs, and a word holds the codes of four or eight neighbouring inputs. Codes of 5
or 6 bits keep their low four there, and the rest in high words, each of which serves 4 or 2 words.
"""

import functools
import math
import operator
import weakref
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np
from attrs import evolve, frozen

from clmlc.graph import Array, Node, Shape, constant
from clmlc.graph.identity import identity_of, remembered
from clmlc.graph.lazy import Box, Identity, Lazy, all_of, slabs, with_side
from clmlc.graph.quantized import Quantized, only_value, quantized_of
from clmlc.graph.types import LARGEST_HALF
from clmlc.ops.attention import Attention
from clmlc.ops.convolution import Filter
from clmlc.ops.derived import derived
from clmlc.ops.matmul import MatMul
from clmlc.ops.movement import Take
from clmlc.ops.quantized_folding import form_of
from clmlc.storage.placement import Placement
from clmlc.target import Target

WORD = "uint32"
LOW_BITS = 4
SMALLEST_HALF = 2.0**-14
"""Adreno has no denormals: smaller values become zero."""
SMALL_UNIT = 2.0**-10
"""In this unit, every half denormal is a normal half. An Adreno would flush the denormal."""
_BEYOND_A_HALF = 2**13 - 1
_CODES_AT_ONCE = 2**18
"""They stay in the cache while they become words."""


@frozen(eq=False)
class Floats:
    """One for each block."""

    values: Node
    half_unit: float | None
    """If they are stored as halves: what to multiply those by."""

    @property
    def form(self) -> float | None:
        return self.half_unit


@frozen
class Part:
    """One of the tensors of a packed weight."""

    node: Node
    dtype: str
    bits: int
    serves: Shape
    """The elements of the weight that one of its own is for, along each axis."""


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
    high_words: Node | None
    """A code's high bits lie in the nibble where its low bits do, above those of earlier words."""
    scales: "Floats | PackedWeight | None"
    """None if all are 1."""
    zeros: Node | float
    """Words like the codes', floats, or the one value that all have."""
    offsets: "Floats | PackedWeight | None"

    @property
    def word_bits(self) -> int:
        """Of each code, in `words`."""
        return LOW_BITS if self.high_words else self.bits

    @property
    def per_word(self) -> int:
        return 32 // self.word_bits

    @property
    def has_blocks(self) -> bool:
        """Whether an output needs more than one scale."""
        return bool(self.offsets) or math.prod(self.grid) > self.grid[self.lane_axis]

    @property
    def form(self) -> tuple[object, ...]:
        """All that a kernel's source depends on, beside the placements."""
        zeros = self.zeros.dtype if isinstance(self.zeros, Node) else self.zeros
        factors = (own and (own.form,) for own in (self.scales, self.offsets))
        return self.bits, self.axis, self.blocks, zeros, *factors

    def parts(self) -> Iterator[Part]:
        def of_words(words: Node, bits: int, each: Shape) -> Part:
            serves = tuple(n * (32 // bits if a == self.axis else 1) for a, n in enumerate(each))
            return Part(words, WORD, bits, serves)

        ones = (1,) * len(self.blocks)
        yield of_words(self.words, self.word_bits, ones)
        if self.high_words:
            yield of_words(self.high_words, self.bits - LOW_BITS, ones)
        for own in (self.scales, self.offsets):
            if isinstance(own, Floats):
                yield Part(own.values, "float16" if own.half_unit else "float32", 0, self.blocks)
            elif own:
                for part in own.parts():
                    yield evolve(part, serves=tuple(map(operator.mul, part.serves, self.blocks)))
        if isinstance(zeros := self.zeros, Node) and zeros.dtype == WORD:
            yield of_words(zeros, self.bits, self.blocks)
        elif isinstance(zeros, Node):
            yield Part(zeros, zeros.dtype, 0, self.blocks)

    def placements(self, order: tuple[int, ...] | None = None) -> dict[Node, Placement]:
        return {
            part.node: Placement(part.node.shape, part.dtype, self.lane_axis, order, bits=part.bits)
            for part in self.parts()
        }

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
    """The most that a kernel takes for them: a packed weight has several parts."""

    def count(node: Node) -> int:
        if (content := quantized_of(node)) is None:
            return 1
        has_high_words = bool(content.given_field and content.given_field[0] % LOW_BITS)
        return 2 + has_high_words + sum(map(count, filter(None, (content.scales, content.offsets))))

    return sum(map(count, tensors))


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

    def stored(values: Node, suffix: str) -> Floats | PackedWeight:
        if quantized_of(values):
            packed = _packed(named(values, suffix), lane_axis, axis)
            if packed.nbytes < Placement(values.shape, "float32", lane_axis).nbytes:
                return packed
        unit = _half_unit(values) if values.shape[axis] > 1 else None
        return Floats(named(values if unit in (None, 1) else derived(values / unit), suffix), unit)

    stored_zeros: Node | float
    word_bits = LOW_BITS if bits % LOW_BITS else bits
    if (zero := only_value(zeros)) is not None:
        stored_zeros = zero - least
    elif bits == word_bits and _are_codes(zeros, bits, least):
        stored_zeros = named(constant(_Words(zeros, axis, least, bits)), "/zeros")
    else:
        stored_zeros = named(derived(zeros - least), "/zeros")
    high_words = None
    if high_bits := bits - word_bits:
        high_words = named(constant(_Words(content.codes, axis, least, high_bits)), "/high")
    return PackedWeight(
        bits,
        axis,
        lane_axis,
        form.blocks,
        scales.shape,
        named(constant(_Words(content.codes, axis, least, word_bits))),
        high_words,
        None if content.is_unscaled else stored(scales, "/scales"),
        stored_zeros,
        stored(derived(form.offsets), "/offsets") if form.offsets else None,
    )


@remembered
def _are_codes(zeros: Node, bits: int, least: int) -> bool:
    return all(np.isin(piece - least, range(2**bits)).all() for piece in zeros.pieces())


@remembered
def _half_unit(scales: Node) -> float | None:
    def are_normal_halves(values: Array, unit: float) -> bool:
        """By their bits, since NumPy is slow to make halves."""
        sizes = np.abs(values.astype(np.float32, copy=False))
        is_small = (sizes < SMALLEST_HALF * unit) & (sizes != 0)
        has_spare_bits = np.bitwise_or.reduce(sizes.view(np.uint32)) & _BEYOND_A_HALF
        return bool(sizes.max() <= LARGEST_HALF * unit and not (has_spare_bits or is_small.any()))

    units = (1.0, SMALL_UNIT)
    return next((u for u in units if all(are_normal_halves(p, u) for p in scales.pieces())), None)


class _Words(Lazy):
    """Of whole numbers from `least` on, which are stored from 0 on.

    With 4 or 8 bits they hold the lowest of each, and with 1 or 2 those above the lowest four.
    """

    def __init__(self, numbers: Node, axis: int, least: int, bits: int) -> None:
        self._numbers, self._axis, self._bits, self._least = numbers, axis, bits, least
        shape = list(numbers.shape)
        shape[axis] = -(-shape[axis] * bits // 32)
        super().__init__(tuple(shape), WORD)

    @cached_property
    def identity(self) -> Identity:
        return identity_of((_Words, self._axis, self._least, self._bits), [self._numbers])

    def read(self, box: Box) -> Array:
        axis, count = self._axis, 32 // self._bits
        start, stop = box[axis].start * count, box[axis].stop * count
        numbers = self._numbers.read(
            with_side(box, axis, start, min(stop, self._numbers.shape[axis]))
        )
        numbers = np.moveaxis(numbers, axis, -1)
        words = np.empty((*numbers.shape[:-1], (stop - start) // count), "<u4")
        for rows in slabs(all_of(numbers.shape[:-1]), _CODES_AT_ONCE // (stop - start)):
            words[rows] = self._of_rows(numbers[rows], stop - start)
        return np.moveaxis(words, -1, axis)

    def _of_rows(self, numbers: Array, length: int) -> Array:
        fields = np.zeros((*numbers.shape[:-1], length), np.uint8)
        np.subtract(numbers, self._least, out=fields[..., : numbers.shape[-1]], casting="unsafe")
        if self._bits == 8:
            return fields.view("<u4")
        pairs = fields.view("<u2")
        if self._bits < LOW_BITS:
            pairs >>= LOW_BITS
        pairs &= 0x0F0F
        pairs |= pairs >> 4
        words, sharing = pairs.astype(np.uint8).view("<u4"), LOW_BITS // self._bits
        return functools.reduce(
            operator.or_, (words[..., n::sharing] << n * self._bits for n in range(sharing))
        )
