"""Random numbers as a hash of their place, so that they need no state. All is in 32 bits."""

import math

import numpy as np

from clmlc.graph import Node, Shape, elementwise
from clmlc.ops import movement
from clmlc.ops.cast_and_select import cast
from clmlc.ops.gather import iota

_GOLDEN_RATIO = 0x9E3779B9
"""Its multiples lie far apart, so near seeds share no stream."""


def uniform(shape: Shape, seed: Node, stream: Node) -> Node:
    """float32 above 0 and below 1, in steps of 2**-32 near 0.

    `seed` and `stream` are one 32-bit integer each, and every pair of them has its own numbers.
    """
    seed, stream = (cast(movement.reshape(x, ()), "uint32") for x in (seed, stream))
    key = _mixed((seed + 1) * _GOLDEN_RATIO + stream)
    places = cast(movement.reshape(iota((math.prod(shape),), 0), shape), "uint32")
    bits = _mixed(_xor(_mixed(places + key), key))
    below_one = float(np.nextafter(np.float32(1), np.float32(0)))
    return elementwise("minimum", (cast(bits, "float32") + 0.5) * 2.0**-32, below_one)


def _mixed(x: Node) -> Node:
    """MurmurHash3's last step: a bijection in which each bit changes half of the others."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = _xor(x, elementwise("right_shift", x, shift)) * factor
    return _xor(x, elementwise("right_shift", x, 16))


def _xor(a: Node, b: Node) -> Node:
    return elementwise("bitwise_xor", a, b)
