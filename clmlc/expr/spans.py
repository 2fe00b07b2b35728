"""The ranges of integers, and the 32-bit types in which 64-bit values fit.

A range holds wherever the expression is evaluated, whatever condition it is under. An operation
that may wrap has the whole range of its type.
"""

import itertools
import operator
from collections.abc import Callable

INDEX = "index"
"""The dtype of positions: an `int` with a known range, which never overflows."""
Span = tuple[int, int]
"""Both ends belong to it. Bools are 0 and 1."""
INTEGERS: dict[str, Span] = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}
LIMITS: dict[str, Span] = {**INTEGERS, INDEX: INTEGERS["int32"], "bool": (0, 1)}

WIDE = ("int64", "uint64")


def hull(*spans: Span) -> Span:
    return min(low for low, _ in spans), max(high for _, high in spans)


def fits(span: Span, dtype: str) -> bool:
    low, high = LIMITS[dtype]
    return low <= span[0] and span[1] <= high


def narrowed(dtype: str, *spans: Span) -> str:
    """A 32-bit type in place of a 64-bit one, if it holds these ranges. Else `dtype`."""
    if dtype not in WIDE:
        return dtype
    return next((narrow for narrow in ("int32", "uint32") if fits(hull(*spans), narrow)), dtype)


def at_corners(function: Callable[..., int]) -> Callable[..., Span]:
    """For a function that is monotonic in each operand while the others stand still."""

    def rule(*spans: Span) -> Span:
        values = [int(function(*corner)) for corner in itertools.product(*spans)]
        return min(values), max(values)

    return rule


def equality(a: Span, b: Span) -> Span:
    return int(len({*a, *b}) == 1), int(a[0] <= b[1] and b[0] <= a[1])


def magnitude(span: Span) -> int:
    return max(-span[0], span[1])


def quotient(a: Span, b: Span) -> Span:
    """Towards zero. Callers never divide by zero, though its range may hold one."""
    if b[0] > 0:
        return at_corners(lambda x, y: x // y if x >= 0 else -(-x // y))(a, b)
    return hull(a, (0, 0)) if b[0] == 0 else (-magnitude(a), magnitude(a))


def _remainder(a: Span, b: Span) -> Span:
    most = max(magnitude(b) - 1, 0)
    return max(min(a[0], 0), -most), min(max(a[1], 0), most)


def _any_bits(a: Span, b: Span) -> Span:
    low, high = hull(a, b)
    end = 1 << max(~low, high, 0).bit_length()
    return -end if low < 0 else 0, end - 1


def _common_bits(a: Span, b: Span) -> Span:
    masks = [high for low, high in (a, b) if low >= 0]
    return (0, min(masks)) if masks else _any_bits(a, b)


RANGE_RULES: dict[str, Callable[[Span, Span], Span]] = {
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
