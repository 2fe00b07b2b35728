"""Kernels with several results, and tails that write blocks through reshapes and rolls."""

import ast
import re

import numpy as np
import pytest

import clmlc
from tests.support.comparing import assert_same
from tests.support.hybrid_layers import norm, rolled
from tests.support.knobs import check_knobs
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.sweeps import covering, one_in
from tests.support.template_layers import SETTINGS
from tests.support.transformer_layers import dense, number


def step_with(module, op):
    return next(step for step in module.steps if op in step.ops)


@covering(("width, parts", [(12, 1), (7, 1), (521, 2), (1028, 4)]), ("target, precision", SETTINGS))
def test_a_norm_stores_the_sum_before_it(width, parts, target, precision):
    m = Model()
    total = m.Add(m.input(2, 3, width), m.weight(3, width))
    y = m.Add(dense(m, norm(m, total, width), width, width), total)
    module = check_knobs(m, [y], "reduction", target, precision, width, parts=parts)
    assert len(module.steps) == 2 + (parts > 1)


FOLLOWERS = {
    "activation": lambda m, y: m.Tanh(y),
    "scaled": lambda m, y: m.Mul(m.Relu(y), m.weight(5, 1, 7)),
    "flattened": lambda m, y: m.Flatten(m.Neg(y)),
    "transposed": lambda m, y: m.Transpose(m.Abs(y), perm=[0, 3, 2, 1]),
    "symmetric": lambda m, y: m.Add(y, m.Transpose(y, perm=[0, 1, 3, 2])),
    "spread": lambda m, y: m.Add(y, m.weight(2, 1, 1, 1, 1)),
    "rolled": lambda m, y: rolled(m, y, 1, 2),
    "bools": lambda m, y: m.Greater(y, number(m, 100)),
}
LEADERS = {
    "conv": lambda m: m.conv(m.input(2, 3, 7, 7), 3, 5, 1),
    "matmul": lambda m: dense(m, m.input(2, 5, 7, 3), 3, 7),
    "softmax": lambda m: m.Softmax(m.input(2, 5, 7, 7), axis=1),
    "mean": lambda m: m.ReduceMean(m.input(2, 5, 7, 9, 7), axes=[3], keepdims=0),
    "elementwise": lambda m: m.Sin(m.input(2, 5, 7, 7)),
}


@covering(("follower", FOLLOWERS), ("leader", LEADERS))
def test_two_readers_of_one_result(follower, leader):
    m = Model()
    y = LEADERS[leader](m)
    module = m.check(FOLLOWERS[follower](m, y), m.MaxPool(y, kernel_shape=[2, 2]))
    if (follower, leader) == ("activation", "conv"):
        assert "conv2d" in step_with(module, "tanh").ops


@covering(("channels", [8, 6, 1]), ("target, precision", SETTINGS[::3]))
def test_a_product_between_convolutions_writes_their_blocks(channels, target, precision):
    m = Model()
    x = m.conv(m.input(2, 3, 5, 3), 3, channels, 1)
    y = dense(m, m.Transpose(m.Reshape(x, m.ints(2, channels, 15)), perm=[0, 2, 1]), channels, 9)
    y = m.Transpose(dense(m, m.Tanh(y), 9, channels), perm=[0, 2, 1])
    y = m.Add(m.Reshape(y, m.ints(2, channels, 5, 3)), x)
    module = m.check(m.conv(y, channels, 5), target=target, precision=precision)
    assert channels % 4 or {"matmul", "pack"} <= set(module.steps[-2].ops)


@one_in(
    3, "channels, axis, shift", [(8, 1, 4), (6, 1, 4), (8, 1, 3), (6, 2, 1), (5, 3, 4), (4, 0, 1)]
)
def test_a_roll_between_convolutions(channels, axis, shift):
    m = Model()
    y = rolled(m, m.conv(m.input(3, 3, 4, 7), 3, channels, 1), axis, shift)
    module = m.check(m.conv(y, channels, 3))
    assert axis == 1 or not any("concatenate" in step.ops for step in module.steps)


@pytest.mark.parametrize("ends", [((2, 6), (0, 3)), ((3, 6), (0, 2)), ((0, 2), (2, 6))])
def test_slices_that_are_no_roll(ends):
    m = Model()
    x = m.input(6, 5)
    m.check(m.Concat(*(m.Slice(x, m.ints(a), m.ints(b)) for a, b in ends), axis=0))


@one_in(2, "width", [8, 5])
def test_shifted_windows_take_no_launch(width):
    m = Model()
    x = m.input(1, 4, 6, width)
    y = rolled(m, rolled(m, norm(m, x, width), 1, 1), 2, 1)
    y = m.Transpose(m.Reshape(y, m.ints(2, 2, 2, 3, width)), perm=[0, 2, 1, 3, 4])
    y = dense(m, m.Reshape(y, m.ints(4, 6, width)), width, width)
    y = m.Transpose(m.Reshape(y, m.ints(2, 2, 2, 3, width)), perm=[0, 2, 1, 3, 4])
    y = rolled(m, rolled(m, m.Reshape(y, m.ints(1, 4, 6, width)), 1, 3), 2, 5)
    assert len(m.check(m.Add(x, y)).steps) == 2


@pytest.mark.parametrize("loud", ["first", "second"])
def test_an_overflow_of_either_result_names_a_pin_that_mends_it(loud):
    m = Model()
    x = m.input(1, 4, 5, 3, low=0.5)
    first = m.Conv(x, m.weight(6, 4, 1, 1, low=0.5), name="first")
    second = m.Mul(m.Relu(first), m.weight(6, 1, 1, low=3, high=4), name="second")
    quiet = (m.Conv(y, m.weight(2, 6, 3, 3, low=-0.002, high=0.002)) for y in (first, second))
    model = m.proto(*map(m.Sigmoid, list(quiet)))
    feeds, pins = {x: m.feeds[x] * np.float32(5e4 if loud == "first" else 1.2e4)}, []
    for _ in range(3):
        module = clmlc.compile(model, precision="float16_acc32", keep_float32=pins)
        assert {"first", "second"} <= set(step_with(module, "multiply").nodes)
        try:
            outputs = module.run(feeds)
        except clmlc.RunError as error:
            pins += ast.literal_eval(re.search(r"keep_float32=(\[.*?\])", str(error))[1])
        else:
            break
    assert loud in pins and len(set(pins)) == len(pins)
    assert_same(outputs, onnxruntime_outputs(model, feeds), 2e-2)
