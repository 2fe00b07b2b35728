"""Fourier transforms, as products with their matrices."""

import math

import numpy as np

from clmlc.graph import Array, Node, constant
from clmlc.graph.interpreter import check_table_size
from clmlc.ops.cast_and_select import cast
from clmlc.ops.matmul import matmul
from clmlc.ops.movement import flip, pad_axis, reshape, slice_axes, transpose

_LONGEST_DIRECT = 1024
"""Its matrix takes 4 MB for real values. A longer one is split, unless its length is prime."""


def fourier(x: Node, length: int, onesided: bool, inverse: bool = False) -> Node:
    """Along the last axis but one. The last holds a real part, or a real and an imaginary one."""
    half = length // 2 + 1
    gives_reals = onesided and inverse
    read = slice_axes(cast(x, "float32"), {-2: slice(half if gives_reals else length)})
    rows = reshape(read, (math.prod(x.shape[:-2]), *read.shape[-2:]))
    # Half a spectrum also stands for its mirror image, which adds as much to the real part.
    is_mirrored = gives_reals & (2 * np.arange(rows.shape[1]) % length > 0)
    outputs = (half if onesided and not inverse else length, 1 if gives_reals else 2)
    if sides := _factors(length):
        rows = rows * (1 + is_mirrored[:, None]) if gives_reals else rows
        whole = _in_two_steps(pad_axis(rows, 1, (0, length - rows.shape[1])), *sides, inverse)
        result = slice_axes(whole, dict(enumerate(map(slice, outputs), 1)))
    else:
        gains = (1 + is_mirrored) / (length if inverse else 1)
        result = _directly(rows, gains, length, outputs, inverse)
    return cast(reshape(result, x.shape[:-2] + outputs), x.dtype)


def _factors(length: int) -> tuple[int, int] | None:
    """An even one comes last, so that the highest frequency of a real signal is exactly real."""
    divisors = range(math.isqrt(length), 1, -1) if length > _LONGEST_DIRECT else ()
    if first := next((n for n in divisors if length % n == 0), None):
        second = length // first
        return (second, first) if second % 2 else (first, second)
    return None


def _turns(rows: int, columns: int, length: int, inverse: bool) -> Array:
    """The root of unity, to the power of row times column: real and imaginary parts."""
    angles = np.arange(length) * (2 * np.pi / length) * (1 if inverse else -1)
    # What should be zero must be: the sign of a tiny imaginary part would turn a phase by 2 pi.
    roots = np.stack([np.cos(angles), np.sin(angles)], -1).round(14).astype(np.float32)
    return roots[np.outer(np.arange(rows), np.arange(columns)) % length]


def _directly(x: Node, gains: Array, length: int, outputs: tuple[int, int], inverse: bool) -> Node:
    count, points, parts = x.shape
    check_table_size(max(points * parts * math.prod(outputs), length))
    turns = _turns(points, outputs[0], length, inverse) * gains.astype(np.float32)[:, None, None]
    units = [turns, turns[..., ::-1] * np.array([-1, 1], np.float32)][:parts]
    table = np.stack(units, 1)[..., : outputs[1]].reshape(points * parts, math.prod(outputs))
    return matmul(reshape(x, (count, points * parts)), constant(table))


def _in_two_steps(x: Node, first: int, second: int, inverse: bool) -> Node:
    """Cooley and Tukey's: the columns of the signal as a matrix, a turn of each value, the rows."""
    count, length, parts = x.shape
    check_table_size(4 * length)

    def swapped(matrices: Node) -> Node:
        return transpose(matrices, [0, 2, 1, 3])

    columns = fourier(swapped(reshape(x, (count, first, second, parts))), first, False, inverse)
    turns = _turns(second, first, length, inverse)
    turned = columns * turns[..., :1] + flip(columns, [-1]) * (turns[..., 1:] * [-1, 1])
    return reshape(swapped(fourier(swapped(turned), second, False, inverse)), (count, length, 2))
