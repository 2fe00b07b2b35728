"""Random integer expressions and graphs: every value is exact, and lies in its proven range."""

import operator
import random

import numpy as np
from hypothesis import strategies as st

import clmlc
from clmlc import expr, ir
from clmlc.expr.spans import INTEGERS
from clmlc.expr.values import may_wrap
from clmlc.graph import Status, constant, elementwise, post_order
from clmlc.graph.elementwise_formulas import FORMULAS
from clmlc.graph.interpreter import evaluate
from clmlc.ops import gather, movement, reduction, scatter, sorting
from clmlc.ops.bounds import KernelBounds
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.cumulative import cumulative
from tests.support.sweeps import drawn, mostly_slow

POWERS = [2**n for n in (0, 3, 5, 7, 15, 16, 31, 32, 63, 64)]
EDGES = sorted({n + step for power in POWERS for n in (power, -power) for step in (-1, 0, 1)})
DTYPES = ["int64"] * 6 + ["uint64"] * 2 + list(INTEGERS)
FUNCTIONS = [name for name, formula in FORMULAS.items() if "i" in formula.accepts]
LARGEST_EXPONENT = 127
"""A power wraps as in NumPy only up to this one."""


def edges_of(dtype):
    return [n for n in EDGES if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max]


def wrapped(number, dtype):
    return np.array(number % 2**64, np.uint64).astype(dtype).item()


def towards_zero(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


IN_C = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": towards_zero,
    "rem": lambda a, b: a - b * towards_zero(a, b), "shl": operator.lshift, "shr": operator.rshift,
    "bit_and": operator.and_, "bit_or": operator.or_, "bit_xor": operator.xor, "lt": operator.lt,
    "le": operator.le, "eq": operator.eq, "and": min, "or": max, "not": operator.not_,
    "cast": int, "select": lambda condition, a, b: a if condition else b,
}  # fmt: skip


def run_as_c(value, known):
    """Computes the sides that are not chosen too, as a kernel does."""
    if value not in known:
        args = [run_as_c(arg, known) for arg in value.args]
        if value.op in ("shl", "shr"):
            args[1] %= max(np.iinfo(value.dtype).bits, 32)
        exact = value.value if value.is_const else IN_C[value.op](*args)
        known[value] = int(exact) if value.dtype == "bool" else wrapped(exact, value.dtype)
        if value.op in ("div", "rem") or (
            value.op in ("add", "sub", "mul") and not may_wrap(value)
        ):
            assert known[value] == exact, f"{value} overflows"
        assert value.low <= known[value] <= value.high, value
    return known[value]


@drawn(st.randoms(use_true_random=True), quick=400, slow=1500)
def test_expressions_keep_values_and_ranges(draw):
    dtype, known, pairs = draw.choice(DTYPES), {}, []
    for number in range(3):
        low, element, high = sorted(draw.choices(edges_of(dtype), k=3))
        element = draw.choice([low, element, high, draw.randint(low, high)])
        load = expr.load(expr.Memory(f"m{number}", dtype, 1, span=(low, high)), expr.const(0))
        known[load] = element
        literal = draw.choice(edges_of(dtype))
        pairs += [(load, np.array([element], dtype))] * 2
        pairs += [(expr.const(literal, dtype), np.array([literal], dtype))]
    for _ in range(8):
        formula = FORMULAS[draw.choice(FUNCTIONS)]
        if np.dtype(dtype).kind not in formula.accepts:
            continue
        values, arrays = zip(*draw.choices(pairs, k=formula.arity), strict=True)
        if formula is FORMULAS["power"] and arrays[1] > LARGEST_EXPONENT:
            continue
        with np.errstate(all="ignore"):
            value, array = formula.lower(*values), formula.reference(*arrays)
        for step in (draw.choice([dtype] * 30 + DTYPES), dtype):
            value, array = expr.cast(value, step), array.astype(step)
            assert (value.dtype, run_as_c(value, known)) == (step, array.item())
        pairs += [(value, array)] * 2


def test_an_extreme_of_no_elements_is_in_its_range():
    def largest(count):
        return expr.reduce_first("max", "n", count, lambda n: expr.cast(n, "int64"))

    count = expr.variable("count", 9)
    assert (largest(count).low, largest(count + 1).span) == (-(2**63), (0, 8))


SHAPE = (3, 11)


