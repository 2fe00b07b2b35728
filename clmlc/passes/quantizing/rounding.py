"""Rounds a weight to codes of 8 or 4 bits, and finds their scales.

What a block comes to depends on its values and not on their layout, so a table and its transpose
get the same codes. A large weight keeps only its scales: its codes are one division away.
"""

from collections.abc import Callable

import numpy as np

from clmlc.graph import Array, Node, Shape, constant, lazy
from clmlc.graph.identity import remembered
from clmlc.graph.lazy import Borrowed, Box, Lazy
from clmlc.graph.quantized import Quantized, grid_of, spread
from clmlc.graph.types import LARGEST_HALF
from clmlc.storage.words import SMALL_UNIT, SMALLEST_HALF

CODE_RANGES = {"int8": (-127, 127), "int4": (-8, 7)}
_FIELDS = {"int8": (8, -128), "int4": (4, -8)}
BLOCK = 32

_PEAK_CODES = (-8, -8.4, -8.8, -7.6, -7, 7)
"""Where the search tries to put a block's largest value. The first is llama.cpp's Q4_0."""
_BLOCKS_AT_ONCE = 4096
"""They stay in the cache for the whole search."""
_LARGEST_CREST = 8
"""Of a channel's peak over its mean size. A normal distribution stays below it at any length."""
_LEAST_GAIN = 1.5
"""By which blocks must then divide the error."""
_NEGLIGIBLE_SCALE = 2.0**-8


@remembered
def quantized(weight: Node, summed: int, channel: int, storage: str) -> Node | None:
    """Blocks lie along `summed`. None if a value is not finite, or could round to infinity."""
    measure = _searched_scales if storage == "int4" else _peaks_and_sums
    if (found := _by_block(weight, summed, measure)) is None:
        return None
    blocks = tuple(BLOCK if axis == summed else 1 for axis in range(weight.type.rank))
    if storage == "int4":
        scales = _stored_as_halves(found[0])
    else:
        scales, blocks = _int8_scales(found[0], found[1], weight.shape, blocks, channel)
    codes = _Codes(weight, scales, blocks, CODE_RANGES[storage])
    parts = codes, Borrowed(scales), Borrowed(np.broadcast_to(np.float32(0), scales.shape))
    stored, steps, zeros = (constant(part if weight.lazy else part.whole()) for part in parts)
    field = _FIELDS[storage]
    return constant(Quantized(stored, steps, zeros, blocks, weight.dtype, given_field=field))


class _Codes(Lazy):
    def __init__(self, weight: Node, scales: Array, blocks: Shape, limits: tuple[int, int]) -> None:
        super().__init__(weight.shape, "int8")
        self._weight, self._scales, self._blocks, self._limits = weight, scales, blocks, limits
        self.steps = 1 + (weight.lazy.steps if weight.lazy else 0)

    def read(self, box: Box) -> Array:
        scales = spread(self._divisors, self._blocks, box)
        steps = self._weight.read(box) / scales
        return np.asarray(np.rint(steps, out=steps).clip(*self._limits, out=steps), np.int8)

    def _divisors(self, cells: Box) -> Array:
        return np.where(self._scales[cells] == 0, np.inf, self._scales[cells])


