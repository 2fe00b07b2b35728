"""The expression node, and the rules by which its operators simplify as they build.

Equal expressions are one object, so sharing is found by identity.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable
from typing import Any

from attrs import field, frozen

from clmlc.expr.spans import INDEX, INTEGERS, LIMITS, RANGE_RULES, WIDE, Span, fits, hull, narrowed

Number = bool | int | float


@frozen(cache_hash=True)
class Memory:
    """A kernel argument."""

    name: str
    dtype: str
    elements: int
    image_size: tuple[int, int] | None = None
    in_constant_memory: bool = False
    span: Span | None = field(default=None, repr=False)
    """Of every integer that a read can give, if more is known than the dtype."""

    @property
    def loaded_dtype(self) -> str:
        return "float32" if self.dtype == "float16" else self.dtype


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
    label = repr(value) if isinstance(value, float) else value
    key = (op, dtype, args, label, bounds, lanes)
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
    # Layers that differ only in the values of a table are to share a program.
    ends = bounds if dtype == INDEX else LIMITS[INDEX]
    node.fingerprint = hash(
        (_checksum(op, dtype, label), *ends, *[arg.fingerprint for arg in args])
    )
    with _interning:
        return _interned.setdefault(key, node)


@functools.lru_cache(1 << 12, typed=True)
def _checksum(op: str, dtype: str, label: Hashable) -> int:
    return zlib.crc32(f"{op}{dtype}{label}".encode())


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
    beside = left if isinstance(left, Expr) else right
    dtype = beside.dtype if isinstance(beside, Expr) else INDEX
    first, second = lift(left, dtype), lift(right, dtype)
    if first.dtype != second.dtype:
        raise TypeError(f"Cannot combine {first.dtype} with {second.dtype}; cast one.")
    return first, second


def _within_float32(value: float) -> float:
    return math.copysign(math.inf, value) if abs(value) > 3.4028235677973366e38 else value


def _apply(op: str, left: Expr | Number, right: Expr | Number) -> Expr:
    first, second = lift_pair(left, right)
    if first.dtype == INDEX:
        return _INDEX_RULES[op](first, second)
    if first.dtype in INTEGERS:
        return binary(op, first, second)
    return make(op, "bool" if op in ("lt", "le", "eq") else first.dtype, (first, second))


# Indices have a canonical form: a sum of atoms with whole coefficients. Blocked layouts and fused
# reshapes produce chains of divisions and remainders, of which ranges remove most.

Terms = dict[Expr, int]
# The lanes and pixels of a tile, and the layers of a model, repeat most of their arithmetic.
_remembered = functools.lru_cache(1 << 14)


def terms_of(index: Expr) -> tuple[Terms, int]:
    """The coefficient of each atom, and the constant."""
    if index.op == "const":
        return {}, index.value
    if index.op == "sum":
        coefficients, offset = index.value
        return dict(zip(index.args, coefficients, strict=True)), offset
    return {index: 1}, 0


def linear(terms: Terms, offset: int) -> Expr:
    terms = {atom: factor for atom, factor in terms.items() if factor}
    rejoined = _rejoin(terms, offset)
    if rejoined is not None:
        return rejoined
    if not terms:
        return const(offset)
    atoms = sorted(terms, key=lambda atom: (-terms[atom], atom.fingerprint))
    coefficients, low, high = tuple(map(terms.__getitem__, atoms)), offset, offset
    if offset == 0 and coefficients == (1,):
        return atoms[0]
    for atom, factor in terms.items():
        low += factor * (atom.low if factor > 0 else atom.high)
        high += factor * (atom.high if factor > 0 else atom.low)
    return make("sum", INDEX, tuple(atoms), (coefficients, offset), (low, high))


def _rejoin(terms: Terms, offset: int) -> Expr | None:
    """Finds `x // d * d + x % d`, also where the quotient is itself a remainder."""
    if len(terms) < 2:
        return None
    for atom, factor in terms.items():
        if atom.op != "mod":
            continue
        whole, divisor = atom.args[0], atom.value
        for other, other_factor in terms.items():
            if other_factor != factor * divisor or other.op not in ("floordiv", "mod"):
                continue
            quotient = floordiv(whole, divisor)
            if other is quotient:
                joined = whole
            elif other.op == "mod" and other is mod(quotient, other.value):
                joined = mod(whole, divisor * other.value)
            else:
                continue
            rest = {a: f for a, f in terms.items() if a is not atom and a is not other}
            return add(linear(rest, offset), scale(joined, factor))
    return None


@_remembered
def add(left: Expr, right: Expr) -> Expr:
    terms, offset = terms_of(left)
    more, more_offset = terms_of(right)
    for atom, factor in more.items():
        terms[atom] = terms.get(atom, 0) + factor
    return linear(terms, offset + more_offset)


@_remembered
def scale(index: Expr, factor: int) -> Expr:
    if factor == 1:
        return index
    terms, offset = terms_of(index)
    return linear({atom: f * factor for atom, f in terms.items()}, offset * factor)


def multiply(left: Expr, right: Expr) -> Expr:
    if left.is_const:
        return scale(right, left.value)
    if right.is_const:
        return scale(left, right.value)
    corners = [a * b for a in (left.low, left.high) for b in (right.low, right.high)]
    return make("mul", INDEX, (left, right), bounds=(min(corners), max(corners)))


def _split(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`quotient` and `rest` with `index == quotient * divisor + rest`."""
    terms, offset = terms_of(index)
    quotient = {atom: f // divisor for atom, f in terms.items() if f % divisor == 0}
    rest = {atom: f for atom, f in terms.items() if f % divisor}
    return linear(quotient, offset // divisor), linear(rest, offset % divisor)


def _common_factor(index: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """A factor of `divisor` with `index == coarse * factor + fine` and `0 <= fine < factor`."""
    factors = {math.gcd(f, divisor) for f in terms_of(index)[0].values()}
    for factor in sorted(factors - {1, divisor}, reverse=True):
        coarse, fine = _split(index, factor)
        if fine.low >= 0 and fine.high < factor:
            return factor, coarse, fine
    return None


@_remembered
def floordiv(index: Expr, divisor: int) -> Expr:
    quotient, rest = _split(index, divisor)
    low, high = rest.low // divisor, rest.high // divisor
    if low == high:
        return add(quotient, const(low))
    if common := _common_factor(rest, divisor):
        return add(quotient, floordiv(common[1], divisor // common[0]))
    if rest.op == "floordiv":
        return add(quotient, floordiv(rest.args[0], rest.value * divisor))
    if rest.op == "mod" and rest.value % divisor == 0:
        return add(quotient, mod(floordiv(rest.args[0], divisor), rest.value // divisor))
    return add(quotient, make("floordiv", INDEX, (rest,), divisor, (low, high)))


@_remembered
def mod(index: Expr, divisor: int) -> Expr:
    rest = _split(index, divisor)[1]
    if rest.low // divisor == rest.high // divisor:
        return add(rest, const(-(rest.low // divisor) * divisor))
    if common := _common_factor(rest, divisor):
        factor, coarse, fine = common
        return add(scale(mod(coarse, divisor // factor), factor), fine)
    if rest.op == "mod" and rest.value % divisor == 0:
        return mod(rest.args[0], divisor)
    return make("mod", INDEX, (rest,), divisor, (0, divisor - 1))


@_remembered
def less(left: Expr, right: Expr) -> Expr:
    difference = add(left, scale(right, -1))
    if difference.high < 0 or difference.low >= 0:
        return const(difference.high < 0, "bool")
    # Dividing by the common factor gives the four lanes of a texel the same test.
    terms, offset = terms_of(difference)
    factor = math.gcd(*terms.values())
    terms, limit = {atom: f // factor for atom, f in terms.items()}, -(offset // factor)
    if all(f < 0 for f in terms.values()):
        return make("lt", "bool", (const(-limit), linear({a: -f for a, f in terms.items()}, 0)))
    return make("lt", "bool", (linear(terms, 0), const(limit)))


def equal(left: Expr, right: Expr) -> Expr:
    difference = add(left, scale(right, -1))
    if difference.is_const or difference.low > 0 or difference.high < 0:
        return const(difference.low == difference.high == 0, "bool")
    return make("eq", "bool", (left, right))


_INDEX_RULES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": add,
    "sub": lambda left, right: add(left, scale(right, -1)),
    "mul": multiply,
    "floordiv": lambda left, right: floordiv(left, right.value),
    "mod": lambda left, right: mod(left, right.value),
    "lt": less,
    "le": lambda left, right: less(left, add(right, const(1))),
    "eq": equal,
}


# Adreno's compilers E031.38 and E031.41 are reported to miscompile chains of 64-bit arithmetic. So
# a 64-bit element that fits is a 32-bit expression under a cast, which its users look through.

_COMPARISONS = ("lt", "le", "eq")
_KEEP_LOW_BITS = ("add", "sub", "mul", "bit_and", "bit_or", "bit_xor")
"""The low bits of their results depend only on the low bits of their operands."""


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
    span = RANGE_RULES[op](left.span, right.span)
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
    if value.dtype in WIDE and dtype not in WIDE and value.op in _KEEP_LOW_BITS:
        return convert(binary(value.op, *(convert(arg, "int32") for arg in value.args)), dtype)
    return make("cast", dtype, (value,), bounds=value.span if fits(value.span, dtype) else None)


def _only_widens(cast: Expr) -> bool:
    (source,) = cast.args
    is_narrow = source.dtype in LIMITS and source.dtype not in WIDE
    return is_narrow and cast.dtype in INTEGERS and fits(source.span, cast.dtype)
