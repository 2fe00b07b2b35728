"""The expression node. Equal expressions are one object, so sharing is found by identity."""

from __future__ import annotations

import functools
import math
import threading
import weakref
import zlib
from collections.abc import Hashable
from typing import Any

from attrs import field, frozen

INDEX = "index"
"""The dtype of positions: an `int` with a known range, which never overflows."""

Number = bool | int | float
Span = tuple[int, int]
"""Both ends belong to it. Bools are 0 and 1."""

INTEGERS: dict[str, Span] = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}
LIMITS: dict[str, Span] = {**INTEGERS, INDEX: INTEGERS["int32"], "bool": (0, 1)}


@frozen
class Memory:
    """A kernel argument."""

    name: str
    dtype: str
    elements: int
    image_size: tuple[int, int] | None = None
    in_constant_memory: bool = False
    span: Span | None = field(default=None, repr=False)
    """Of every integer that a read can give, if more is known than the dtype."""


class Expr:
    """`op` applied to `args`; `value` holds whatever else the op needs.

    `lanes` is 1, or 4 for a vector. `low` and `high` bound all but a float, inclusively.
    """

    __slots__ = (
        "__weakref__", "args", "dtype", "fingerprint", "free", "high", "lanes", "low", "op",
        "value",
    )  # fmt: skip

    op: str
    dtype: str
    args: tuple[Expr, ...]
    value: Any
    lanes: int
    low: int
    high: int
    free: frozenset[Expr]
    """The loop variables that it depends on."""
    fingerprint: int
    """Orders terms in the same way in every process, which `hash` does not."""

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    @property
    def span(self) -> Span:
        return self.low, self.high

    def __repr__(self) -> str:
        if self.op in ("const", "var", "loop_var"):
            return str(self.value)
        extra = "" if self.value is None else f"[{self.value}]"
        return f"{self.op}{extra}({', '.join(map(repr, self.args))})"

    def __bool__(self) -> bool:
        raise TypeError("An expression has no truth value while tracing; use select().")

    def __add__(self, other: Expr | Number) -> Expr:
        return _apply("add", self, other)

    def __radd__(self, other: Number) -> Expr:
        return _apply("add", other, self)

    def __sub__(self, other: Expr | Number) -> Expr:
        return _apply("sub", self, other)

    def __rsub__(self, other: Number) -> Expr:
        return _apply("sub", other, self)

    def __mul__(self, other: Expr | Number) -> Expr:
        return _apply("mul", self, other)

    def __rmul__(self, other: Number) -> Expr:
        return _apply("mul", other, self)

    def __truediv__(self, other: Expr | Number) -> Expr:
        return _apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return _apply("div", other, self)

    def __floordiv__(self, divisor: int) -> Expr:
        return _apply("floordiv", self, divisor)

    def __mod__(self, divisor: int) -> Expr:
        return _apply("mod", self, divisor)

    def __neg__(self) -> Expr:
        return make("neg", self.dtype, (self,)) if self.dtype == "float32" else 0 - self

    def __lt__(self, other: Expr | Number) -> Expr:
        return _apply("lt", self, other)

    def __le__(self, other: Expr | Number) -> Expr:
        return _apply("le", self, other)

    def __gt__(self, other: Expr | Number) -> Expr:
        return _apply("lt", other, self)

    def __ge__(self, other: Expr | Number) -> Expr:
        return _apply("le", other, self)

    def equals(self, other: Expr | Number) -> Expr:
        return _apply("eq", self, other)

    def __and__(self, other: Expr) -> Expr:
        if self.is_const or other.is_const:
            known, rest = (self, other) if self.is_const else (other, self)
            return rest if known.value else known
        return self if self is other else make("and", "bool", (self, other))

    def __or__(self, other: Expr) -> Expr:
        if self.is_const or other.is_const:
            known, rest = (self, other) if self.is_const else (other, self)
            return known if known.value else rest
        return self if self is other else make("or", "bool", (self, other))

    def __invert__(self) -> Expr:
        return const(not self.value, "bool") if self.is_const else make("not", "bool", (self,))


_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()
_NO_VARIABLES: frozenset[Expr] = frozenset()


def make(
    op: str,
    dtype: str,
    args: tuple[Expr, ...] = (),
    value: Hashable = None,
    bounds: Span | None = None,
    lanes: int = 1,
) -> Expr:
    """The node itself, with no simplification."""
    bounds = bounds or LIMITS.get(dtype) or LIMITS[INDEX]
    # Text tells 0.0 from -0.0, and makes NaN equal to itself.
    key = (op, dtype, args, repr(value) if isinstance(value, float) else value, bounds, lanes)
    found = _interned.get(key)
    if found is not None:
        return found
    node = Expr()
    node.op, node.dtype, node.args, node.value, node.lanes = op, dtype, args, value, lanes
    node.low, node.high = bounds
    node.free = _NO_VARIABLES
    for arg in args:
        if arg.op == "loop_var":
            node.free = node.free | {arg}
        elif arg.free:
            node.free = node.free | arg.free
    if op == "reduce":
        node.free = node.free.difference(args[1:])
    elif op == "reduce_first":
        node.free = node.free - {args[1]}
    own = zlib.crc32(f"{op}{dtype}{value}".encode())
    # Layers that differ only in the values of a table are to share a program.
    ends = bounds if dtype == INDEX else LIMITS[INDEX]
    node.fingerprint = hash((own, *ends, *(arg.fingerprint for arg in args)))
    with _interning:
        return _interned.setdefault(key, node)


@functools.lru_cache(1 << 12)
def _index_const(value: int) -> Expr:
    return make("const", INDEX, (), value, (value, value))


def const(value: Number, dtype: str = INDEX) -> Expr:
    if dtype == INDEX:
        return _index_const(int(value))
    if dtype.startswith("float"):
        return make("const", "float32", (), _within_float32(float(value)))
    low, high = LIMITS[dtype]
    whole = bool(value) if dtype == "bool" else (int(value) - low) % (high - low + 1) + low
    return make("const", dtype, (), whole, (int(whole), int(whole)))


def variable(name: str, extent: int, op: str = "var") -> Expr:
    """An index that runs over `range(extent)`."""
    return const(0) if extent == 1 else make(op, INDEX, (), name, (0, extent - 1))


def lift(value: Expr | Number, dtype: str = INDEX) -> Expr:
    return value if isinstance(value, Expr) else const(value, dtype)


def lift_pair(left: Expr | Number, right: Expr | Number) -> tuple[Expr, Expr]:
    """A Python number takes the dtype of the expression beside it."""
    dtype = next((side.dtype for side in (left, right) if isinstance(side, Expr)), INDEX)
    first, second = lift(left, dtype), lift(right, dtype)
    if first.dtype != second.dtype:
        raise TypeError(f"Cannot combine {first.dtype} with {second.dtype}; cast one.")
    return first, second


def _within_float32(value: float) -> float:
    return math.copysign(math.inf, value) if abs(value) > 3.4028235677973366e38 else value


def _apply(op: str, left: Expr | Number, right: Expr | Number) -> Expr:
    first, second = lift_pair(left, right)
    if first.dtype == INDEX:
        from clmlc.expr.index import BINARY_RULES

        return BINARY_RULES[op](first, second)
    if first.dtype in INTEGERS:
        from clmlc.expr.integers import binary

        return binary(op, first, second)
    return make(op, "bool" if op in ("lt", "le", "eq") else first.dtype, (first, second))
