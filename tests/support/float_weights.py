"""Float models whose layers are large enough for `weights=`, and their rounded twins."""

import copy

import numpy as np
from onnx import numpy_helper

import clmlc
from clmlc.compiler.kernels import before_quantizing
from clmlc.compiler.preparation import prepare
from clmlc.passes.quantizing import choose
from tests.support.onnx_builder import Model


def trained(m, *shape, terms):
    return m.const(m.rng.standard_normal(shape) / terms**0.5, np.float32)


def dense(m, x, inputs, outputs, name):
    product = m.MatMul(x, trained(m, inputs, outputs, terms=inputs), name=name)
    return m.Add(product, m.weight(outputs, low=-0.1, high=0.1), name=f"{name}_bias")


def mixed_network():
    """A stem, a filter, a depthwise one, a transposed one, a table and a product; all ragged."""
    m = Model()
    y = m.Relu(m.conv(m.input(1, 3, 5, 6), 3, 41, name="stem"))
    y = m.Relu(m.conv(y, 41, 130, 1, name="wide"), name="wide_relu")
    y = m.Conv(y, m.weight(130, 1, 3, 3), m.weight(130), group=130, name="depthwise")
    y = m.ConvTranspose(y, trained(m, 130, 9, 2, 2, terms=130), m.weight(9), name="up")
    rows = m.Gather(trained(m, 23, 180, terms=1), m.input(value=[22, 0, 5]), name="table")
    y = dense(m, m.Add(m.Flatten(y), rows), 180, 7, "head")
    return m, m.proto(y)


def with_a_fragile_layer():
    """In `fragile`, large weights that only meet zeros take all the steps from the others."""
    m = Model()
    y = m.Relu(dense(m, m.input(5, 48), 48, 64, "first"))
    y = m.Mul(y, m.const(np.arange(64) % 16 > 0, np.float32))
    weight = m.rng.standard_normal((64, 40)) / 8
    weight[::16] *= 300
    y = m.Tanh(m.MatMul(y, m.const(weight, np.float32), name="fragile"))
    return m, m.proto(dense(m, m.Relu(dense(m, y, 40, 50, "third")), 50, 33, "last"))


def choices_of(model, weights="int8", **options):
    """By the name of the first layer."""
    function, settings = prepare(model, weights=weights, **options)
    found = choose(before_quantizing(function, settings), weights, settings.keep_float32)
    return {choice.layers[0].origins[0]: choice for choice in found}


def with_rounded_initializers(model, weights, **options):
    """For a model in which no weight is folded, but that of a ConvTranspose."""
    rounded, twin = {}, copy.deepcopy(model)
    nodes = {node.name: node for node in model.graph.node}
    for name, choice in choices_of(model, weights, **options).items():
        if choice.quantized:
            values, op_type = choice.quantized.value, nodes[name].op_type
            values = values.swapaxes(0, 1) if op_type == "ConvTranspose" else values
            rounded[nodes[name].input[op_type != "Gather"]] = values
    for tensor in (tensor for tensor in twin.graph.initializer if tensor.name in rounded):
        tensor.CopyFrom(numpy_helper.from_array(rounded[tensor.name], tensor.name))
    return twin


def packed_weights(module):
    return [weight for weight in clmlc.inspect(module).weights if weight["scales"]]
