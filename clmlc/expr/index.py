"""Index arithmetic in a canonical form: a sum of atoms with whole coefficients.

Blocked layouts and fused reshapes produce chains of divisions and remainders. Most of them vanish
once the range of every term is known.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

from clmlc.expr.core import INDEX, Expr, const, lift, make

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
    if offset == 0 and list(terms.values()) == [1]:
        return atoms[0]
    low = offset + sum(f * (atom.low if f > 0 else atom.high) for atom, f in terms.items())
    high = offset + sum(f * (atom.high if f > 0 else atom.low) for atom, f in terms.items())
    coefficients = tuple(terms[atom] for atom in atoms)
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


def smaller(left: Expr, right: Expr) -> Expr:
    if left.high <= right.low or right.high <= left.low:
        return left if left.high <= right.low else right
    bounds = (min(left.low, right.low), min(left.high, right.high))
    return make("min", INDEX, (left, right), bounds=bounds)


def larger(left: Expr, right: Expr) -> Expr:
    if left.high <= right.low or right.high <= left.low:
        return right if left.high <= right.low else left
    bounds = (max(left.low, right.low), max(left.high, right.high))
    return make("max", INDEX, (left, right), bounds=bounds)


def clamp(index: Expr, extent: int) -> Expr:
    """The nearest index in `range(extent)`."""
    return smaller(larger(index, const(0)), const(extent - 1))


def inside(index: Expr, extent: int) -> Expr:
    return (index >= 0) & (index < extent)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, conditions, const(True, "bool"))


def ravel(index: Sequence[Expr | int], shape: Sequence[int]) -> Expr:
    """The row-major position of an index."""
    position = const(0)
    for coordinate, extent in zip(index, shape, strict=True):
        position = add(scale(position, extent), lift(coordinate))
    return position


def unravel(position: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    """The index of a row-major position. The first long axis does not wrap."""
    index = []
    for axis, extent in enumerate(shape):
        coordinate = floordiv(position, math.prod(shape[axis + 1 :]))
        outermost = extent > 1 and math.prod(shape[:axis]) == 1
        index.append(coordinate if outermost else mod(coordinate, extent))
    return tuple(index)


BINARY_RULES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": add,
    "sub": lambda left, right: add(left, scale(right, -1)),
    "mul": multiply,
    "floordiv": lambda left, right: floordiv(left, right.value),
    "mod": lambda left, right: mod(left, right.value),
    "lt": less,
    "le": lambda left, right: less(left, add(right, const(1))),
    "eq": equal,
}
