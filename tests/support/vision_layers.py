"""The usual layers of a vision network, and a small classifier of them."""

import numpy as np


def relu6(m, x):
    return m.Clip(x, m.const(0, np.float32), m.const(6, np.float32))


def norm(m, x, channels):
    scale, variance = (m.weight(channels, low=0.5, high=2) for _ in range(2))
    return m.BatchNormalization(x, scale, m.weight(channels), m.weight(channels), variance)


def depthwise(m, x, channels, **attributes):
    weight = m.weight(channels, 1, 3, 3)
    return m.Conv(x, weight, m.weight(channels), group=channels, **attributes)


def dense(m, x, inputs, outputs):
    bound = (3 / inputs) ** 0.5
    return m.Gemm(x, m.weight(outputs, inputs, low=-bound, high=bound), m.weight(outputs), transB=1)


def classifier(m):
    x = m.Relu(norm(m, m.conv(m.input(1, 3, 24, 20), 3, 10, strides=[2, 2]), 10))
    x = m.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = m.Relu(m.Add(norm(m, m.conv(relu6(m, m.conv(x, 10, 14, 1)), 14, 10), 10), x))
    x = relu6(m, depthwise(m, x, 10, strides=[2, 2], pads=[0, 1, 1, 1]))
    return [m.Softmax(dense(m, m.Flatten(m.GlobalAveragePool(x)), 10, 7), axis=1)]
