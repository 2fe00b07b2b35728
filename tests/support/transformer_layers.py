"""Norms, attention and an encoder in plain ONNX ops, as exporters spell them."""

import numpy as np

from tests.support.onnx_builder import Model

FLOAT_MIN = np.finfo(np.float32).min


def number(m, value):
    return m.const(value, np.float32)


def mean(m, x, axes=(-1,)):
    return m.ReduceMean(x, axes=axes)


def square(m, x):
    return m.Pow(x, number(m, 2))


OVER_ROOT = {
    "divide": lambda m, d, v: m.Div(d, m.Sqrt(v)),
    "one_over": lambda m, d, v: m.Mul(d, m.Div(number(m, 1), m.Sqrt(v))),
    "reciprocal": lambda m, d, v: m.Mul(m.Reciprocal(m.Sqrt(v)), d),
    "negative_power": lambda m, d, v: m.Mul(d, m.Pow(v, number(m, -0.5))),
    "half_power": lambda m, d, v: m.Div(d, m.Pow(v, number(m, 0.5))),
}


def layer_norm(m, x, width, over_root=OVER_ROOT["divide"], epsilon=1e-5):
    variance = mean(m, square(m, m.Sub(x, mean(m, x))))
    y = over_root(m, m.Sub(x, mean(m, x)), m.Add(variance, number(m, epsilon)))
    return m.Add(m.Mul(y, m.weight(width, low=0.5)), m.weight(width))


def erf_gate(m, x, root=1.4142135):
    return m.Add(m.Erf(m.Div(x, number(m, root))), number(m, 1))


BATCH, TOKENS, HEADS, DEPTH = 2, 7, 3, 6
WIDTH = HEADS * DEPTH


def dense(m, x, inputs, outputs, bias=True):
    bound = (3 / inputs) ** 0.5
    y = m.MatMul(x, m.weight(inputs, outputs, low=-bound, high=bound))
    return m.Add(m.weight(outputs), y) if bias else y


def heads(m, x, perm=(0, 2, 1, 3)):
    return m.Transpose(m.Reshape(x, m.ints(BATCH, TOKENS, HEADS, DEPTH)), perm=perm)


def attention(m, x, mask, style):
    """`eager` scales the scores. The others scale Q and K, as PyTorch's exporters do."""
    if style == "packed":
        packed = m.Reshape(dense(m, x, WIDTH, 3 * WIDTH), m.ints(BATCH, TOKENS, 3, WIDTH))
        packed = m.Transpose(packed, perm=[2, 0, 1, 3])
        q, k, v = (m.Gather(packed, m.const(n, np.int64)) for n in (0, 1, -1))
    else:
        q, k, v = (dense(m, x, WIDTH, WIDTH, bias) for bias in (True, style == "eager", True))
    q, k, v = heads(m, q), heads(m, k, (0, 2, 3, 1)), heads(m, v)
    if style == "eager":
        scores = m.Div(m.MatMul(q, k), number(m, DEPTH**0.5))
    else:
        scores = m.MatMul(m.Mul(q, number(m, DEPTH**-0.25)), m.Mul(k, number(m, DEPTH**-0.25)))
    weights = m.Softmax(m.Add(scores, mask))
    if style == "sdpa":
        weights = m.Where(m.IsNaN(weights), number(m, 0), weights)
    mixed = m.Transpose(m.MatMul(weights, v), perm=[0, 2, 1, 3])
    return dense(m, m.Reshape(mixed, m.ints(BATCH, TOKENS, WIDTH)), WIDTH, WIDTH)


def encoder(style, layers):
    m = Model()
    x = m.input(BATCH, TOKENS, WIDTH)
    visible = m.input(value=np.arange(TOKENS) < np.reshape([TOKENS, 4], (BATCH, 1, 1, 1)))
    mask = m.Mul(m.Sub(number(m, 1), m.Cast(visible, to=1)), number(m, FLOAT_MIN))
    for _ in range(layers):
        x = layer_norm(m, m.Add(attention(m, x, mask, style), x), WIDTH)
        hidden = dense(m, x, WIDTH, 2 * WIDTH)
        hidden = m.Mul(m.Mul(hidden, erf_gate(m, hidden)), number(m, 0.5))
        x = layer_norm(m, m.Add(dense(m, hidden, 2 * WIDTH, WIDTH), x), WIDTH)
    return m, x
