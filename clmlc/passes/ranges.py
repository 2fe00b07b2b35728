"""Estimates, from the graph alone, which values a half cannot hold.

Exact intervals would grow without bound in a few layers. So inputs and the results of layers with
ordinary weights are taken to be ordinary, and the estimate follows what scales them up or down.
"""

import math
from collections.abc import Iterable

import numpy as np
from attrs import frozen

from clmlc.graph import Array, Kind, Node
from clmlc.ops.convolution import Filter
from clmlc.ops.cumulative import Cumulative
from clmlc.ops.elementwise import Cast, Elementwise
from clmlc.ops.matmul import MatMul
from clmlc.ops.normalization import Normalize
from clmlc.ops.quantization import Dequantize
from clmlc.ops.reduction import Softmax
from clmlc.ops.sampling import GridSample
from clmlc.passes.matching import scalar

LARGEST_HALF = 65504.0
_SMALLEST_HALF = 2.0**-14
"""Adreno has no denormals: smaller values become zero."""
_ORDINARY = 2.0**10
"""Ordinary activations stay below this, and their typical size is above its inverse."""
_HEADROOM = 2.0**6
"""The factor between `_ORDINARY` and the end of half's range."""
_LARGEST_TERM = 2.0**13
"""A constant beyond this, such as a mask of -10000, rounds away what is added to it."""
_MOST_FLUSHED = 2.0**-9
"""The share of a constant's norm that may be lost to flushing."""
_LONGEST_SOFTMAX = 256
"""Flushing takes less than 256 * 2**-14, or 1.6%, from a row of probabilities this long."""
_DEEPEST_PRODUCT = 512

_BOUNDED = {"sigmoid", "hard_sigmoid", "cos", "acos", "atan2", "sign", "log", "log1p"}
_BOUNDED_THROUGH_ZERO = {"tanh", "erf", "sin", "asin", "atan"}
_SUMS = {"sum", "cumsum"}
_UNBOUNDED = {"exp", "expm1", "sinh", "cosh", "prod", "cumprod"}


@frozen
class Range:
    gain: float = 1
    """The size of the values, relative to ordinary activations."""
    fragile: bool = False
    """Values of any size can occur, but the next layer or product makes them ordinary."""

    @property
    def is_ordinary(self) -> bool:
        return not self.fragile and (self.gain == 0 or 1 / _ORDINARY <= self.gain <= _HEADROOM)


def beyond_half(nodes: Iterable[Node]) -> set[Node]:
    """The float32 nodes that may overflow a half or vanish in one. Operands come first."""
    ranges: dict[Node, Range] = {}
    for node in nodes:
        is_computed = node.type.is_float and node.op.kind is not Kind.LEAF
        if node.is_constant and node.type.is_float:
            ranges[node] = _of_constant(node.value)
        else:
            ranges[node] = _of_result(node, ranges) if is_computed else Range()
    wide = {node for node, found in ranges.items() if not found.is_ordinary}
    for node in ranges:
        if node.op.name == "multiply":
            wide.update(arg for arg in node.args if arg.is_constant and _has_tiny(arg.value))
    return {node for node in wide | _sensitive(ranges) if node.dtype == "float32"}


def _of_constant(value: Array) -> Range:
    sizes = _finite_sizes(value)
    peak = float(sizes.max(initial=0))
    if peak > _LARGEST_TERM:
        return Range(peak * _HEADROOM / _LARGEST_TERM)
    if peak < 1 / _ORDINARY:
        return Range(peak)
    flushed = np.linalg.norm(sizes[sizes < _SMALLEST_HALF])
    return Range(fragile=bool(flushed > _MOST_FLUSHED * np.linalg.norm(sizes)))


def _of_result(node: Node, ranges: dict[Node, Range]) -> Range:
    op, name, x = node.op, node.op.name, node.args[0]
    gain = ranges[x].gain
    if isinstance(op, Filter | MatMul):
        return _of_layer(node, ranges)
    if isinstance(op, Softmax):
        return ranges[x] if op.log else Range(fragile=node.shape[op.axis] > _LONGEST_SOFTMAX)
    if isinstance(op, Cast) and not x.type.is_float:
        # Half counts exactly only up to 2048.
        is_byte = np.dtype(x.dtype).itemsize == 1
        return Range(_HEADROOM if is_byte and x.dtype != "bool" else 1, fragile=not is_byte)
    if isinstance(op, Dequantize):
        return _of_steps(x.dtype, node.args[1])
    if isinstance(op, Normalize) or name in _BOUNDED:
        return Range()
    if name in _BOUNDED_THROUGH_ZERO:
        return Range(min(gain, 1))
    if isinstance(op, Elementwise) and name == "clip":
        return _of_clip(ranges[x], *op.parameters)
    if name in _SUMS:
        count = (
            x.shape[op.axis] if isinstance(op, Cumulative) else x.type.size / max(node.type.size, 1)
        )
        return Range(gain * count, fragile=True)
    if name in _UNBOUNDED:
        return Range(math.inf)
    if (exponent := _exponent(node)) is not None:
        return _of_power(gain, exponent)
    if name in ("multiply", "divide"):
        return _of_product(node, ranges)
    return _of_terms(node, ranges)


def _of_steps(dtype: str, scale: Node) -> Range:
    """Integers times a scale."""
    if not scale.is_constant or np.dtype(dtype).itemsize > 2:
        return Range(fragile=True)
    peak = float(_finite_sizes(scale.value).max(initial=0)) * 256 ** np.dtype(dtype).itemsize
    return Range(max(peak / _ORDINARY, min(peak, 1)))


