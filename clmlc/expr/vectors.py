"""Merges four scalar expressions into one vector expression.

Ops are traced one lane at a time. Where the lanes have the same structure, this finds the texel
read, the vector load or the shared loop behind them.
"""

from collections.abc import Sequence

from clmlc.expr.core import Expr, make
from clmlc.expr.traversal import Visit, traverse

Lanes = tuple[Expr, ...]
_LANEWISE = {"add", "sub", "mul", "div", "neg", "lt", "le", "eq", "and", "or", "not"}
_VECTOR_FUNCTIONS = {
    "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "fabs", "floor", "ceil", "rint", "sin", "cos",
    "pow", "log1p", "expm1", "fmax", "fmin", "trunc",
}  # fmt: skip


def vectorize(lanes: Sequence[Expr]) -> Expr:
    """`lanes` are four float32 expressions."""
    merged: dict[Lanes, Expr] = {}

    def merge_once(group: Lanes) -> Visit[Lanes, Expr]:
        if group not in merged:
            merged[group] = yield from _merge(group)
        return merged[group]

    return traverse(merge_once, tuple(lanes))


def _merge(group: Lanes) -> Visit[Lanes, Expr]:
    first = group[0]
    if _all_same(group):
        return make("splat", first.dtype, (first,), lanes=4)
    if all(_same_operation(first, other) for other in group):
        columns = list(zip(*(member.args for member in group), strict=True))
        if first.op == "lane" and _is_whole_vector(columns):
            return first.args[0]
        if first.op == "load" and (merged := _vector_load(first, columns)) is not None:
            return merged
        if (shared := _shared_arguments(first, columns)) is not None:
            args = []
            for position, column in enumerate(columns):
                args.append(column[0] if position in shared else (yield column))
            return make(first.op, first.dtype, tuple(args), first.value, lanes=4)
    return make("vector", first.dtype, group, lanes=4)


def aligned_vector(addresses: Sequence[Expr]) -> Expr | None:
    """The position of the aligned group of four that these addresses fill, if they do."""
    position = addresses[0] // 4
    whole = all(address is position * 4 + n for n, address in enumerate(addresses))
    return position if whole else None


def _all_same(group: Sequence[Expr]) -> bool:
    return all(member is group[0] for member in group)


def _same_operation(first: Expr, other: Expr) -> bool:
    return (first.op, first.value, len(first.args)) == (other.op, other.value, len(other.args))


def _is_whole_vector(columns: list[Lanes]) -> bool:
    vectors, positions = columns
    return _all_same(vectors) and all(p.is_const and p.value == n for n, p in enumerate(positions))


def _vector_load(first: Expr, columns: list[Lanes]) -> Expr | None:
    if first.dtype != "float32" or not all(map(_all_same, columns[1:])):
        return None
    position = aligned_vector(columns[0])
    whole, rest = divmod(first.value.elements, 4)
    if position is None or (rest and position.high >= whole):
        return None
    return make("load", "float32", (position, *first.args[1:]), first.value, lanes=4)


def _shared_arguments(first: Expr, columns: list[Lanes]) -> range | None:
    """Which arguments stay scalar in the vector form of this op; None if it has no such form."""
    if first.op in ("select", "branch") and first.dtype == "float32":
        if _all_same(columns[0]):
            return range(1)
        return range(0) if first.op == "select" else None
    if first.op == "reduce" and first.dtype == "float32":
        return range(1, len(columns)) if all(map(_all_same, columns[1:])) else None
    lanewise = first.op in _LANEWISE or (first.op == "call" and first.value in _VECTOR_FUNCTIONS)
    # A true lane of a vector is -1, so bools may only meet logical operators.
    operand = "bool" if first.op in ("and", "or", "not") else "float32"
    if lanewise and all(arg.dtype == operand for column in columns for arg in column):
        return range(0)
    return None
