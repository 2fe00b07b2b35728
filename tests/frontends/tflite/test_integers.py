"""How LiteRT reads and rounds integers, where float arithmetic alone would give another answer."""

import numpy as np
import pytest

import clmlc
from tests.support.tflite_builder import RELU, SAME, VALID, litert_outputs, options

UNIT_STRIDES = {"strideH": 1, "strideW": 1}
ZERO_POINTS = {"int8": 21, "uint8": 131, "int16": 0}


def grid(dtype, scale=0.0371):
    return {"dtype": dtype, "grid": (scale, ZERO_POINTS[dtype])}


def steps(m, dtype, *shape, scale=0.0371):
    limits = np.iinfo(dtype)
    return m.input(*shape, low=limits.min, high=limits.max, **grid(dtype, scale))


def assert_exact(m, *outputs, xnnpack=False, **options):
    expected = litert_outputs(m.save(*outputs), m.feeds, xnnpack)
    actual = clmlc.compile(m.path, **options).run(m.feeds)
    for name, wanted in expected.items():
        np.testing.assert_array_equal(actual[name], wanted, name, strict=True)


def average(m, x, height, width, padding=VALID, **result):
    geometry = options(
        "Pool2D", filterHeight=height, filterWidth=width, padding=padding, **UNIT_STRIDES
    )
    return m.AVERAGE_POOL_2D(x, options=geometry, **result)


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [*((dtype, "float32") for dtype in ZERO_POINTS), ("int8", "float16_acc32")],
)
def test_averages_round_ties_away_from_zero(m, dtype, precision):
    x, same = steps(m, dtype, 1, 6, 5, 7), grid(dtype)
    assert_exact(
        m,
        average(m, x, 2, 3, SAME, **same),
        average(m, steps(m, dtype, 1, 2, 2, 99), 2, 2, **same),
        m.RESIZE_BILINEAR(x, m.const([12, 10]), options=options("ResizeBilinear"), **same),
        precision=precision,
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_rescaling_rounds_ties_up(m, dtype):
    x, y, coarse = steps(m, dtype, 99, 2), steps(m, dtype, 99, 2), grid(dtype, 2 * 0.0371)
    # LiteRT's reference kernels and its default ones disagree on some ties.
    assert_exact(
        m,
        m.MEAN(x, m.const([1]), options=options("Reducer"), **grid(dtype)),
        m.SUM(x, m.const([1]), options=options("Reducer"), **coarse),
        m.LEAKY_RELU(x, options=options("LeakyRelu", alpha=0.5), **grid(dtype)),
        m.RELU(x, **coarse),
        m.QUANTIZE(x, **coarse),
    )
    assert_exact(m, m.ADD(x, y, options=options("Add"), **coarse), xnnpack=True)


def test_a_value_just_below_a_tie_rounds_down(m):
    x = m.input(value=[ZERO_POINTS["int8"] + 1], **grid("int8", 0.4999))
    assert_exact(m, m.ADD(x, x, options=options("Add"), **grid("int8", 2)), xnnpack=True)


@pytest.mark.parametrize("mode", [{}, {"alignCorners": True}, {"halfPixelCenters": True}])
def test_signed_bilinear_resizing_moves_in_fixed_point(m, mode):
    x, size = steps(m, "int8", 1, 14, 7, 3), m.const([200, 3])
    y = m.RESIZE_BILINEAR(x, size, options=options("ResizeBilinear", **mode), **grid("int8"))
    assert_exact(m, y)


def test_ops_that_ignore_scales(m):
    x, y = steps(m, "int8", 1, 3, 2, 5), steps(m, "int8", 5, scale=0.2)
    short = steps(m, "int16", 5)
    other = {"dtype": "int8", "grid": (0.1, -7)}
    wide = m.input(5, low=-99, high=99, dtype="int32", grid=(0.1, 3))
    assert_exact(
        m,
        m.RESHAPE(x, m.const([-1]), **other),
        m.TRANSPOSE(x, m.const([3, 1, 2, 0]), dtype="int8"),
        m.MAXIMUM(x, y, **other),
        average(m, x, 2, 2, **other),
        m.CONCATENATION(short, short, options=options("Concatenation"), **grid("int16", 0.5)),
        m.NEG(x, **other),
        m.FLOOR_MOD(x, m.const([3, -7, 5, 2, 9], **other), **other),
        m.PAD(y, m.const([[2, 1]]), **other),
        m.SCATTER_ND(m.const([[6], [1], [0], [3], [4]]), y, m.const([8]), **other),
        m.BATCH_MATMUL(x, x, options=options("BatchMatMul", adjY=True), dtype="int32"),
        m.ADD(wide, wide, options=options("Add"), dtype="int32", grid=(0.5, 0)),
    )


@pytest.mark.parametrize("stated", [None, ([1, 2, 3], 0)])
def test_a_bias_has_the_scale_of_its_product(m, stated):
    x = steps(m, "int8", 1, 3, 2, 5)
    weight = m.weight(3, 1, 1, 5, low=-99, high=99, dtype="int8", grid=([0.01, 0.02, 0.005], 0, 0))
    bias = m.const([9000, -700, 4321], grid=stated)
    geometry = options("Conv2D", **UNIT_STRIDES)
    assert_exact(m, m.CONV_2D(x, weight, bias, options=geometry, **grid("int8", 0.13)))


def test_narrow_types_hold_only_their_own_values(m):
    x = m.input(value=[20, -20, 3.2, -7.7, 257, 259, 1001, -3e38])
    few = m.QUANTIZE(m.input(30, low=-9, high=9), dtype="int4", grid=(0.5, 2))
    assert_exact(
        m,
        few,
        m.DEQUANTIZE(few),
        m.CAST(m.CAST(m.input(30, low=-300, high=300), dtype="int4")),
        m.CAST(m.CAST(x, dtype="bfloat16")),
    )


def test_casts_saturate_floats_and_wrap_integers(m):
    x = m.input(value=[-7.9, 4.6, 127.5, 255.5, 300, -4e4, 7e4, 3e9, -3e9, 1e30, -np.inf, np.nan])
    whole = m.input(value=[-7, 300, -40_000, 70_000], dtype="int32")
    dtypes = "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64"
    assert_exact(m, *(m.CAST(source, dtype=dtype) for source in (x, whole) for dtype in dtypes))


def test_uint8_weights_are_signed_where_they_meet_floats(m):
    def weight(*shape):
        return m.weight(*shape, low=0, high=256, dtype="uint8", grid=(0.01, 0))

    # LiteRT rounds the data to 127ths of its greatest value, which leaves these as they are.
    data = m.rng.integers(-127, 128, (1, 2, 3, 5))
    data[..., 0] = 127
    x, matrix = m.input(value=data / 64), weight(7, 5)
    geometry = options("Conv2D", fusedActivationFunction=RELU, **UNIT_STRIDES)
    m.check(
        m.FULLY_CONNECTED(x, matrix, m.weight(7)),
        m.CONV_2D(x, weight(3, 2, 2, 5), m.weight(3), options=geometry),
        m.EMBEDDING_LOOKUP(m.input(value=[6, 0, 3], dtype="int32"), matrix),
        m.DEQUANTIZE(matrix),
    )
