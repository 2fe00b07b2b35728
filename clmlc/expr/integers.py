"""Integer elements: their ranges, and 32 bits for the 64-bit arithmetic that needs no more.

Adreno's compilers E031.38 and E031.41 are reported to miscompile chains of 64-bit arithmetic. So a
64-bit value that fits is a 32-bit expression under a cast, which its users look through.

A range holds wherever the expression is evaluated, whatever condition it is under. An operation
that may wrap has the whole range of its type.
"""

import functools
import itertools
import operator
from collections.abc import Callable

from clmlc.expr.core import INTEGERS, LIMITS, Expr, Span, const, make

_WIDE = ("int64", "uint64")
_COMPARISONS = ("lt", "le", "eq")
_KEEP_LOW_BITS = ("add", "sub", "mul", "bit_and", "bit_or", "bit_xor")
"""The low bits of their results depend only on the low bits of their operands."""


def hull(*spans: Span) -> Span:
    return min(low for low, _ in spans), max(high for _, high in spans)


def fits(span: Span, dtype: str) -> bool:
    low, high = LIMITS[dtype]
    return low <= span[0] and span[1] <= high


def narrowed(dtype: str, *spans: Span) -> str:
    """A 32-bit type in place of a 64-bit one, if it holds these ranges. Else `dtype`."""
    if dtype not in _WIDE:
        return dtype
    return next((narrow for narrow in ("int32", "uint32") if fits(hull(*spans), narrow)), dtype)


def may_wrap(value: Expr) -> bool:
    return value.span == LIMITS.get(value.dtype)


def at_corners(function: Callable[..., int]) -> Callable[..., Span]:
    """For a function that is monotonic in each operand while the others stand still."""

    def rule(*spans: Span) -> Span:
        values = [int(function(*corner)) for corner in itertools.product(*spans)]
        return min(values), max(values)

    return rule


def equality(a: Span, b: Span) -> Span:
    return int(len({*a, *b}) == 1), int(a[0] <= b[1] and b[0] <= a[1])


def _size(span: Span) -> int:
    return max(-span[0], span[1])


def quotient(a: Span, b: Span) -> Span:
    """Towards zero. Callers never divide by zero, though its range may hold one."""
    if b[0] > 0:
        return at_corners(lambda x, y: x // y if x >= 0 else -(-x // y))(a, b)
    return hull(a, (0, 0)) if b[0] == 0 else (-_size(a), _size(a))


def _remainder(a: Span, b: Span) -> Span:
    most = max(_size(b) - 1, 0)
    return max(min(a[0], 0), -most), min(max(a[1], 0), most)


def _any_bits(a: Span, b: Span) -> Span:
    low, high = hull(a, b)
    end = 1 << max(~low, high, 0).bit_length()
    return -end if low < 0 else 0, end - 1


def _common_bits(a: Span, b: Span) -> Span:
    masks = [high for low, high in (a, b) if low >= 0]
    return (0, min(masks)) if masks else _any_bits(a, b)


_RULES: dict[str, Callable[[Span, Span], Span]] = {
    "add": at_corners(operator.add),
    "sub": at_corners(operator.sub),
    "mul": at_corners(operator.mul),
    "div": quotient,
    "rem": _remainder,
    "shl": at_corners(operator.lshift),
    "shr": at_corners(operator.rshift),
    "bit_and": _common_bits,
    "bit_or": _any_bits,
    "bit_xor": _any_bits,
    "lt": at_corners(operator.lt),
    "le": at_corners(operator.le),
    "eq": equality,
}


def _shifts_past(op: str, amount: Expr, dtype: str) -> bool:
    """OpenCL takes the amount of a shift modulo the width."""
    low, high = LIMITS[dtype]
    return op in ("shl", "shr") and not 0 <= amount.low <= amount.high < (high - low).bit_length()


def binary(op: str, left: Expr, right: Expr) -> Expr:
    dtype = left.dtype
    result = "bool" if op in _COMPARISONS else dtype
    if _shifts_past(op, right, dtype):
        return make(
            op, dtype, (left, right), bounds=hull(left.span, (0, 0)) if op == "shr" else None
        )
    span = _RULES[op](left.span, right.span)
    if span[0] == span[1]:
        return const(span[0], result)
    # A mask drops the high bits of the other operand.
    is_masked = op == "bit_and" and span[0] >= 0
    narrow = narrowed(dtype, span, *(() if is_masked else (left.span, right.span)))
    if narrow != dtype and not _shifts_past(op, right, narrow):
        return convert(binary(op, convert(left, narrow), convert(right, narrow)), result)
    return make(op, result, (left, right), bounds=span if fits(span, result) else None)


@functools.lru_cache(1 << 12)
def convert(value: Expr, dtype: str) -> Expr:
    """An integer, an index or a bool as an integer, an index or a float32."""
    if dtype == value.dtype:
        return value
    if value.op == "cast" and _only_widens(value):
        return convert(value.args[0], dtype)
    if dtype not in INTEGERS:
        # An address stays clamped: what a kernel may touch never rests on a tensor's range.
        return make("cast", dtype, (convert(value, narrowed(value.dtype, value.span)),))
    if value.is_const:
        return const(value.value, dtype)
    if value.dtype in _WIDE and dtype not in _WIDE and value.op in _KEEP_LOW_BITS:
        return convert(binary(value.op, *(convert(arg, "int32") for arg in value.args)), dtype)
    return make("cast", dtype, (value,), bounds=value.span if fits(value.span, dtype) else None)


def _only_widens(cast: Expr) -> bool:
    (source,) = cast.args
    is_narrow = source.dtype in LIMITS and source.dtype not in _WIDE
    return is_narrow and cast.dtype in INTEGERS and fits(source.span, cast.dtype)


def reduced(kind: str, element: Expr, counts: Span) -> Span:
    """The range of a reduction over a number of elements in `counts`, and of its partial sums."""
    span = limits = LIMITS[element.dtype]
    if kind == "sum":
        span = _RULES["mul"](element.span, (0, max(counts[1], 0)))
    elif kind == "prod":
        # 64 factors of two already overflow every type.
        most = max(_size(element.span), 1) ** min(max(counts[1], 0), 64)
        span = -most if element.low < 0 else 0, most
    elif counts[0] > 0:
        span = element.span
    return span if fits(span, element.dtype) else limits
