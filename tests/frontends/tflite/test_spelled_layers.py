"""Attention and group norms as TFLite's converters spell them."""

import numpy as np
import pytest

from tests.support.attention_layers import assert_fused, window
from tests.support.dialects import Tflite
from tests.support.sweeps import covering
from tests.support.tflite_builder import SAME, options


class WithKeywords:
    """Takes an operator's options as the fuzzer's builder does."""

    def __init__(self, m):
        self.m, self.const = m, m.const

    def __getattr__(self, op):
        def add(*inputs, dtype="float32", **fields):
            table = options(fields.pop("options"), **fields) if fields else None
            return getattr(self.m, op)(*inputs, options=table, dtype=dtype)

        return add


@pytest.fixture
def d(m):
    return Tflite(WithKeywords(m))


def keras_mask(m, d, scores):
    seen = m.CAST(m.input(value=np.arange(9) < [[[[9]]], [[[4]]]], dtype="bool"))
    return d.softmax(d.add(scores, d.multiply(d.subtract(d.number(1), seen), d.number(-1e9))))


def selected(m, d, scores, after=2):
    return d.where(m.const(window(7, 9, 3, after), "bool"), scores, d.number(-np.inf))


WEIGHTS = {
    "keras": keras_mask,
    "selected": lambda m, d, s: d.softmax(selected(m, d, s)),
    "safe": lambda m, d, s: d.safe_softmax(selected(m, d, s, -1)),
    "beta": lambda m, d, s: m.SOFTMAX(s, options=options("Softmax", beta=0.4)),
}


@covering(("weights", WEIGHTS), ("adjoints", range(4)))
def test_attention(m, d, weights, adjoints):
    adjoint_q, adjoint_k = divmod(adjoints, 2)
    q = d.transpose(m.input(2, 7, 3, 5), [0, 2, 3, 1] if adjoint_q else [0, 2, 1, 3])
    k = d.transpose(m.input(2, 9, 3, 5), [0, 2, 1, 3] if adjoint_k else [0, 2, 3, 1])
    scores = d.matmul(d.multiply(q, d.number(0.6)), k, 4, (adjoint_q, adjoint_k))
    p, v = WEIGHTS[weights](m, d, scores), d.transpose(m.input(2, 9, 3, 6), [0, 2, 1, 3])
    mixed = d.matmul(v, p, 4, (True, True)) if adjoint_q else d.matmul(p, v)
    module = m.check(d.transpose(mixed, [0, 2, 1, 3]))
    assert_fused(module, banded=weights in ("selected", "safe"))
    assert len(module.steps) == 1 or weights == "keras"


@covering(("size", [3, 1, 2, 4, 10]), ("precision", ["float32", "float16_acc32"]))
def test_group_norm(m, d, size, precision):
    def conv(x, inputs, outputs):
        geometry = options("Conv2D", padding=SAME, strideH=1, strideW=1)
        return m.CONV_2D(x, m.weight(outputs, 1, 1, inputs), m.weight(outputs), options=geometry)

    x = d.reshape(conv(m.input(2, 5, 7, 3), 3, 3 * size), [2, 5, 7, 3, size])
    x = d.subtract(x, d.reduce("mean", x, [1, 2, 4]))
    variance = d.add(d.reduce("mean", m.SQUARE(x), [1, 2, 4]), d.number(1e-3))
    y = d.multiply(x, d.multiply(m.RSQRT(variance), m.weight(3, size)))
    y = d.reshape(d.add(y, m.weight(3, size)), [2, 5, 7, 3 * size])
    module = m.check(conv(y, 3 * size, 5), precision=precision)
    assert not any("reshape" in step.ops for step in module.steps)
