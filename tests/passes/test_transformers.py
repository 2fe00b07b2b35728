"""Spelled-out norms, GELU and attention: the same values as onnxruntime, in few launches."""

import math
import re

import numpy as np
import onnx
import pytest

import clmlc
from clmlc.testing import assert_close
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.sweeps import mostly_slow
from tests.support.transformer_layers import (
    OVER_ROOT,
    dense,
    encoder,
    erf_gate,
    layer_norm,
    mean,
    number,
    square,
)


def ops_of(module):
    return [list(step.ops) for step in module.steps]


@pytest.mark.parametrize("spelling", OVER_ROOT)
def test_layer_norm_and_rms_norm_are_one_launch(spelling):
    m = Model()
    x = m.input(2, 5, 37, low=0, high=3)
    variance = m.Add(number(m, 0.25), mean(m, m.Mul(x, x)))
    rms = m.Mul(m.weight(37), OVER_ROOT[spelling](m, x, variance))
    module = m.check(layer_norm(m, x, 37, OVER_ROOT[spelling], epsilon=0.125), rms)
    assert ops_of(module) == [["layer_norm", "multiply", "add"], ["rms_norm", "multiply"]]


def tensorflow_norm(m, x):
    centre = mean(m, x)
    variance = m.Add(mean(m, square(m, m.Sub(x, centre))), number(m, 0.1))
    factor = m.Mul(m.Reciprocal(m.Sqrt(variance)), m.weight(11))
    return m.Add(m.Mul(x, factor), m.Sub(m.weight(11), m.Mul(centre, factor)))


def flax_norm(m, x):
    variance = m.Max(number(m, 0), m.Sub(mean(m, square(m, x)), square(m, mean(m, x))))
    factor = m.Mul(m.Reciprocal(m.Sqrt(m.Add(variance, number(m, 0.1)))), m.weight(11))
    return m.Mul(m.Sub(x, mean(m, x)), factor)


def norm_of_sums(m, x):
    def average(y):
        total = m.ReduceSum(y, m.ints(1, 2), keepdims=0)
        return m.Div(m.Unsqueeze(total, m.ints(1, 2)), number(m, 7 * 11))

    d = m.Sub(x, average(x))
    return m.Div(m.Mul(m.weight(11), d), m.Sqrt(average(m.Mul(d, d))))


@pytest.mark.parametrize("build", [tensorflow_norm, flax_norm, norm_of_sums])
def test_other_frameworks_layer_norms(build):
    m = Model()
    (step,) = m.check(build(m, m.input(3, 7, 11, high=2))).steps
    assert step.ops[0] == "layer_norm"
    assert set(step.nodes) == {node.name for node in m.nodes}


def test_a_norm_across_the_channels_of_a_convolution():
    m = Model()
    x = m.conv(m.input(2, 3, 5, 6), 3, 7)
    d = m.Sub(x, mean(m, x, [1]))
    y = m.Div(d, m.Sqrt(m.Add(mean(m, square(m, d), [1]), number(m, 1e-6))))
    assert any("layer_norm" in ops for ops in ops_of(m.check(m.conv(y, 7, 5))))


@pytest.mark.parametrize(
    "change", ["mean_axis", "other_mean", "cube", "unbiased", "misaligned", "other_numerator"]
)
def test_what_only_resembles_a_layer_norm_keeps_its_value(change):
    m = Model()
    x, other = m.input(6, 6, low=1, high=3), m.input(6, 6)
    centre = mean(m, other if change == "other_mean" else x, [0 if change == "mean_axis" else 1])
    d = m.Sub(x, centre)
    squares = m.Pow(m.Abs(d), number(m, 3)) if change == "cube" else square(m, d)
    if change == "unbiased":
        variance = m.Div(m.ReduceSum(squares, m.ints(1)), number(m, 5))
    else:
        variance = m.ReduceMean(squares, axes=[1], keepdims=int(change != "misaligned"))
    module = m.check(m.Div(x if change == "other_numerator" else d, m.Sqrt(variance)))
    assert not any("layer_norm" in ops for ops in ops_of(module))


def tanh_gate(m, x, cubic=0.044715):
    inner = m.Add(x, m.Mul(number(m, cubic), m.Pow(x, number(m, 3))))
    return m.Add(number(m, 1), m.Tanh(m.Mul(number(m, math.sqrt(2 / math.pi)), inner)))


def factored_tanh_gate(m, x):
    inner = m.Add(number(m, 1), m.Mul(m.Mul(number(m, 0.044715), x), x))
    return m.Add(number(m, 1), m.Tanh(m.Mul(m.Mul(x, number(m, 0.7978845608)), inner)))


