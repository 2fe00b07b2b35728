"""Layers that are deep and wide enough to stage, and windows too long to write out."""

import math

from clmlc.runtime.module import internals
from tests.support.knobs import check_knobs
from tests.support.onnx_builder import Model


def filtered(m, x, inputs, outputs, size, group=1, op="Conv", **attributes):
    bound = (3 * group / inputs / math.prod(size)) ** 0.5
    shape = (outputs, inputs // group) if op == "Conv" else (inputs, outputs // group)
    weight = m.weight(*shape, *size, low=-bound, high=bound)
    return getattr(m, op)(x, weight, m.weight(outputs), group=group, **attributes)


def conv(shape, outputs, size, before=None, after=None, **attributes):
    def make():
        m = Model(20)
        x = m.input(*shape)
        y = filtered(m, before(m, x) if before else x, shape[1], outputs, size, **attributes)
        return m, after(m, x, y) if after else y

    return make


def product(left, right, is_constant=False, is_transposed=False, after=None):
    def make():
        m, bound = Model(20), (3 / left[-1]) ** 0.5
        x, w = (
            m.input(*left),
            (m.weight if is_constant else m.input)(*right, low=-bound, high=bound),
        )
        *batch, rows, columns = range(len(right))
        y = m.MatMul(x, m.Transpose(w, perm=[*batch, columns, rows]) if is_transposed else w)
        return m, after(m, x, y) if after else y

    return make


def gelu(m, x, y):
    return m.Gelu(y)


def _gated(m, x):
    return m.Mul(m.Relu(x), m.Sigmoid(m.input(*m.feeds[x].shape[:2], 1, 1)))


def _pooled(m, x):
    return m.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])


def _joined(m, x, y):
    whole = m.Relu(m.Concat(m.AveragePool(x, kernel_shape=[1, 1]), y, axis=1))
    return m.MaxPool(whole, kernel_shape=[2, 2])


_SAME = {"pads": [1] * 4}
STAGED = {
    "strided": ("conv", conv((2, 38, 9, 11), 22, (3, 2), strides=[2, 1], pads=[1, 0, 2, 1])),
    "broadcast": ("matmul", product((2, 1, 13, 45), (3, 45, 30))),
    "winograd": ("winograd", conv((2, 37, 9, 10), 30, (3, 3), **_SAME)),
    "dilated": ("conv", conv((1, 20, 9, 11), 17, (3, 3), dilations=[2, 3], pads=[2, 3, 2, 3])),
    "grouped": ("conv", conv((1, 54, 7, 6), 96, (3, 3), group=3, **_SAME)),
    "grouped 1x1": ("conv_1x1", conv((2, 38, 5, 6), 32, (1, 1), group=2)),
    "1-D": ("conv", conv((3, 21, 40), 19, (9,), strides=[2], pads=[4, 3])),
    "3-D": ("conv", conv((1, 18, 4, 5, 6), 18, (2, 3, 2), pads=[1, 1, 0, 0, 1, 1])),
    "padded 1x1": ("conv_1x1", conv((2, 70, 7, 6), 21, (1, 1), strides=[2, 1], **_SAME)),
    "gated": ("conv_1x1", conv((2, 42, 6, 7), 18, (1, 1), before=_gated)),
    "pooled": ("conv_1x1", conv((1, 22, 12, 10), 18, (1, 1), before=_pooled)),
    "joined": ("conv", conv((1, 20, 7, 9), 22, (3, 3), after=_joined, **_SAME)),
    "long tail": ("conv", conv((1, 30, 7, 9), 22, (3, 3), after=gelu, **_SAME)),
    "dense": ("matmul", product((3, 11, 263), (263, 37), is_constant=True, after=gelu)),
    "transposed": ("matmul", product((2, 3, 17, 26), (2, 3, 31, 26), is_transposed=True)),
    "inner broadcast": ("matmul", product((2, 3, 9, 33), (2, 1, 33, 16))),
}
"""The template that can stage each, and the layer."""


def check_staged(layer, target, precision, stage, split):
    name, make = STAGED[layer]
    m, y = make()
    module = check_knobs(m, [y], name, target, precision, stage=int(stage), split=int(split))
    assert any("= left0;" in step.source for step in internals(module).plan.steps)