def random_graph(draw):
    """Values that start within ranges of all sizes, and inputs that reach their ends."""
    dtype = draw.choice(["int64"] * 4 + ["uint64", "int32"])
    x, scores = ir.var("x", shape=SHAPE, dtype=dtype), ir.var("scores", shape=SHAPE)
    edges = edges_of(dtype)

    def table():
        low, high = sorted(draw.choices(edges, k=2))
        elements = draw.choices([low, high, draw.randint(low, high)], k=33)
        return constant(elements, dtype).value.reshape(SHAPE)

    def positions():
        return sorting.top_k(scores, 11)[1]

    def spread(y):
        return movement.broadcast_to(y, SHAPE)

    def kind():
        return draw.choice(["sum", "prod", "max", "min"])

    def formula(a, b):
        name = draw.choice([f for f in FUNCTIONS if np.dtype(dtype).kind in FORMULAS[f].accepts])
        b = draw.choice([b, b, draw.choice(edges), table()])
        if name == "power":
            b = elementwise("minimum", a, LARGEST_EXPONENT) / 16
        return elementwise(name, *(a, b)[: FORMULAS[name].arity])

    def blocked(a, b):
        images = [movement.reshape(y, (1, 3, 11, 1)) for y in (a, b)]
        pooled = [ir.nn.max_pool2d(ir.concatenate([y, y], 1), (1, 1)) for y in images]
        mixed = ir.concatenate([pooled[0] + 1, pooled[1] * 3], 1)
        return movement.reshape(movement.slice_axes(mixed, {1: slice(4, 7)}), SHAPE)

    moves = [
        *[formula] * 10,
        blocked,
        lambda a, b: cast(a, draw.choice(DTYPES)),
        lambda a, b: where(elementwise("less", a, b), a, table()),
        lambda a, b: spread(reduction.reduce(kind(), a, [draw.randrange(2)], True)),
        lambda a, b: spread(reduction.arg_reduce("max", a, 1, True)),
        lambda a, b: cumulative(kind(), a, 1, draw.random() < 0.3, draw.random() < 0.3),
        lambda a, b: gather.gather_elements(a, cast(b, "int64"), 1),
        lambda a, b: scatter.scatter_elements(a, positions() / 2, b, 1, kind()),
        lambda a, b: scatter.scatter_elements(a, positions(), b, 1),
        lambda a, b: movement.pad_axis(a, 1, (2, -2), draw.choice(edges)),
        lambda a, b: ir.matmul(ir.matmul(a, ir.transpose(b)), a),
    ]
    low, high = sorted(draw.choices(edges, k=2))
    values = [
        x,
        elementwise("minimum", elementwise("maximum", x, low), high),
        where(ir.greater(scores, 0), constant(table()), table()),
        cast(cast(x, draw.choice(["bool", "int8", "uint16", "int32", "uint32"])), dtype),
        cast(positions(), dtype),
    ]
    for _ in range(7):
        values.append(cast(draw.choice(moves)(*draw.choices(values[-6:] + values[:5], k=2)), dtype))
    inputs = {
        "x": np.array(draw.choices(edges, k=33), dtype).reshape(SHAPE),
        "scores": np.array([draw.gauss(0, 1) for _ in range(33)], np.float32).reshape(SHAPE),
    }
    # Without checks, so that a run goes on past bad indices and divisors.
    return ir.Function([x, scores], values[-4:]).reporting(Status()), inputs


@drawn(st.randoms(use_true_random=True), quick=100, slow=300)
def test_tensors_stay_in_their_bounds(draw):
    function, inputs = random_graph(draw)
    nodes, bounds = post_order(function.roots), KernelBounds()
    arrays = evaluate(nodes, {param: inputs[param.name] for param in function.params})
    for node, array in zip(nodes, arrays, strict=True):
        if not node.type.is_float:
            low, high = bounds.of(node)
            assert low <= int(array.min()) and int(array.max()) <= high, node


@mostly_slow("seed", range(60), quick=range(3))
def test_kernels_are_exact(seed):
    function, inputs = random_graph(random.Random(seed))
    actual = clmlc.compile(function, **({} if seed % 3 else {"opt_level": 0})).run(inputs)
    for name, expected in ir.interpret(function, inputs).items():
        np.testing.assert_array_equal(actual[name], expected, strict=True)
