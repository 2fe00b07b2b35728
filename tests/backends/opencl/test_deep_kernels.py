"""The deepest kernels that fusion makes compile within Python's usual recursion limit."""

import sys

import numpy as np
import pytest

import clmlc
from clmlc import ir
from clmlc.graph import elementwise
from clmlc.passes.fusion import MOST_FUSED_OPS

USUAL_LIMIT = 1000
# Name: the dtype, and one link of a chain.
LINKS = {
    "lanes merged into vectors": ("float32", lambda y, x: elementwise("gelu_tanh", y)),
    "a long formula": ("int32", lambda y, x: elementwise("power", y, x)),
    "nested branches": ("float32", lambda y, x: ir.concatenate([y, *[x] * 31], 3)),
}


def chain(name):
    dtype, link = LINKS[name]
    x = ir.var("x", (1, 4, 1, 2), dtype)
    y = ir.nn.max_pool2d(x) if dtype == "float32" else x
    for _ in range(MOST_FUSED_OPS):
        y = link(y, x)
    return ir.Function([x], y)


@pytest.fixture(autouse=True)
def usual_limit():
    """Some libraries raise it as they are imported."""
    found = sys.getrecursionlimit()
    sys.setrecursionlimit(USUAL_LIMIT)
    yield
    sys.setrecursionlimit(found)


@pytest.mark.parametrize("name", LINKS)
def test_the_limit_is_enough_and_stays_as_it_was(name):
    module = clmlc.compile(chain(name))
    assert sys.getrecursionlimit() == USUAL_LIMIT
    assert max(len(step.ops) for step in module.steps) >= MOST_FUSED_OPS - 1


def test_a_deep_kernel_is_right():
    x = expected = np.linspace(2, 5, 8, dtype=np.float32).reshape(1, 4, 1, 2)
    for _ in range(MOST_FUSED_OPS):
        inner = np.sqrt(2 / np.pi) * (expected + 0.044715 * expected**3)
        expected = 0.5 * expected * (1 + np.tanh(inner))
    actual = clmlc.compile(chain("lanes merged into vectors"))(x)
    clmlc.testing.assert_close(actual, expected, 1e-5)
