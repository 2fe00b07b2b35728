import operator

import pytest
from hypothesis import strategies as st

from clmlc import expr
from clmlc.expr.vectors import vectorize
from tests.support.sweeps import drawn

EXTENTS = {"a": 7, "b": 4, "c": 24}
OPERATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "scale": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
}

trees = st.recursive(
    st.sampled_from(list(EXTENTS)) | st.integers(-9, 9),
    lambda inner: (
        st.tuples(st.sampled_from(["add", "sub", "min", "max"]), inner, inner)
        | st.tuples(st.just("scale"), inner, st.sampled_from([-3, 2, 4, 6, 8, 12]))
        | st.tuples(st.sampled_from(["floordiv", "mod"]), inner, st.integers(1, 12))
    ),
    max_leaves=8,
)
points = st.fixed_dictionaries({name: st.integers(0, n - 1) for name, n in EXTENTS.items()})


def fold(tree, leaf, operations):
    if not isinstance(tree, tuple):
        return leaf(tree)
    op, left, right = tree
    second = right if op in ("scale", "floordiv", "mod") else fold(right, leaf, operations)
    return operations[op](fold(left, leaf, operations), second)


def symbolic(tree):
    return fold(
        tree,
        lambda leaf: expr.variable(leaf, EXTENTS[leaf]) if leaf in EXTENTS else expr.const(leaf),
        {**OPERATIONS, "min": expr.minimum, "max": expr.maximum},
    )


def in_python(tree, point):
    return fold(tree, lambda leaf: point.get(leaf, leaf), {**OPERATIONS, "min": min, "max": max})


def evaluate(value, point):
    args = [evaluate(arg, point) for arg in value.args]
    if value.op == "sum":
        return sum(map(operator.mul, args, value.value[0])) + value.value[1]
    if value.op in ("floordiv", "mod"):
        return OPERATIONS[value.op](args[0], value.value)
    if value.op in ("const", "var"):
        return point.get(value.value, value.value)
    return {"min": min, "max": max, "lt": operator.lt}[value.op](*args)


@drawn(trees, trees, points, quick=400, slow=1500)
def test_simplification_keeps_values_and_bounds(first, second, point):
    index, wanted = symbolic(first), in_python(first, point)
    assert evaluate(index, point) == wanted
    assert index.low <= wanted <= index.high
    assert evaluate(index < symbolic(second), point) == (wanted < in_python(second, point))


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (1, 8, 1, 12), (6, 4), (1, 1, 9)])
def test_ravel_undoes_unravel(shape):
    size = 1
    for extent in shape:
        size *= extent
    position = expr.variable("p", size)
    assert expr.ravel(expr.unravel(position, shape), shape) is position


def test_a_blocked_channel_needs_no_division():
    piece = expr.variable("s", 16)
    assert (piece * 4 + 3) // 4 is piece
    assert (piece * 4 + 3) % 4 is expr.const(3)
    assert (piece * 4 + 3) // 8 is piece // 2
    assert (piece * 4 + 1 < 8) is (piece * 4 + 3 < 8)


def test_four_neighbouring_loads_become_one():
    memory, item = expr.Memory("m", "float32", 64), expr.variable("i", 15)
    assert vectorize([expr.load(memory, item * 4 + n) for n in range(4)]).op == "load"
    assert vectorize([expr.load(memory, item * 4 + n + 1) for n in range(4)]).op == "vector"
