"""Kinds of fault that users report in mobile GPU engines, each swept over the sizes that matter.

The first case of each sweep always runs. The other cases, and the buffer target, are slow tests.
"""

import itertools

import numpy as np
import pytest

from tests.support.onnx_builder import Model
from tests.support.targets import BUFFERS, TEXTURES

TOLERANCES = {"float32": 1e-5, "float16_acc32": 3e-3}
CHANNELS = (3, 1, 2, 5, 7)


def sweep(**axes):
    cases = list(itertools.product(*axes.values()))
    marked = [
        pytest.param(*case, marks=[pytest.mark.slow] * (n > 0), id=str(case).replace(" ", ""))
        for n, case in enumerate(cases)
    ]
    return pytest.mark.parametrize(tuple(axes), marked)


@pytest.fixture(
    params=[
        pytest.param((TEXTURES, "float32"), id="float32"),
        pytest.param((TEXTURES, "float16_acc32"), id="half"),
        pytest.param((BUFFERS, "float16_acc32"), id="half-buffers", marks=pytest.mark.slow),
    ]
)
def check(request):
    target, precision = request.param

    def compare(m, *outputs, tolerance=0, **options):
        tolerance = max(tolerance, TOLERANCES[precision])
        return m.check(*outputs, target=target, precision=precision, tolerance=tolerance, **options)

    return compare


def number(m, value):
    return m.const(value, np.float32)


def blocked(m, x):
    """The same values in blocks of four channels, as they are after a convolution."""
    channels = m.feeds[x].shape[1]
    return m.Conv(x, m.const(np.eye(channels).reshape(channels, channels, 1, 1), np.float32))


@sweep(inputs=CHANNELS, outputs=CHANNELS)
def test_few_channels(check, inputs, outputs):
    m = Model()
    check(m, m.conv(m.conv(m.input(1, inputs, 6, 6), inputs, 5), 5, outputs, 1))


@sweep(op=["Div", "Log", "Reciprocal", "Pow"], channels=[3, 1, 6], opt_level=[0, 3])
def test_nan_in_a_padding_lane(check, op, channels, opt_level):
    m = Model()
    a, b = (blocked(m, m.input(1, channels, 8, 8, low=0.5, high=2)) for _ in range(2))
    operands = {"Div": (a, b), "Pow": (a, number(m, -1.5))}.get(op, (a,))
    y = getattr(m, op)(*operands)
    check(m, m.conv(y, channels, 8), m.ReduceMax(y, axes=[1]), opt_level=opt_level)


@sweep(parts=[(3, 5, 2), (1, 1, 1, 1, 5), (4, 3, 4), (7, 2)], cut=[(1, 8), (4, 9), (3, 4)])
def test_unaligned_concatenation(check, parts, cut):
    m = Model()
    joined = m.Concat(*(blocked(m, m.input(1, channels, 6, 6)) for channels in parts), axis=1)
    sliced = m.Slice(joined, m.ints(cut[0]), m.ints(cut[1]), m.ints(1))
    check(m, m.conv(sliced, cut[1] - cut[0], 3, 1), sliced)


@sweep(channels=[16, 2, 3, 5], size=[(8, 1), (1, 1), (3, 5)])
def test_one_channel_broadcast_to_many(check, channels, size):
    m = Model()
    x = blocked(m, m.input(1, 1, *size, low=1, high=8))
    expanded = m.Expand(x, m.ints(1, channels, *size))
    gated = m.Mul(blocked(m, m.input(1, channels, *size)), x)
    check(m, expanded, m.conv(expanded, channels, 3, 1), gated)


@sweep(
    shapes=[
        ((1, 5, 1, 7), (2, 1, 3, 1)),
        ((1, 1600, 1), (384,)),
        ((170, 1), (170, 8)),
        ((1, 6, 3, 4), (4,)),
        ((1, 1, 3, 4), (5, 1, 1)),
    ],
    op=["Sub", "Mul", "Div"],
)
def test_two_way_broadcast(check, shapes, op):
    m = Model()
    a, b = (m.input(*shape, low=0.5, high=4) for shape in shapes)
    a, b = (blocked(m, x) if m.feeds[x].ndim == 4 else x for x in (a, b))
    check(m, getattr(m, op)(a, b), getattr(m, op)(b, a))


@sweep(batch=[5, 1, 2], channels=[3, 8], size=[3, 1, 5])
def test_batched_convolution_with_a_tail(check, batch, channels, size):
    m = Model()
    x = m.Relu(m.conv(m.input(batch, channels, 9, 9), channels, channels, size))
    check(m, m.Relu(m.conv(x, channels, 3, size)))


@sweep(groups=[2, 3, 4], members=[3, 4], batch=[1, 2])
def test_channel_shuffle_through_rank_5(check, groups, members, batch):
    m, channels = Model(), groups * members
    x = m.Reshape(blocked(m, m.input(batch, channels, 4, 5)), m.ints(batch, groups, members, 4, 5))
    y = m.Reshape(m.Transpose(x, perm=[0, 2, 1, 3, 4]), m.ints(batch, channels, 4, 5))
    check(m, m.conv(y, channels, 5, 1))


