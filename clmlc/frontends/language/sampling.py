"""The choice of a token, as graph ops, so that logits stay on the device.

Logits are (1, vocabulary), and all else is (1,). A token is int32.

Nothing is sorted. Top-k and top-p each drop all below some float, and a search among all floats
finds that one exactly. So tokens that tie are kept or dropped together.
"""

import functools
import math
import operator

import numpy as np

from clmlc.frontends.language.protocol import NO_TOKEN
from clmlc.graph import Node, constant, elementwise
from clmlc.ops import movement
from clmlc.ops.cast_and_select import BitCast, cast, where
from clmlc.ops.gather import iota
from clmlc.ops.random import uniform
from clmlc.ops.reduction import arg_reduce, reduce

_ROUNDS = 8
"""Of a search, with two launches each. With fewer, each must try many more floats."""
_PARTS = 8
"""A round sums so many parts of the vocabulary apart, to fill the device."""
_TEMPERATURES = 1e-30, 1e30
"""Beyond these, a GPU's division can make a NaN."""
_SIGN = 2**31


def likeliest(logits: Node) -> Node:
    """One reduction also finds a NaN: it reads a row of the NaNs alone, and then the logits."""
    is_read = elementwise("logical_or", elementwise("isnan", logits), [[False], [True]])
    place = _first_largest(movement.reshape(where(is_read, logits, -math.inf), (1, -1)))
    return elementwise("maximum", place - logits.shape[1], NO_TOKEN)


def drawn(
    logits: Node, position: Node, temperature: Node, top_k: Node, top_p: Node, seed: Node
) -> Node:
    weights = kept_weights(logits, temperature, top_k, top_p)
    # Of waits that are exponential at these rates, each is the shortest as often as its share.
    waits = -elementwise("log1p", -uniform(weights.shape, seed, position))
    # The peak is NaN if any logit is.
    is_sound = elementwise("greater", reduce("max", logits, [-1]), -math.inf)
    return where(is_sound, _first_largest(weights / waits), NO_TOKEN)


def kept_weights(logits: Node, temperature: Node, top_k: Node, top_p: Node) -> Node:
    """Each token's probability over the highest, or 0 if it is dropped. Padding may follow."""
    peak = reduce("max", logits, [-1])
    logits = movement.pad_axis(logits, 1, (0, -logits.shape[1] % (4 * _PARTS)), -math.inf)
    spare = elementwise("relu", logits.shape[1] - top_k)
    spare = cast(where(elementwise("greater", top_k, 0), spare, 0), "float32")
    least = _highest_cut(logits, 1, spare, -math.inf, math.inf)
    scaled = (logits - peak) / elementwise("clip", temperature, parameters=_TEMPERATURES)
    weights = where(elementwise("equal", logits, peak), 1, elementwise("exp", scaled))
    weights = where(elementwise("less", logits, least), 0, weights)
    least = _highest_cut(weights, weights, (1 - top_p) * reduce("sum", weights, [-1]), 0, 1)
    return where(elementwise("less", weights, elementwise("minimum", least, 1)), 0, weights)


def _highest_cut(values: Node, weights: Node | float, spare: Node, low: float, high: float) -> Node:
    """The largest float such that the values below it weigh at most `spare`.

    It is from `low` to `high`, or a little above that.
    """
    cut, span = constant(_rank_of(low), "uint32"), _rank_of(high) - _rank_of(low) + 1
    ways = math.ceil(span ** (1 / _ROUNDS))
    while span > 1:
        span = -(-span // ways)
        tried = _float_at((iota((ways - 1, 1), 0, "uint32") + 1) * span + cut)
        # Past infinity are the NaNs, which this puts above every value.
        below = where(elementwise("greater_equal", values, tried), 0, weights)
        parts = reduce("sum", movement.reshape(below, (ways - 1, _PARTS, -1)), [-1])
        total = functools.reduce(operator.add, movement.split(parts, [1] * _PARTS, 1))
        passed = cast(elementwise("less_equal", total, spare), "uint32")
        cut = reduce("sum", passed, [0]) * span + cut
    return _float_at(cut)


def _rank_of(value: float) -> int:
    """Its place among the float32. Both zeros have the same."""
    bits = int(np.float32(value).view(np.uint32))
    return _SIGN + bits if bits < _SIGN else 2 * _SIGN - bits


def _float_at(rank: Node) -> Node:
    return BitCast("float32")(where(elementwise("less", rank, _SIGN), 0 - rank, rank - _SIGN))


def _first_largest(x: Node) -> Node:
    return cast(arg_reduce("max", x, -1, keepdims=False), "int32")
