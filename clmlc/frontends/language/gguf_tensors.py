"""The tensors of a GGUF file, as constants that keep the file's own codes and scales.

A row is a run of blocks. Each layout says where in a block's bytes the parts of `Quantized` lie.
"""

import math
from collections.abc import Callable

import gguf
import numpy as np
from attrs import evolve, frozen

from clmlc.errors import ModelError
from clmlc.frontends.weight_files import Extent, Stored
from clmlc.graph import Array, Node, Shape, constant
from clmlc.graph.lazy import Borrowed, Box, Lazy, shape_of
from clmlc.graph.quantized import Field, Quantized, grid_of
from clmlc.ops.cast_and_select import cast
from clmlc.ops.derived import derived

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_HALF_EXPONENT = 0x7C00
_BYTES_AT_ONCE = 2**17
"""They stay in the cache while they are decoded."""


def gguf_tensor(name: str, extent: Extent, shape: Shape, kind: gguf.GGMLQuantizationType) -> Node:
    """Float32, with a row-major shape."""
    if kind.name not in (*_FLOATS, *_LAYOUTS):
        raise ModelError(
            f"The tensor {name!r} has the type {kind.name}, which clmlc cannot read. "
            f"Use a file with the types {', '.join([*_FLOATS, *_LAYOUTS])}, as Q4_K_M has."
        )
    length, size = gguf.GGML_QUANT_SIZES[kind]
    fits = min(shape, default=0) > 0 and shape[-1] % length == 0
    if not fits or math.prod(shape) // length * size != extent.nbytes:
        raise ModelError(
            f"The {kind.name} tensor {name!r} has {extent.nbytes:,} bytes for the shape {shape}, "
            "so the file is damaged. Download or convert it again."
        )
    if kind.name in _FLOATS:
        node = derived(cast(constant(Stored(extent, shape, _FLOATS[kind.name])), "float32"))
    else:
        node = _LAYOUTS[kind.name](_Blocks(name, extent, grid_of(shape, _row(shape, length)), size))
    return evolve(node, name=name, origins=(name,))


@frozen
class _Blocks:
    name: str
    extent: Extent
    grid: Shape
    size: int
    """The bytes of each."""

    def stored(self, start: int, stop: int) -> Stored:
        """Those bytes of each block, along one more axis."""
        strides = [math.prod(self.grid[axis + 1 :]) * self.size for axis in range(len(self.grid))]
        shape = (*self.grid, stop - start)
        return Stored(self.extent.part(start, None), shape, "uint8", (*strides, 1))

    def halves(self, start: int) -> Node:
        return constant(_Halves(self, start), "float32")

    def codes(self, start: int, stop: int, decode: Callable[[Array], Array]) -> Node:
        """`decode` takes a row of bytes for each block, and gives a row of codes."""
        return constant(_Codes(self.stored(start, stop), decode))


