"""Attention in plain ONNX ops, and what shows that it was fused."""

import numpy as np

from tests.support.transformer_layers import number


def operands(m, queries=7, keys=9, depth=5, width=6, batch=(2, 3)):
    return (
        m.input(*batch, queries, depth),
        m.input(*batch, keys, depth),
        m.input(*batch, keys, width),
    )


def flipped(m, x):
    return m.Transpose(x, perm=[0, 1, 3, 2])


def scores_of(m, q, k, scale=0.7):
    return m.Mul(m.MatMul(q, flipped(m, k)), number(m, scale))


def safe_softmax(m, scores):
    weights = m.Softmax(scores)
    return m.Where(m.IsNaN(weights), number(m, 0), weights)


def window(queries, keys, before=np.inf, after=0):
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    return (-before <= ahead) & (ahead <= after)


def additive(m, seen, fill=-np.inf):
    return number(m, np.where(seen, 0, fill))


def fused(module):
    """The steps that hold a whole attention layer, or the last of its two."""
    whole = (step for step in module.steps if {"matmul", "attention"} <= set(step.ops))
    return [step for step in whole if not step.name.startswith("attention_parts")]


def grouped(m, queries, keys, depth, width, key_heads=2, sharing=3):
    """As PyTorch exports `repeat_kv`."""

    def repeated(size):
        spread = m.Expand(m.input(2, key_heads, 1, keys, size), m.ints(1, 1, sharing, 1, 1))
        return m.Reshape(spread, m.ints(2, key_heads * sharing, keys, size))

    return m.input(2, key_heads * sharing, queries, depth), repeated(depth), repeated(width)


def assert_fused(module, layers=1, banded=None):
    steps = fused(module)
    assert len(steps) == layers, [step.ops for step in module.steps]
    assert not any("softmax" in step.ops for step in module.steps)
    assert banded is None or all(("band" in step.ops) == banded for step in steps)


def assert_linear(module, tokens):
    """Not even a mask of bools is stored for each query and key."""
    assert max(np.prod(tensor.shape) for tensor in module.tensors) < tokens**2 / 4
    assert module.peak_memory < tokens**2