def _by_block(weight: Node, summed: int, measure: Callable[[Array], Array]) -> Array | None:
    """`measure` takes blocks as columns, and gives a row for each figure. Each becomes a grid."""
    shape, largest = weight.shape, np.finfo(weight.dtype).max / 2
    rows = lazy.piece_size(weight.type.size) * shape[0] // weight.type.size
    step, grids = BLOCK * max(rows // BLOCK, 1), []
    for start in range(0, shape[0], step):
        box = lazy.with_side(lazy.all_of(shape), 0, start, min(start + step, shape[0]))
        piece = weight.read(box)
        if not -largest <= piece.min() <= piece.max() <= largest:
            return None
        blocks = _as_blocks(piece, summed)
        columns = blocks.reshape(BLOCK, -1)
        parts = np.array_split(columns, -(-columns.shape[1] // _BLOCKS_AT_ONCE), 1)
        figures = np.concatenate([measure(np.ascontiguousarray(part)) for part in parts], 1)
        grids.append(figures.reshape(-1, *blocks.shape[1:]))
    return np.concatenate(grids, 1)


def _as_blocks(piece: Array, axis: int) -> Array:
    """The position in a block, and then the grid. Zeros fill the last block."""
    before, extent, after = piece.shape[:axis], piece.shape[axis], piece.shape[axis + 1 :]
    if extent % BLOCK:
        piece = np.pad(piece, [(0, -extent % BLOCK * (a == axis)) for a in range(piece.ndim)])
    split = piece.reshape(*before, -1, BLOCK, *after).astype(np.float32, copy=False)
    return np.moveaxis(split, axis + 1, 0)


def _searched_scales(blocks: Array) -> Array:
    """Each try gives codes, to which least squares fit a scale. None that is worse than Q4_0 wins.

    Large weights count more. With all alike, the squared error is less, but they are clipped, and
    a language model's perplexity can end above Q4_0's.
    """
    low, high = blocks.min(0), blocks.max(0)
    peaks = np.where(high > -low, high, low)
    divisors = np.where(peaks == 0, 1, peaks)
    shares, codes = blocks / divisors, np.empty_like(blocks)
    importance = np.square(shares)
    importance += importance.mean(0)
    weighted = importance * shares

    def gains(scales: Array, products: Array, squares: Array) -> Array:
        """How much less the squared error is than that of zeros."""
        relative = scales / divisors.astype(float)
        return np.asarray(relative * (2 * products - relative * squares))

    best = _with_bits_of_a_half(peaks / _PEAK_CODES[0])
    for peak_code in _PEAK_CODES:
        np.multiply(shares, peak_code, out=codes)
        np.rint(codes, out=codes).clip(*CODE_RANGES["int4"], out=codes)
        products, weighted_products = _dots(codes, shares), _dots(codes, weighted)
        squares = np.square(codes, out=codes).sum(0)
        weighted_sums = weighted_products, np.maximum(_dots(codes, importance), 1)
        if peak_code == _PEAK_CODES[0]:
            least, best_gain = gains(best, products, squares), gains(best, *weighted_sums)
        scales = _with_bits_of_a_half(np.divide(*weighted_sums) * peaks)
        gain = gains(scales, *weighted_sums)
        wins = (gain > best_gain) & (gains(scales, products, squares) >= least)
        best, best_gain = np.where(wins, scales, best), np.where(wins, gain, best_gain)
    return best[None]


def _dots(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", left, right))


def _peaks_and_sums(blocks: Array) -> Array:
    sizes = np.abs(blocks)
    return np.stack([sizes.max(0), sizes.sum(0, dtype=float)])


def _int8_scales(
    peaks: Array, sums: Array, shape: Shape, blocks: Shape, channel: int
) -> tuple[Array, Shape]:
    """One for each channel, unless a few large weights would leave the others too few steps."""
    summed, highest = blocks.index(BLOCK), CODE_RANGES["int8"][1]
    # The leading axes of a table or of a batch of matrices count channels too.
    pooled = tuple(a for a in range(len(shape)) if a == summed or a > max(summed, channel))
    whole = tuple(extent if axis in pooled else 1 for axis, extent in enumerate(shape))
    channel_peaks = peaks.max(pooled, keepdims=True)
    usual = sums.sum(pooled, keepdims=True) / np.prod(whole)
    in_blocks = np.sqrt(np.square(peaks).mean(pooled, keepdims=True))
    is_coarse = channel_peaks > np.maximum(_LARGEST_CREST * usual, _LEAST_GAIN * in_blocks)
    # What is left in a dead channel has any shape, and no effect.
    if (is_coarse & (channel_peaks >= np.median(channel_peaks))).any():
        return _stored_as_halves(_with_bits_of_a_half((peaks / highest).astype(np.float32))), blocks
    return (channel_peaks / highest).astype(np.float32).reshape(grid_of(shape, whole)), whole


def _with_bits_of_a_half(values: Array) -> Array:
    """The nearest float32 with 11 significant bits."""
    rounded = (values.view(np.uint32) + np.uint32(1 << 12)) & np.uint32(0xFFFFE000)
    return rounded.view(np.float32)


def _stored_as_halves(scales: Array) -> Array:
    """A device keeps scales in 16 bits if all are halves, as they are or shifted.

    So the few that are too small for that grow, if even then they are nothing beside the others.
    """
    sizes = np.abs(scales)
    least = SMALLEST_HALF * (SMALL_UNIT if sizes.max() <= LARGEST_HALF * SMALL_UNIT else 1)
    is_small = (sizes > 0) & (sizes < least)
    if is_small.any() and least <= _NEGLIGIBLE_SCALE * sizes.mean(dtype=float):
        return np.where(is_small, np.copysign(least, scales), scales)
    return scales
