"""A layer for each template, and a check of it at random knobs."""

import numpy as np
import onnx

from tests.support.comparing import TIGHT, assert_same
from tests.support.knobs import with_knobs
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.packed_layers import packed
from tests.support.targets import BUFFERS, TEXTURES


def suppression(m, _):
    """The boxes overlap so little that every class fills its three rows."""
    corners = m.rng.uniform(0, 1, (2, 45, 2))
    boxes = m.input(value=np.concatenate([corners, corners + 0.4], -1).astype(np.float32))
    # Scores that halves tell apart, so that no precision changes their order.
    scores = m.input(value=m.rng.permutation(270).reshape(2, 3, 45).astype(np.float32) / 256)
    kept = m.NonMaxSuppression(boxes, scores, m.ints(3), m.const([0.1], "f"))
    return m.Cast(kept, to=onnx.TensorProto.FLOAT)


def attention(m, x):
    """33 queries, 77 keys and heads of 6 and 18, with a bias and a band."""
    q, k, v = (m.Reshape(x, m.ints(2, -1, size)) for size in (42, 18, 18))
    q, k = m.MatMul(q, m.weight(42, 6)), m.MatMul(k, m.weight(18, 6))
    scores = m.Add(m.MatMul(q, m.Transpose(k, perm=[0, 2, 1])), m.weight(2, 1, 77))
    ahead = np.arange(77) - np.arange(33)[:, None]
    band = np.where((ahead > -9) & (ahead < 47), 0, -np.inf)
    return m.MatMul(m.Softmax(m.Add(scores, m.const(band, "f")), axis=-1), v)


LAYERS = {
    "attention": attention,
    "conv": lambda m, x: m.conv(x, 22, 22),
    "winograd": lambda m, x: m.conv(x, 22, 22),
    "sparse": lambda m, x: m.Conv(
        x,
        m.const(m.rng.standard_normal((22, 22, 1, 1)) * (m.rng.random((22, 22, 1, 1)) < 0.4), "f"),
    ),
    "conv_1x1": lambda m, x: m.conv(x, 22, 22, 1),
    "depthwise": lambda m, x: m.conv(x, 1, 22, group=22),
    "conv_transpose": lambda m, x: m.ConvTranspose(x, m.weight(22, 9, 3, 4), strides=[2, 2]),
    "matmul": lambda m, x: m.MatMul(m.Reshape(x, m.ints(7, 396)), m.weight(396, 21)),
    "matvec": lambda m, x: m.MatMul(
        m.Reshape(x, m.ints(7, 396)), packed(m, (396, 21), 0, 1, "uint4 short blocks")
    ),
    "pool": lambda m, x: m.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
    "reduction": lambda m, x: m.Softmax(m.Add(x, m.ReduceMean(x, axes=[2, 3])), axis=1),
    "suppression": suppression,
    "generic": lambda m, x: m.Concat(x, x, axis=1),
}
SETTINGS = [
    (TEXTURES, "float32"),
    (BUFFERS, "float32"),
    (TEXTURES, "float16"),
    (BUFFERS, "float16"),
]


def check_random_knobs(name, target, precision, seeds):
    m = Model()
    x = m.MaxPool(m.input(2, 22, 9, 7), kernel_shape=[1, 1])
    y = LAYERS[name](m, x)
    y = m.Add(y, x) if name in ("conv", "conv_1x1", "depthwise", "pool") else y
    model = m.proto(m.Tanh(m.Mul(y, m.const(0.2, "f"))) if name == "matmul" else m.Softplus(y))
    expected = onnxruntime_outputs(model, m.feeds)
    for seed in seeds:
        module = with_knobs(model, name, target, precision, seed)
        assert_same(module.run(m.feeds), expected, TIGHT[precision])
