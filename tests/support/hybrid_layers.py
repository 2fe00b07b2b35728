"""Small networks whose kernels store several results, or move between images and tokens."""

from tests.support.attention_layers import flipped
from tests.support.onnx_builder import Model
from tests.support.transformer_layers import dense


def norm(m, x, width):
    return m.LayerNormalization(x, m.weight(width, low=0.5), m.weight(width), name="norm")


def rolled(m, x, axis, shift):
    ends = ((shift, 10_000), (0, shift))
    return m.Concat(*(m.Slice(x, m.ints(a), m.ints(b), m.ints(axis)) for a, b in ends), axis=axis)


def hybrid(channels=8, sides=(10, 13)):
    """Attention, a residual with its norm, a split group norm, and products between images."""
    m = Model()
    image = m.conv(m.input(1, 3, *sides), 3, channels, 1, name="stem")
    groups = m.InstanceNormalization(m.Reshape(image, m.ints(1, 2, -1)), m.weight(2), m.weight(2))
    x = m.Reshape(groups, m.ints(1, channels, *sides))
    x = m.Transpose(m.Reshape(m.Relu(x), m.ints(1, channels, -1)), perm=[0, 2, 1])
    x = m.Sub(x, m.ReduceMean(x, axes=[1]), name="embedded")
    y = norm(m, x, channels)
    q, k, v = (
        m.Transpose(m.Reshape(dense(m, y, channels, 12), m.ints(1, -1, 2, 6)), perm=[0, 2, 1, 3])
        for _ in range(3)
    )
    weights = m.Softmax(m.MatMul(q, flipped(m, k), name="scores"), name="weights")
    y = m.Transpose(m.MatMul(weights, v, name="mixed"), perm=[0, 2, 1, 3])
    y = m.Add(dense(m, m.Reshape(y, m.ints(1, -1, 12)), 12, channels), x)
    y = m.Reshape(m.Transpose(y, perm=[0, 2, 1]), m.ints(1, channels, *sides))
    return m, m.conv(y, channels, 5, 1, name="head")