@sweep(opt_level=[0, 3], side=[112, 151], channels=[8, 3])
def test_pooled_sums_beyond_half(check, opt_level, side, channels):
    m = Model()
    x = blocked(m, m.input(1, channels, side, side, low=5, high=7))
    scaled = m.Mul(m.ReduceSum(x, m.ints(2, 3)), number(m, side**-2))
    windows = m.AveragePool(x, kernel_shape=[side - 1, side - 1])
    check(m, m.GlobalAveragePool(x), scaled, windows, opt_level=opt_level, tolerance=1e-4)


@sweep(opt_level=[0, 3], width=[96, 7, 1030], outlier=[800, -30000])
def test_layer_norm_of_an_outlier(check, opt_level, width, outlier):
    m = Model()
    x = m.input(1, 4, width)
    m.feeds[x][..., 5] = outlier
    d = m.Sub(x, m.ReduceMean(x, axes=[-1]))
    variance = m.ReduceMean(m.Pow(d, number(m, 2)), axes=[-1])
    check(m, m.Div(d, m.Sqrt(m.Add(variance, number(m, 1e-5)))), opt_level=opt_level)


@sweep(size=[(27, 29), (4, 4), (1, 7)], channels=[64, 30], padding=[1, 2])
def test_3x3_convolution_of_large_values(check, size, channels, padding):
    m = Model()
    x = m.input(1, channels, *size, low=0, high=255)
    y = m.Conv(x, m.weight(channels, channels, 3, 3), pads=[padding] * 4)
    check(m, m.MaxPool(y, kernel_shape=[1, 1]))


@sweep(
    shape=[
        (1, 4, 1, 16385),
        (1, 64, 2, 1160),
        (1, 4, 16385, 1),
        (1, 4, 1, 16383),
        (1, 4, 16384, 1),
        (4100, 16, 1, 1),
        (2, 5, 3, 8200),
    ],
    size=[3, 1],
)
def test_tensors_wider_than_an_image(check, shape, size):
    m, channels = Model(), shape[1]
    y = m.Relu(m.conv(m.input(*shape), channels, channels, 1))
    module = check(m, m.conv(y, channels, 4, size))
    assert all(max(tensor.width, tensor.height) < 16384 for tensor in module.tensors)


@sweep(rows=[16385, 16384, 70001], width=[4, 3, 33], dtype=["int64", "int32"])
def test_embedding_tables_beyond_the_image_limit(check, rows, width, dtype):
    m = Model()
    ids = m.input(value=np.array([[0, 2049, rows - 1], [7, 16001, -1], [-rows, 4097, -2]], dtype))
    check(m, m.Gather(m.weight(rows, width), ids))


@sweep(pads=[(1, 1, 2, 2), (0, 0, 1, 1), (2, 0, 0, 3)], size=[5, 3], stride=[2, 1], groups=[6, 1])
def test_asymmetric_padding(check, pads, size, stride, groups):
    m = Model()
    weight = m.weight(6, 6 // groups, size, size)
    x = m.input(1, 6, 12, 11)
    check(m, m.Conv(x, weight, m.weight(6), group=groups, strides=[stride] * 2, pads=pads))


@sweep(stride=[2, 1, 3], size=[3, 4, 2], groups=[2, 1, 6])
def test_transposed_convolution(check, stride, size, groups):
    m = Model()
    y = m.ConvTranspose(
        m.input(1, 6, 5, 7),
        m.weight(6, 3, size, size),
        m.weight(3 * groups),
        group=groups,
        strides=[stride] * 2,
        pads=[1] * 4,
        output_padding=[stride - 1, 0],
    )
    check(m, y)


@sweep(
    coordinates=["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"],
    rounding=["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
)
def test_nearest_resize(check, coordinates, rounding):
    m = Model()
    x = blocked(m, m.input(value=np.arange(45, dtype=np.float32).reshape(1, 3, 3, 5)))
    attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    scales = (number(m, [1, 1, *pair]) for pair in ((1.5, 1.5), (2, 0.5)))
    check(m, *(m.Resize(x, "", scale, mode="nearest", **attributes) for scale in scales))


@sweep(size=[4, 2, 3], side=[17, 16], stride=[2, 3])
def test_pooling_in_ceil_mode(check, size, side, stride):
    m = Model(opset=22)
    x = m.input(1, 3, side, side, low=-2, high=-1)
    window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [1] * 4, "ceil_mode": 1}
    averages = (m.AveragePool(x, count_include_pad=counts, **window) for counts in (0, 1))
    check(m, *averages, m.MaxPool(x, **window))


@sweep(opset=[17, 11], channels=[5, 1, 8], is_blocked=[False, True])
def test_softmax_on_each_of_four_axes(check, opset, channels, is_blocked):
    m = Model(opset=opset)
    # Eighths are exact in half, so that only the softmax can err.
    x = m.input(value=m.rng.integers(-400, 400, (2, channels, 3, 7)).astype(np.float32) / 8)
    x = blocked(m, x) if is_blocked else x
    check(m, *(m.Softmax(x, axis=axis) for axis in range(4)))


@sweep(opset=[11, 7, 12, 13, 21], axis=[2, 0])
def test_squeeze_keeps_its_axes_in_every_opset(check, opset, axis):
    m = Model(opset=opset)
    x = m.input(1, 8, 1, 10)
    squeezed = m.Squeeze(x, axes=[axis]) if opset < 13 else m.Squeeze(x, m.ints(axis))
    check(m, m.Transpose(squeezed, perm=[0, 2, 1]))
