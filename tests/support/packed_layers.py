"""Layers with quantised weights, in every form that a device holds."""

import numpy as np

from clmlc.frontends import import_model
from clmlc.graph.quantized import quantized_of
from clmlc.ops.convolution import Filter
from clmlc.ops.matmul import MatMul
from clmlc.ops.movement import Take
from clmlc.passes.simplify import simplify
from tests.support.comparing import TIGHT, assert_same
from tests.support.knobs import with_knobs
from tests.support.onnx_builder import Model, onnxruntime_outputs

# Bits, the block (0 for one scale an output), whether signed, zero points, and the scales' type.
FORMS = {
    "int4 blocks": (4, 32, True, False, "float16"),
    "uint8 channels": (8, 0, False, True, "float32"),
    "uint4 short blocks": (4, 12, False, True, "float32"),
    "int8 blocks": (8, 16, True, True, "float16"),
    "int4 channels": (4, 0, True, False, "float32"),
}


def packed(m, shape, depth_axis, output_axis, form, size=0.2):
    """`size` is about that of the largest weight."""
    bits, block, is_signed, has_zeros, scale_type = FORMS[form]
    least, dtype = (-(2 ** (bits - 1)), np.int8) if is_signed else (0, np.uint8)
    grid = [-(-n // block) if a == depth_axis else n for a, n in enumerate(shape) if block]
    grid = grid or [shape[output_axis]]
    codes, zeros = (m.rng.integers(least, least + 2**bits, own, dtype) for own in (shape, grid))
    scales = (m.rng.uniform(0.5, 1, grid) * size / 2 ** (bits - 1)).astype(scale_type)
    m.opset = 21
    return m.DequantizeLinear(
        m.const(codes),
        m.const(scales, np.float32),
        m.const(zeros * has_zeros),
        axis=depth_axis if block else output_axis,
        block_size=block,
    )


def _product(rows, depth):
    def layer(m, form):
        x = m.Tanh(m.input(rows, depth))
        return m.Add(m.MatMul(x, packed(m, (depth, 21), 0, 1, form)), m.weight(21))

    return layer


def _convolution(outputs, inputs, size, **attributes):
    def layer(m, form):
        x = m.MaxPool(m.input(2, 38, 7, 5), kernel_shape=[1, 1])
        weight = packed(m, (outputs, inputs, size, size), 1, 0, form)
        return m.Conv(x, weight, m.weight(outputs), pads=[size // 2] * 4, **attributes)

    return layer


def _transposed(m, form):
    x = m.MaxPool(m.input(1, 38, 5, 4), kernel_shape=[1, 1])
    return m.ConvTranspose(x, packed(m, (38, 7, 3, 2), 0, 1, form), m.weight(7), strides=[2, 2])


def gated(m, form, depth=1101, activation="Sigmoid", is_gate_first=True):
    x = m.Tanh(m.input(1, 1, depth))
    gate, up = (m.Add(m.MatMul(x, packed(m, (depth, 21), 0, 1, form)), m.weight(21)) for _ in "gu")
    factors = [m.Mul(getattr(m, activation)(gate), gate), up]
    return m.Mul(*factors[:: 1 if is_gate_first else -1])


def _look_up(m, form):
    return m.Gather(packed(m, (23, 77), 1, 0, form), m.input(value=[[22, 0, -3], [5, 5, 13]]))


LAYERS = {
    "matvec": _product(3, 1101),
    "matmul": _product(19, 157),
    "conv_1x1": _convolution(22, 38, 1),
    "conv": _convolution(13, 38, 3, strides=[2, 1]),
    "winograd": _convolution(18, 38, 3),
    "conv_transpose": _transposed,
    "generic": _look_up,
}
"""By the template that is to write them."""


def check_packed(name, form, target, precision, seed=0, **knobs):
    m = Model()
    y = LAYERS[name](m, form)
    model = m.proto(m.Softplus(y))
    module = with_knobs(model, name, target, precision, seed, **knobs)
    assert_same(module.run(m.feeds), onnxruntime_outputs(model, m.feeds), TIGHT[precision])
    assert words_of(module)


def words_of(module):
    return [tensor for tensor in module.tensors if "-bit codes" in tensor.layout]


def bits_of_weights(model, **options):
    """Of each layer's weight and each table after folding, with None for floats."""
    nodes = simplify(import_model(model, **options), 3).nodes()
    weights = [n.args[1] for n in nodes if isinstance(n.op, MatMul | Filter)]
    weights += [n.args[0] for n in nodes if isinstance(n.op, Take)]
    found = (quantized_of(weight) for weight in dict.fromkeys(weights) if weight.is_constant)
    return [content and content.field[0] for content in found]
