"""Expressions for tensor elements: loads, choices, casts, functions and reductions."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from clmlc.expr.core import INDEX, Expr, Memory, Number, const, lift, lift_pair, make, variable
from clmlc.expr.index import larger, smaller

_LONGEST_UNROLLED_REDUCTION = 9


def load(memory: Memory, address: Expr, valid: Expr | None = None) -> Expr:
    """One element of a buffer.

    Without `valid`, any address is safe, and one outside the buffer gives an arbitrary element.
    With it, the address must be right wherever `valid` holds; elsewhere the result is zero.
    """
    dtype = "float32" if memory.dtype == "float16" else memory.dtype
    if valid is None or valid.is_const:
        never = valid is not None and not valid.value
        return const(0, dtype) if never else make("load", dtype, (address,), memory)
    return make("load", dtype, (address, valid), memory)


def texel(memory: Memory, x: Expr, y: Expr) -> Expr:
    """Four lanes of an image; zero outside it."""
    return make("texel", "float32", (x, y), memory, lanes=4)


def lane(vector: Expr, position: Expr | int) -> Expr:
    return make("lane", vector.dtype, (vector, lift(position)))


def select(condition: Expr, if_true: Expr | Number, if_false: Expr | Number) -> Expr:
    """Computes both sides, and keeps one."""
    return _choice("select", condition, *lift_pair(if_true, if_false))


def branch(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """Computes only the side that is kept."""
    return _choice("branch", condition, if_true, if_false)


def _choice(op: str, condition: Expr, first: Expr, second: Expr) -> Expr:
    if condition.is_const or first is second:
        return first if condition.value else second
    bounds = (min(first.low, second.low), max(first.high, second.high))
    return make(op, first.dtype, (condition, first, second), bounds=bounds)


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
    return make("cast", dtype, (value,))


def call(function: str, *args: Expr, dtype: str | None = None) -> Expr:
    """An OpenCL built-in function, or one of the helpers that the emitter defines."""
    return make("call", dtype or args[0].dtype, args, function)


def maximum(left: Expr | Number, right: Expr | Number) -> Expr:
    """Passes NaN on, unlike `fmax`: an overflow must not turn into a plausible number."""
    first, second = lift_pair(left, right)
    if first.dtype == INDEX:
        return larger(first, second)
    return select(_or_is_nan(first < second, second), second, first)


def minimum(left: Expr | Number, right: Expr | Number) -> Expr:
    first, second = lift_pair(left, right)
    if first.dtype == INDEX:
        return smaller(first, second)
    return select(_or_is_nan(second < first, second), second, first)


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
    low: Number = -math.inf
    high: Number = math.inf
    if dtype == "bool":
        low, high = False, True
    elif not dtype.startswith("float"):
        limits = np.iinfo("int32" if dtype == INDEX else dtype)
        low, high = limits.min, limits.max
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
    bounds = (element.low, element.high) if kind in ("max", "min") else (-(2**31), 2**31 - 1)
    return make("reduce", element.dtype, (element, *loops), kind, bounds)


def reduce_first(kind: str, label: str, count: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """Combines `body(n)` for `n` below a count that is known only at run time."""
    turn = variable(label, max(count.high, 2), "loop_var")
    element = body(turn)
    return make("reduce_first", element.dtype, (element, turn, count), kind)


def last_where(limit: int, holds: Callable[[Expr], Expr]) -> Expr:
    """The largest `n` in 1..`limit` for which `holds`, or 0: a binary search with no loop."""
    found = const(0)
    for exponent in reversed(range(limit.bit_length())):
        tried = smaller(found + (1 << exponent), const(limit))
        found = select(holds(tried), tried, found)
    return found


def operate(operator: str, left: Expr | Number, right: Expr | Number) -> Expr:
    """An integer operator that indices lack: `rem`, `shl`, `shr` or `bit_and`, `_or`, `_xor`."""
    first, second = lift_pair(left, right)
    return make(operator, first.dtype, (first, second))


def reinterpret(value: Expr, dtype: str) -> Expr:
    """The same bits as another type of the same width."""
    return make("reinterpret", dtype, (value,))