def _of_clip(operand: Range, low: float, high: float) -> Range:
    has_floor = 0 < low < 1 / _ORDINARY
    if max(-low, high) <= _LARGEST_TERM:
        return Range(min(operand.gain, 1), has_floor)
    return Range(operand.gain, operand.fragile or has_floor)


def _exponent(node: Node) -> float | None:
    """The power to which the node raises its first operand. Infinite if it is not known."""
    if node.op.name == "power":
        exponent = scalar(node.args[1])
        return math.inf if exponent is None else exponent
    if node.op.name == "multiply" and node.args[0] is node.args[1]:
        return 2
    return {"sqrt": 0.5, "rsqrt": -0.5}.get(node.op.name)


def _of_power(gain: float, exponent: float) -> Range:
    if exponent == math.inf:
        return Range(math.inf)
    with np.errstate(all="ignore"):
        if gain < 1 / _ORDINARY:
            return Range(float(np.float64(gain) ** exponent), fragile=True)
        largest = float(np.float64(gain * _ORDINARY) ** exponent)
    return Range(max(largest / _ORDINARY, 1), fragile=True)


def _of_product(node: Node, ranges: dict[Node, Range]) -> Range:
    divides = node.op.name == "divide"
    left, right = (
        _as_factor(arg.value, divides and position == 1) if arg.is_constant else ranges[arg].gain
        for position, arg in enumerate(node.args)
    )
    variables = [ranges[arg] for arg in node.args if not arg.is_constant]
    fragile = all(variable.fragile for variable in variables)
    if not divides or node.args[1].is_constant:
        return Range(left * right if left and right else 0, fragile)
    # A large divisor normalises: it is a sum or a norm of what it divides.
    quotient = left / right if 0 < right < math.inf else 1
    gain = max(quotient, min(left, 1))
    return Range(gain, fragile=node.args[0].is_constant)


def _as_factor(value: Array, inverted: bool) -> float:
    sizes = _finite_sizes(value)
    peak = float((1 / sizes[sizes > 0].astype(np.float64) if inverted else sizes).max(initial=0))
    # Learned scales, as of a norm, are part of what keeps a network's activations ordinary.
    return 1 if value.size > 1 and 1 / _ORDINARY <= peak <= _ORDINARY else peak


def _of_layer(node: Node, ranges: dict[Node, Range]) -> Range:
    """A convolution or a matrix product."""
    gain, learned = 1.0, False
    for position, arg in enumerate(node.args[:2]):
        if arg.is_constant:
            axis = 0 if isinstance(node.op, Filter) else position - 2
            norm = np.linalg.norm(_finite_sizes(arg.value).astype(np.float64))
            gain, learned = gain * float(norm) / math.sqrt(max(arg.shape[axis], 1)), True
        elif not Range(ranges[arg].gain).is_ordinary:
            gain *= ranges[arg].gain
    if math.isnan(gain) or (learned and gain == math.inf):
        return Range(fragile=True)
    if not 1 / _ORDINARY <= gain <= _ORDINARY:
        return Range(gain)
    # Nothing has scaled the long sums of a Gram matrix or a correlation.
    left = node.args[0]
    is_long = isinstance(node.op, MatMul) and left.shape[-1] > _DEEPEST_PRODUCT
    return Range(fragile=is_long and not learned and not isinstance(left.op, Softmax))


def _of_terms(node: Node, ranges: dict[Node, Range]) -> Range:
    """An op that adds, picks or moves values is as large as its largest operand."""
    terms = [arg for arg in node.args if arg.type.is_float and not _never_wins(node, arg)]
    variables = [ranges[arg] for arg in terms if not arg.is_constant]
    has_epsilon = node.op.name in ("add", "maximum") and any(
        arg.is_literal and 0 < ranges[arg].gain < _SMALLEST_HALF for arg in terms
    )
    # An ordinary term ends fragility, or one sum would claim a whole residual stream.
    joins = all if node.op.name in ("add", "subtract") else any
    fragile = bool(variables) and joins(variable.fragile for variable in variables)
    return Range(max((ranges[arg].gain for arg in terms), default=1), fragile or has_epsilon)


def _never_wins(node: Node, arg: Node) -> bool:
    """Whether `arg` is a bound like the 3.4e38 of `minimum(x, 3.4e38)`."""
    side = {"minimum": 1, "maximum": -1}.get(node.op.name, 0)
    return bool(side) and side * (scalar(arg) or 0) > _LARGEST_TERM


def _sensitive(nodes: Iterable[Node]) -> set[Node]:
    """Divisors, operands of logarithms, angles and positions, back to where they are made."""
    pending = []
    for node in nodes:
        exponent = _exponent(node)
        to_integer = isinstance(node.op, Cast) and node.dtype in ("int32", "int64")
        if node.op.name == "divide" or isinstance(node.op, GridSample):
            pending.append(node.args[1])
        elif node.op.name in ("log", "sin", "cos") or to_integer or (exponent or 0) < 0:
            pending.append(node.args[0])
    found: set[Node] = set()
    while pending:
        node = pending.pop()
        if node in found:
            continue
        found.add(node)
        variables = [arg for arg in node.args if not arg.is_constant]
        if node.op.kind in (Kind.ELEMENTWISE, Kind.INJECTIVE) and len(variables) == 1:
            pending += node.args
    return found


def _finite_sizes(value: Array) -> Array:
    """Half has infinities, so they need no wider type."""
    sizes = np.abs(value, dtype=np.float32).reshape(-1)
    return sizes if np.isfinite(sizes.max(initial=0)) else sizes[np.isfinite(sizes)]


def _has_tiny(value: Array) -> bool:
    sizes = np.abs(value)
    return bool(((sizes > 0) & (sizes < _SMALLEST_HALF)).any())