class _Halves(Stored):
    """One in each block."""

    def __init__(self, blocks: _Blocks, start: int) -> None:
        grid, self._name = blocks.grid, blocks.name
        strides = tuple(math.prod(grid[a + 1 :]) * blocks.size // 2 for a in range(len(grid)))
        super().__init__(blocks.extent.part(start, None), grid, "float16", strides)

    def read(self, box: Box) -> Array:
        halves = super().read(box)
        if (halves.view(np.uint16) & _HALF_EXPONENT).max() == _HALF_EXPONENT:
            raise ModelError(
                f"A scale of the tensor {self._name!r} is not finite, so the file is damaged. "
                "Download or convert it again."
            )
        return halves


class _Codes(Lazy):
    def __init__(self, stored: Stored, decode: Callable[[Array], Array]) -> None:
        *outer, blocks, self._size = stored.shape
        example = decode(np.zeros((1, self._size), np.uint8))
        self._stored, self._decode, self._length = stored, decode, example.size
        super().__init__((*outer, blocks * self._length), example.dtype)

    def read(self, box: Box) -> Array:
        first, lead = divmod(box[-1].start, self._length)
        blocks = slice(first, -(-box[-1].stop // self._length))
        raw = self._stored.read((*box[:-1], blocks, slice(0, self._size)))
        *outer, count = shape_of(box)
        raw, step = raw.reshape(-1, self._size), _BYTES_AT_ONCE // self._size
        codes = np.empty((len(raw), self._length), self.dtype)
        for start in range(0, len(raw), step):
            codes[start : start + step] = self._decode(raw[start : start + step])
        return codes.reshape(*outer, -1)[..., lead : lead + count]


def _row(shape: Shape, length: int) -> Shape:
    return (*(1,) * (len(shape) - 1), length)


def _scaled(
    codes: Node, field: Field, scales: Node, zero: int = 0, offsets: Node | None = None
) -> Node:
    zeros = constant(Borrowed(np.broadcast_to(np.float32(zero), scales.shape)))
    blocks = _row(codes.shape, codes.shape[-1] // scales.shape[-1])
    return constant(Quantized(codes, scales, zeros, blocks, "float32", offsets, field))


def _fields(raw: Array, bits: int, run: int) -> Array:
    """A byte for each field. Each run of bytes gives all its lowest fields, and then the next."""
    words = np.ascontiguousarray(raw).view(np.uint64).reshape(-1)
    mask, whole = np.uint64(0x0101010101010101 * (2**bits - 1)), f"V{run}"
    fields = np.empty((raw.size // run, 8 // bits), whole)
    for place in range(8 // bits):
        fields[:, place] = (words >> np.uint64(place * bits) & mask).view(whole)
    return fields.view(np.uint8).reshape(len(raw), -1)


def _joined(low: Array, high: Array) -> Array:
    return np.asarray(low.view(np.uint64) | high.view(np.uint64) << np.uint64(4)).view(np.uint8)


def _four_bits(raw: Array) -> Array:
    return _fields(raw, 4, 16)


def _five_bits(raw: Array) -> Array:
    high = np.unpackbits(raw[:, :4].ravel(), bitorder="little").reshape(len(raw), -1)
    return _joined(_four_bits(raw[:, 4:]), high)


def _signed(raw: Array) -> Array:
    return raw.view(np.int8)


def _four_bits_k(raw: Array) -> Array:
    return _fields(raw, 4, 32)


def _five_bits_k(raw: Array) -> Array:
    return _joined(_four_bits_k(raw[:, 32:]), _fields(raw[:, :32], 1, 32))


def _six_bits_k(raw: Array) -> Array:
    return _joined(_fields(raw[:, :128], 4, 64), _fields(raw[:, 128:], 2, 32))


def _six_bit_factors(whole: Array, nibbles: Array) -> Array:
    """Four lie whole in a byte each, under the top bits of the other four."""
    return np.concatenate([whole & 63, nibbles | whole >> 6 << 4], 1)


def _scale_codes(raw: Array) -> Array:
    return _six_bit_factors(raw[:, :4], raw[:, 8:] & 15)


def _offset_codes(raw: Array) -> Array:
    """The file has what is subtracted."""
    return -_signed(_six_bit_factors(raw[:, 4:8], raw[:, 8:] >> 4))


def _in_two_levels(blocks: _Blocks, bits: int, decode: Callable[[Array], Array]) -> Node:
    """The factors of 6 bits get a byte each, which spares a kernel two reads for 3% more room."""
    scales = _scaled(blocks.codes(4, 16, _scale_codes), (8, 0), blocks.halves(0))
    offsets = _scaled(blocks.codes(4, 16, _offset_codes), (8, -128), blocks.halves(2))
    return _scaled(blocks.codes(16, blocks.size, decode), (bits, 0), scales, 0, offsets)


def _q6_k(blocks: _Blocks) -> Node:
    scales = _scaled(blocks.codes(192, 208, _signed), (8, -128), blocks.halves(208))
    return _scaled(blocks.codes(0, 192, _six_bits_k), (6, 0), scales, 32)


_LAYOUTS: dict[str, Callable[[_Blocks], Node]] = {
    "Q4_0": lambda b: _scaled(b.codes(2, 18, _four_bits), (4, 0), b.halves(0), 8),
    "Q4_1": lambda b: _scaled(b.codes(4, 20, _four_bits), (4, 0), b.halves(0), 0, b.halves(2)),
    "Q5_0": lambda b: _scaled(b.codes(2, 22, _five_bits), (5, 0), b.halves(0), 16),
    "Q5_1": lambda b: _scaled(b.codes(4, 24, _five_bits), (5, 0), b.halves(0), 0, b.halves(2)),
    "Q8_0": lambda b: _scaled(b.codes(2, 34, _signed), (8, -128), b.halves(0)),
    "Q4_K": lambda b: _in_two_levels(b, 4, _four_bits_k),
    "Q5_K": lambda b: _in_two_levels(b, 5, _five_bits_k),
    "Q6_K": _q6_k,
}