@pytest.mark.parametrize(
    ("gate", "op"),
    [(erf_gate, "gelu"), (tanh_gate, "gelu_tanh"), (factored_tanh_gate, "gelu_tanh")],
)
def test_gelu_wherever_its_half_is(gate, op):
    m = Model()
    x, y, z = (m.input(5, 7, low=-4, high=4) for _ in range(3))
    half = number(m, 0.5)
    module = m.check(
        m.Mul(m.Mul(x, gate(m, x)), half),
        m.Mul(m.Mul(half, y), gate(m, y)),
        m.Mul(m.Div(gate(m, z), number(m, 2)), z),
    )
    assert ops_of(module) == [[op]] * 3


def test_what_only_resembles_gelu_keeps_its_value():
    m = Model()
    x, y = m.input(5, 7, low=-4, high=4), m.input(5, 7)
    half = number(m, 0.5)
    module = m.check(
        m.Mul(m.Mul(x, erf_gate(m, x, 1.41)), half),
        m.Mul(m.Mul(x, tanh_gate(m, x, 0.04)), half),
        m.Mul(m.Mul(y, erf_gate(m, x)), half),
        m.Mul(x, erf_gate(m, x)),
    )
    assert not any(op.startswith("gelu") for ops in ops_of(module) for op in ops)


@pytest.mark.parametrize(("peak_axis", "recognised"), [(1, True), (2, False)])
def test_softmax_spelled_out(peak_axis, recognised):
    m = Model()
    x = m.input(3, 13, 5, low=-9, high=9)
    powers = m.Exp(m.Sub(x, m.ReduceMax(x, axes=[peak_axis])))
    module = m.check(m.Div(powers, m.ReduceSum(powers, m.ints(1))))
    assert (ops_of(module) == [["softmax"]]) == recognised


@mostly_slow(
    "style, precision",
    [
        ("eager", "float32"),
        ("sdpa", "float32"),
        ("packed", "float32"),
        ("sdpa", "float16_acc32"),
        ("eager", "float16"),
    ],
    quick=[0, 2, 3],
)
def test_an_encoder_layer_takes_seven_launches(style, precision):
    m, y = encoder(style, layers=2)
    module = m.check(y, precision=precision)
    assert len(module.steps) == 1 + 2 * 7
    assert {name for step in module.steps for name in step.nodes} == {n.name for n in m.nodes}


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_transposed_operand_is_read_in_fours(precision):
    m = Model()
    y = m.MatMul(m.input(2, 7, 24), m.Transpose(m.input(2, 9, 24), perm=[0, 2, 1]))
    (step,) = m.check(y, precision=precision).steps
    assert not re.search(r"const float t\d+ = tensor", step.source)


def test_a_guard_against_nan_costs_no_launch_and_still_guards():
    m = Model()
    scores = m.input(3, 9)
    m.feeds[scores][1] = -np.inf
    weights = m.Softmax(scores)
    module = m.check(m.Where(m.IsNaN(weights), number(m, 0), weights))
    assert len(module.steps) == 1
    assert not module(m.feeds[scores])[1].any()


def test_projections_of_unlike_widths_merge_before_a_rotary_embedding():
    m = Model()
    x = m.input(5, 9)

    def rotated(y):
        first, second = m.Split(y, m.ints(3, 3), axis=1, outputs=2)
        turned = m.Concat(m.Neg(second), first, axis=1)
        return m.Add(m.Mul(y, m.weight(5, 6)), m.Mul(turned, m.weight(5, 6)))

    q, k, v = rotated(dense(m, x, 9, 6)), rotated(dense(m, x, 9, 6, False)), dense(m, x, 9, 7)
    module = m.check(m.MatMul(m.Softmax(m.MatMul(q, m.Transpose(k))), v))
    assert sum("matmul" in ops for ops in ops_of(module)) == 2


def test_projections_with_tails_of_their_own_stay_apart():
    m = Model()
    x = m.input(5, 9)
    module = m.check(m.Relu(dense(m, x, 9, 6)), m.Tanh(dense(m, x, 9, 7)), dense(m, x, 9, 3))
    assert len(module.steps) == 3


def test_a_scale_with_another_user_stays_before_the_product():
    m = Model()
    scaled = m.Mul(m.input(5, 9), number(m, 0.5))
    module = m.check(m.MatMul(scaled, m.input(9, 3)), m.Neg(scaled))
    assert ["matmul"] in ops_of(module)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("float16_acc32", 5e-3)])
def test_minilm(rng, precision, tolerance):
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    feeds = {
        "input_ids": rng.integers(0, 30522, (1, 128)),
        "attention_mask": (np.arange(128) < 100).astype(np.int64)[None],
        "token_type_ids": rng.integers(0, 2, (1, 128)),
    }
    module = clmlc.compile(model, shapes=dict.fromkeys(feeds, (1, 128)), precision=precision)
    # The embeddings, the mask and the check of the tokens, then the layers.
    assert len(module.steps) == 3 + 6 * 7
    (expected,) = onnxruntime_outputs(model, feeds).values()
    assert_close(module(*feeds.values()), expected, tolerance)
