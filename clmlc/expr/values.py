"""Expressions for tensor elements: loads, choices, casts, functions and reductions."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from clmlc.expr.core import (
    Expr,
    Memory,
    Number,
    binary,
    const,
    convert,
    lift,
    lift_pair,
    make,
    variable,
)
from clmlc.expr.index import larger, smaller
from clmlc.expr.spans import INDEX, LIMITS, RANGE_RULES, Span, fits, hull, magnitude, narrowed

_LONGEST_UNROLLED_REDUCTION = 9


def load(memory: Memory, address: Expr, valid: Expr | None = None) -> Expr:
    """One element of a buffer.

    Without `valid`, any address is safe, and one outside the buffer gives an arbitrary element.
    With it, the address must be right wherever `valid` holds; elsewhere the result is zero.
    """
    dtype = memory.loaded_dtype
    if valid is None or valid.is_const:
        never = valid is not None and not valid.value
        return const(0, dtype) if never else make("load", dtype, (address,), memory, memory.span)
    return make("load", dtype, (address, valid), memory, memory.span)


def texel(memory: Memory, x: Expr, y: Expr) -> Expr:
    """Four lanes of an image; zero outside it."""
    return make("texel", memory.loaded_dtype, (x, y), memory, lanes=4)


def lane(vector: Expr, position: Expr | int) -> Expr:
    return make("lane", vector.dtype, (vector, lift(position)))


def select(condition: Expr, if_true: Expr | Number, if_false: Expr | Number) -> Expr:
    """Computes both sides, and keeps one."""
    return _choice("select", condition, *lift_pair(if_true, if_false))


def branch(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """Computes only the side that is kept."""
    return _choice("branch", condition, if_true, if_false)


def _choice(op: str, condition: Expr, first: Expr, second: Expr, span: Span | None = None) -> Expr:
    """`span` is the result's, where the condition makes it less than that of the two sides."""
    if condition.is_const or first is second:
        return first if condition.value else second
    span = span or hull(first.span, second.span)
    if (narrow := narrowed(first.dtype, span)) != first.dtype:
        sides = convert(first, narrow), convert(second, narrow)
        return convert(_choice(op, condition, *sides, span), first.dtype)
    return make(op, first.dtype, (condition, first, second), bounds=span)


def cast(value: Expr, dtype: str) -> Expr:
    """Floats are computed in float32, so a cast to float16 only rounds.

    Clamp the result of a cast to INDEX before doing arithmetic on it.
    """
    if dtype == "float16":
        return call("round_to_half", cast(value, "float32"))
    if dtype == value.dtype:
        return value
    if dtype == "bool":
        return ~value.equals(0)
    if value.is_const and value.dtype in (INDEX, "bool") and dtype in (INDEX, "float32"):
        return const(value.value, dtype)
    return convert(value, dtype) if value.dtype in LIMITS else make("cast", dtype, (value,))


def call(function: str, *args: Expr, dtype: str | None = None) -> Expr:
    """An OpenCL built-in function, or one of the helpers that the emitter defines."""
    return make("call", dtype or args[0].dtype, args, function)


def maximum(left: Expr | Number, right: Expr | Number) -> Expr:
    """Passes NaN on, unlike `fmax`: an overflow must not turn into a plausible number."""
    first, second = lift_pair(left, right)
    if first.dtype == INDEX:
        return larger(first, second)
    span = max(first.low, second.low), max(first.high, second.high)
    return _choice("select", _or_is_nan(first < second, second), second, first, span)


def minimum(left: Expr | Number, right: Expr | Number) -> Expr:
    first, second = lift_pair(left, right)
    if first.dtype == INDEX:
        return smaller(first, second)
    span = min(first.low, second.low), min(first.high, second.high)
    return _choice("select", _or_is_nan(second < first, second), second, first, span)


def _or_is_nan(condition: Expr, value: Expr) -> Expr:
    if value.dtype != "float32" or (value.is_const and not math.isnan(value.value)):
        return condition
    return condition | ~value.equals(value)


def combine(kind: str, left: Expr, right: Expr) -> Expr:
    """One step of a reduction of kind `sum`, `prod`, `max` or `min`."""
    if kind in ("max", "min"):
        return maximum(left, right) if kind == "max" else minimum(left, right)
    return left + right if kind == "sum" else left * right


def identity(kind: str, dtype: str) -> Expr:
    """The result of a reduction over nothing."""
    if kind in ("sum", "prod"):
        return const(kind == "prod", dtype)
    low, high = LIMITS.get(dtype, (-math.inf, math.inf))
    return const(low if kind == "max" else high, dtype)


def reduce(
    kind: str, label: str, extents: Sequence[int], body: Callable[[tuple[Expr, ...]], Expr]
) -> Expr:
    """Combines `body(index)` over a box. Reductions that nest need different labels."""
    if 0 < math.prod(extents) <= _LONGEST_UNROLLED_REDUCTION:
        points = itertools.product(*(map(const, range(extent)) for extent in extents))
        return functools.reduce(functools.partial(combine, kind), map(body, points))
    axes = tuple(variable(f"{label}{n}", extent, "loop_var") for n, extent in enumerate(extents))
    element = body(axes)
    if 0 in extents:
        return identity(kind, element.dtype)
    loops = tuple(axis for axis in axes if not axis.is_const)
    return _loop("reduce", kind, element, loops, (math.prod(extents), math.prod(extents)))


def reduce_first(kind: str, label: str, count: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """Combines `body(n)` for `n` below a count that is known only at run time."""
    turn = variable(label, max(count.high, 2), "loop_var")
    return _loop("reduce_first", kind, body(turn), (turn, count), count.span)


def _loop(op: str, kind: str, element: Expr, args: tuple[Expr, ...], counts: Span) -> Expr:
    if element.dtype not in LIMITS:
        return make(op, element.dtype, (element, *args), kind)
    span = _reduced(kind, element, counts)
    narrow = narrowed(element.dtype, span, element.span)
    return convert(make(op, narrow, (convert(element, narrow), *args), kind, span), element.dtype)


def last_where(limit: int, holds: Callable[[Expr], Expr]) -> Expr:
    """The largest `n` in 1..`limit` for which `holds`, or 0: a binary search with no loop."""
    found = const(0)
    for exponent in reversed(range(limit.bit_length())):
        tried = smaller(found + (1 << exponent), const(limit))
        found = select(holds(tried), tried, found)
    return found


def operate(operator: str, left: Expr | Number, right: Expr | Number) -> Expr:
    """An integer operator that indices lack: `rem`, `shl`, `shr` or `bit_and`, `_or`, `_xor`."""
    return binary(operator, *lift_pair(left, right))


def reinterpret(value: Expr, dtype: str) -> Expr:
    """The same bits as another type of the same width."""
    return make("reinterpret", dtype, (value,))


def may_wrap(value: Expr) -> bool:
    return value.span == LIMITS.get(value.dtype)


def _reduced(kind: str, element: Expr, counts: Span) -> Span:
    """The range of a reduction over a number of elements in `counts`, and of its partial sums."""
    span = limits = LIMITS[element.dtype]
    if kind == "sum":
        span = RANGE_RULES["mul"](element.span, (0, max(counts[1], 0)))
    elif kind == "prod":
        # 64 factors of two already overflow every type.
        most = max(magnitude(element.span), 1) ** min(max(counts[1], 0), 64)
        span = -most if element.low < 0 else 0, most
    elif counts[0] > 0:
        span = element.span
    return span if fits(span, element.dtype) else limits
