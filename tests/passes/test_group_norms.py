"""A group norm keeps the layout of the convolutions around it."""

import numpy as np
import pytest

from clmlc.testing import assert_close
from tests.support.knobs import check_knobs, with_knobs
from tests.support.onnx_builder import Model
from tests.support.sweeps import covering, one_in
from tests.support.template_layers import SETTINGS
from tests.support.transformer_layers import mean, number


def normalised(m, x, axes):
    d = m.Sub(x, mean(m, x, axes))
    return m.Div(d, m.Sqrt(m.Add(mean(m, m.Mul(d, d), axes), number(m, 1e-5))))


def instances(m, x, shape, groups, affine=None):
    affine = affine or (number(m, np.ones(groups)), number(m, np.zeros(groups)))
    y = m.InstanceNormalization(m.Reshape(x, m.ints(0, groups, -1)), *affine)
    return m.Reshape(y, m.ints(*shape))


def channels_last(m, x, shape, groups):
    n, c, h, w = shape
    y = m.Reshape(m.Transpose(x, perm=[0, 2, 3, 1]), m.ints(n, h, w, groups, -1))
    return m.Transpose(
        m.Reshape(normalised(m, y, [1, 2, 4]), m.ints(n, h, w, c)), perm=[0, 3, 1, 2]
    )


SPELLINGS = {
    "instances": instances,
    "scaled_instances": lambda m, x, shape, groups: instances(
        m, x, shape, groups, (m.weight(groups), m.weight(groups))
    ),
    "five_axes": lambda m, x, shape, groups: m.Reshape(
        normalised(m, m.Reshape(x, m.ints(0, groups, -1, *shape[2:])), [2, 3, 4]), m.ints(*shape)
    ),
    "channels_last": channels_last,
}


def block(spelling, size, groups=3, sides=(13, 11)):
    m, channels = Model(), size * groups
    x = m.conv(m.input(2, 3, *sides), 3, channels, 1)
    y = SPELLINGS[spelling](m, x, (2, channels, *sides), groups)
    y = m.Add(m.Mul(y, m.weight(channels, 1, 1)), m.weight(channels, 1, 1))
    return m, m.conv(m.Mul(y, m.Sigmoid(y)), channels, 5, 1)


@covering(
    ("size", [1, 2, 3, 4, 10]),
    ("spelling", SPELLINGS),
    ("parts", [2, 1]),
    ("target, precision", SETTINGS[::3]),
)
def test_between_convolutions(size, spelling, parts, target, precision):
    m, y = block(spelling, size)
    module = check_knobs(m, [y], "reduction", target, precision, f"{size}{spelling}", parts=parts)
    (norm,) = {step.ops for step in module.steps if step.template == "reduction"}
    assert ("group_norm" if size > 1 else "layer_norm") in norm
    assert spelling == "channels_last" or not {"reshape", "pack"} & set(norm)


@one_in(2, "groups, sides", [(1, (5, 3)), (2, (1, 1)), (8, (1, 7)), (1, (1, 1))])
def test_few_groups_and_small_maps(groups, sides):
    m, y = block("instances", 6, groups, sides)
    m.check(y)


@one_in(2, "parts", [4, 1])
def test_each_channel_has_an_offset_of_its_own(rng, parts):
    m, shape = Model(), (1, 6, 23, 13)
    x = (rng.standard_normal(shape) + 1000 + np.arange(6)[:, None, None]).astype("f")
    y = instances(m, m.MaxPool(m.input(value=x), kernel_shape=[1, 1]), shape, 2)
    rows = x.reshape(2, -1).astype(float)
    expected = (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)
    assert_close(with_knobs(m.proto(y), "reduction", parts=parts)(x), expected.reshape(shape), 1e-3)


def test_a_nan_stays_in_its_group(rng):
    m, x = Model(), rng.standard_normal((1, 9, 4, 5)).astype("f")
    x[0, 3, 1, 1] = np.nan
    y = instances(m, m.MaxPool(m.input(value=x), kernel_shape=[1, 1]), x.shape, 3)
    is_nan = np.isnan(with_knobs(m.proto(y), "reduction", parts=2)(x))
    assert is_nan[0, 3:6].all() and is_nan.sum() == 60


@pytest.mark.parametrize(
    ("inner", "axes"),
    [
        ((2, 4, 36), [2]),
        ((2, 3, 2, 24), [1, 3]),
        ((2, 6, 2, 12), [3]),
        ((2, 3, 2, 24), [2]),
        ((2, 3, 48), [0, 2]),
        ((2, 6, 4, 2, 3), [4]),
    ],
)
def test_other_rows_between_reshapes_keep_their_values(inner, axes):
    m = Model()
    y = normalised(m, m.Reshape(m.input(2, 6, 4, 6), m.ints(*inner)), axes)
    y = m.Add(m.Mul(y, m.weight(inner[1], *[1] * (len(inner) - 2))), number(m, 0.5))
    m.check(m.Reshape(y, m.ints(2, 6, 4, 6)), tolerance=1e-4)
