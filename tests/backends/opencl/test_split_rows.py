"""Reductions, softmax and norms give the same answer in however many parts."""

import numpy as np
import pytest

from clmlc.testing import assert_close
from tests.support.knobs import check_knobs, with_knobs
from tests.support.onnx_builder import Model
from tests.support.sweeps import covering
from tests.support.template_layers import SETTINGS


def softmax(x, log=False):
    shifted = x - x.max(-1, keepdims=True)
    total = np.exp(shifted).sum(-1, keepdims=True)
    return shifted - np.log(total) if log else np.exp(shifted) / total


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def rms_norm(m, x, axis):
    return m.Div(x, m.Sqrt(m.ReduceMean(m.Mul(x, x), axes=[axis])))


def layer_norm(m, x, axis):
    d = m.Sub(x, m.ReduceMean(x, axes=[axis]))
    return m.Div(d, m.Sqrt(m.Add(m.ReduceMean(m.Mul(d, d), axes=[axis]), m.const(1e-5, "f"))))


# In ONNX along any axis, and in NumPy along the last.
OPS = {
    "sum": (lambda m, x, a: m.ReduceSum(x, m.ints(a), keepdims=0), lambda x: x.sum(-1)),
    "mean": (lambda m, x, a: m.ReduceMean(x, axes=[a]), lambda x: x.mean(-1, keepdims=True)),
    "max": (lambda m, x, a: m.ReduceMax(x, axes=[a], keepdims=0), lambda x: x.max(-1)),
    "min": (lambda m, x, a: m.ReduceMin(x, axes=[a]), lambda x: x.min(-1, keepdims=True)),
    "argmax": (lambda m, x, a: m.ArgMax(x, axis=a, keepdims=0), lambda x: x.argmax(-1)),
    "last_argmin": (
        lambda m, x, a: m.ArgMin(x, axis=a, keepdims=0, select_last_index=1),
        lambda x: x.shape[-1] - 1 - x[..., ::-1].argmin(-1),
    ),
    "softmax": (lambda m, x, a: m.Softmax(x, axis=a), softmax),
    "log_softmax": (lambda m, x, a: m.LogSoftmax(x, axis=a), lambda x: softmax(x, True)),
    "layer_norm": (layer_norm, normalised),
    "rms_norm": (rms_norm, lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True))),
}
# A shape, the axis, and whether the tensor is blocked.
ROWS = [
    ((3, 1031), 1, False),
    ((2, 2052), 1, False),
    ((521, 8), 0, False),
    ((2, 517, 3), 1, False),
    ((1, 6, 2, 515), 3, True),
    ((1, 1030, 1, 3), 1, True),
    ((2, 2052, 1, 1), 1, True),
]


def launches(module):
    return sum(step.template == "reduction" for step in module.steps)


@covering(("op", OPS), ("shape, axis, is_blocked", ROWS), ("target, precision", SETTINGS[::3]))
def test_any_layout(op, shape, axis, is_blocked, target, precision):
    m = Model()
    # Halves hold these exactly, and many are equal.
    x = m.input(value=m.rng.integers(-100, 150, shape).astype(np.float32) / 64)
    y = OPS[op][0](m, m.MaxPool(x, kernel_shape=[1, 1]) if is_blocked else x, axis)
    parts = 2 ** (1 + len(op) % 3)
    module = check_knobs(m, [y], "reduction", target, precision, f"{op}{shape}", parts=parts)
    assert launches(module) == 2


def hostile_rows(rng):
    x = rng.integers(-9, 9, (12, 1100)).astype(np.float32) / 4
    x[0, :700] = x[1, 5:] = x[2] = x[3, 1099] = -np.inf
    x[4, 600] = x[5, [3, 1090]] = np.inf
    x[6, 0] = x[7, 1099] = x[8, [400, 900]] = np.nan
    x[9], x[10, 777] = 3, 40
    return x


@covering(("op", OPS), ("parts, team", [(4, 8), (2, 1), (1, 16)]))
def test_nan_infinities_and_ties(op, parts, team, rng):
    m, x = Model(), hostile_rows(rng)
    module = with_knobs(
        m.proto(OPS[op][0](m, m.input(value=x), 1)), "reduction", parts=parts, team=team
    )
    with np.errstate(all="ignore"):
        expected = OPS[op][1](x.astype(float))
    for number, (row, wanted) in enumerate(zip(module(x), expected, strict=True)):
        assert_close(row, wanted, 1e-5, f"Row {number}")


@covering(("parts", [2**n for n in range(7)]), ("team", [2**n for n in range(9)]))
def test_a_norm_of_a_small_signal_on_a_large_offset(parts, team, rng):
    m, x = Model(), (rng.standard_normal((2, 4133)) + np.linspace(1000, 1003, 4133)).astype("f")
    model = m.proto(layer_norm(m, m.input(value=x), 1))
    module = with_knobs(model, "reduction", parts=parts, team=team)
    assert launches(module) == 1 + (parts > 1)
    assert_close(module(x), normalised(x.astype(float)), 1e-3)


def test_the_log_probability_of_a_peak_does_not_vanish():
    m, x = Model(), np.zeros((1, 1024), np.float32)
    x[0, 700] = 30
    module = with_knobs(m.proto(m.LogSoftmax(m.input(value=x))), "reduction", parts=4)
    assert module(x)[0, 700] == pytest.approx(-1023 * np.exp(-30), rel=1e-4, abs=0)


@covering(("axes", [(1, 2, 3), (0, 2), (2, 3), (0, 1, 2, 3)]), ("target, precision", SETTINGS[:2]))
def test_several_axes_with_ops_before_and_after(axes, target, precision):
    m = Model()
    x = m.conv(m.input(2, 3, 67, 5), 3, 6)
    y = m.Tanh(m.Add(m.ReduceMean(m.Mul(x, x), axes=axes), m.weight(1)))
    assert launches(check_knobs(m, [y], "reduction", target, precision, axes, parts=4)) == 2
