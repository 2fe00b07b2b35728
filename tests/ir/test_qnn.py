"""The products of `ir.qnn` are exact, and their weights stay packed."""

import numpy as np
import pytest

import clmlc
from clmlc import ir
from tests.support.large_models import weights_of
from tests.support.sweeps import covering

torch = pytest.importorskip("torch")
functional = torch.nn.functional

ZEROS = np.int32([-128, -120, -125, -128, -127])


def centred(x, w, axis):
    zeros = ZEROS.reshape(-1, *(1,) * (w.ndim - axis - 1))
    return torch.tensor(x - 3.0), torch.tensor(np.float64(w) - zeros)


def dense(x, w):
    return ir.qnn.dense(x, w, 3, ir.const(ZEROS), 1.0, 1.0, 5)


def conv(x, w):
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    return ir.qnn.conv2d(x, w, 3, ir.const(ZEROS), 1.0, 1.0, 3, 5, padding=1, **layouts)


def transposed(x, w):
    return ir.qnn.conv2d_transpose(x, w, 3, ir.const(ZEROS), 1.0, 1.0, padding=1)


def conv_in_torch(x, w):
    pair = centred(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), 0)
    return functional.conv2d(*pair, padding=1).permute(0, 2, 3, 1)


LAYERS = {
    "dense": (dense, (2, 701), (5, 701), lambda x, w: functional.linear(*centred(x, w, 0))),
    "conv2d": (conv, (1, 4, 5, 53), (3, 3, 53, 5), conv_in_torch),
    "conv2d_transpose": (
        transposed,
        (1, 53, 4, 5),
        (53, 5, 3, 3),
        lambda x, w: functional.conv_transpose2d(*centred(x, w, 1), padding=1),
    ),
}


@covering(("name", LAYERS), ("is_param", [False, True]), ("precision", ["float32", "float16"]))
def test_sums_beyond_a_float32_are_exact_on_packed_weights(name, is_param, precision, rng):
    build, data_shape, weight_shape, reference = LAYERS[name]
    data = rng.integers(200, 256, data_shape, np.uint8)
    weights = rng.integers(80, 128, weight_shape, np.int8)
    x, w = (
        ir.var("x", shape=data_shape, dtype="uint8"),
        ir.var("w", shape=weight_shape, dtype="int8"),
    )
    if is_param:
        function, params = ir.Function([x, w], build(x, w)), {"w": weights}
    else:
        function, params = ir.Function([x], build(x, ir.const(weights))), {}
    module = clmlc.compile(function, params=params, precision=precision)
    expected = reference(data, weights).numpy()
    assert expected.max() > 2**24
    np.testing.assert_array_equal(module(data), expected)
    assert {weight.storage for weight in weights_of(module)} == {"uint32"}


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_zero_point_for_each_input_and_wider_data(dtype, rng):
    """With these zero points, weights of both signs give terms of one sign."""
    signs = np.tile([1, -1], 401)
    weights = np.int8(signs * rng.integers(120, 128, (3, 802)))
    data = (np.where(signs > 0, 127, -128) * (1 if dtype == "int8" else 3)).astype(dtype)[None]
    zeros = np.int32(np.where(signs > 0, -128, 127))
    x = ir.var("x", shape=data.shape, dtype=dtype)
    y = ir.qnn.dense(x, ir.const(weights), ir.const(zeros), 0, 1.0, 1.0, 3)
    (actual,) = ir.interpret(ir.Function([x], y), {"x": data}).values()
    np.testing.assert_array_equal(actual, (data - zeros) @ weights.T)


def test_a_dequantised_constant_stays_packed(rng):
    weights, scales = rng.integers(-8, 8, (5, 67), np.int8), np.float32(rng.uniform(1, 2, 5))
    data, x = np.float32(rng.uniform(-1, 1, (3, 67))), ir.var("x", shape=(3, 67))
    real = ir.qnn.dequantize(ir.const(weights), ir.const(scales), 1, axis=0)
    module = clmlc.compile(ir.Function([x], ir.nn.dense(x, real)))
    clmlc.testing.assert_close(module(data), data @ ((weights - 1) * scales[:, None]).T, 1e-6)
    assert sum(weight.nbytes for weight in weights_of(module)) < weights.size
