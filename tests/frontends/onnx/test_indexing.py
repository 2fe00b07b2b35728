"""Ops whose ONNX node tests are too small or too regular, against onnxruntime."""

import numpy as np
import pytest

import clmlc
from tests.support.onnx_builder import Model
from tests.support.sweeps import covering, one_in


@pytest.mark.parametrize(("centred", "limit"), [(0, 7), (1, 2**63 - 1)])
@pytest.mark.portable
def test_non_max_suppression(centred, limit):
    m = Model()
    boxes, scores = m.input(2, 45, 4, low=0.1, high=1), m.input(2, 3, 45)
    thresholds = m.const([0.2], "f"), m.const([0.1], "f")
    y = m.NonMaxSuppression(boxes, scores, m.ints(limit), *thresholds, center_point_box=centred)
    m.check(y)


@covering(("corners", [0, 1]), ("mode", ["nearest", "linear", "cubic"]))
def test_grid_sample_of_a_texture(mode, corners):
    m = Model(opset=20)
    x, grid = m.conv(m.input(2, 3, 5, 7), 3, 6), m.input(2, 4, 3, 2, low=-2.5, high=2.5)
    m.check(
        *(
            m.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=corners)
            for padding in ("zeros", "border", "reflection")
        )
    )


def test_regions_and_deformed_taps():
    m = Model(opset=19)
    x, images = m.conv(m.input(2, 3, 9, 11), 3, 6), m.input(value=np.int64([1, 0, 1]))
    regions = m.input(value=np.float32([[1.3, 2, 17, 9.1], [-5, -7, 30, 25], [4, 4, 4.2, 4]]))
    bins = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    taps = (m.weight(4, 3, 3, 2), m.input(2, 36, 5, 9, low=-3, high=3), m.weight(4))
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 0]}
    m.check(
        m.RoiAlign(x, regions, images, **bins),
        m.RoiAlign(x, regions, images, mode="max", sampling_ratio=2, **bins),
        m.DeformConv(x, *taps, m.input(2, 18, 5, 9), group=2, offset_group=3, **window),
    )


def test_a_region_of_any_size_has_a_sample_for_each_pixel():
    m = Model()
    x, images = m.input(1, 2, 3, 1500, low=-2, high=0.5), m.ints(0, 0, 0, 0)
    corners = [[0, 0, 1500, 3], [-4000.3, -7, 3001, 9], [700, 1, 9000, 2], [-90, -40, -20, 2]]
    regions = m.input(value=np.float32(corners))
    pooled = (m.RoiAlign(x, regions, images, mode=mode, output_height=2) for mode in ("avg", "max"))
    m.check(*pooled, tolerance=3e-4)


@pytest.mark.parametrize("known", [True, False])
def test_scatter_and_gather_on_a_texture(rng, known):
    m = Model(opset=18)
    x, positions = m.conv(m.input(1, 3, 5, 7), 3, 6), rng.integers(-5, 5, (1, 5, 9, 4))
    indices = m.const(positions) if known else m.input(value=positions)
    picked = m.GatherElements(x, indices, axis=2)
    m.check(m.ScatterElements(x, indices, picked, axis=2, reduction="mul"), picked)


def test_constant_indices_out_of_range_are_refused():
    m = Model()
    y = m.ScatterND(m.input(2, 3), m.const([[1, 3]]), m.input(1))
    with pytest.raises(clmlc.ModelError, match="out of range"):
        clmlc.compile(m.proto(y))


def test_pooling_relatives():
    m = Model(opset=18)
    x = m.conv(m.input(2, 3, 8, 7), 3, 5)
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0], "ceil_mode": 1}
    peaks, positions = m.MaxPool(x, outputs=2, **window)
    m.check(
        peaks,
        positions,
        *m.MaxPool(x, outputs=2, storage_order=1, kernel_shape=[4, 3], dilations=[1, 2]),
        m.MaxUnpool(
            peaks,
            positions,
            m.ints(2, 5, 9, 8),
            kernel_shape=[3, 2],
            strides=[2, 2],
            pads=[1, 0, 1, 0],
        ),
        m.LpPool(x, p=3, **window),
        m.LRN(x, size=3, alpha=0.4),
    )


def test_norms():
    m = Model(opset=18)
    x = m.conv(m.input(2, 3, 5, 7), 3, 6)
    m.check(
        *m.LayerNormalization(x, m.weight(5, 7), m.weight(7), axis=2, outputs=3),
        m.GroupNormalization(x, m.weight(3), m.weight(3), num_groups=3),
        m.LpNormalization(x, axis=1),
        m.Einsum(x, m.weight(7, 4), equation="nchw,wk->nkh"),
    )


@one_in(2, "dtype", ["int8", "int32", "int64", "uint16", "uint64"])
@pytest.mark.portable
def test_integers_wrap_and_never_trap(dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, limits.max // 3, 0, 1, 7, 64, 100], dtype)
    edges = np.concatenate([edges, ~edges])
    x, y = edges[:, None], edges[None]
    m = Model(opset=28)
    a, b, divisor = m.input(value=x), m.input(value=y), np.where(y == 0, 3, y)
    with np.errstate(all="ignore"):
        expected = {
            m.Mod(a, m.input(value=divisor)): np.mod(x, divisor),
            m.Mod(a, m.input(value=divisor), fmod=1): np.fmod(x, divisor),
            m.Mul(a, b): x * y,
            m.Greater(m.Add(a, b), a): x + y > x,
            m.BitShift(a, b, direction="LEFT"): x << y,
            m.BitShift(a, b, direction="RIGHT"): x >> y,
            m.BitwiseNot(a): ~x,
        }
    for name, value in clmlc.compile(m.proto(*expected)).run(m.feeds).items():
        np.testing.assert_array_equal(value, expected[name], name, strict=True)


def test_empty_tensors():
    m = Model(opset=18)
    empty, x = m.input(2, 0, 3), m.input(2, 4, 3)
    m.check(
        m.Concat(empty, x, m.Relu(empty), axis=1),
        m.ReduceSum(empty, m.ints(1)),
        m.MatMul(m.Transpose(empty, perm=[0, 2, 1]), empty),
        m.CumSum(empty, m.const(1)),
        m.Gather(x, m.input(value=np.zeros(0, np.int64))),
        m.Pad(empty, m.ints(0, 1, 0, 0, 1, 0), m.const(3, "f")),
        *m.TopK(x, m.ints(0), outputs=2),
    )


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("size", [(1, 2, 5, 7), (3, 1, 2, 4), (1, 2, 3, 4, 5)])
def test_affine_grid(size, corners):
    m = Model(20)
    theta = m.input(size[0], len(size) - 2, len(size) - 1)
    m.check(m.AffineGrid(theta, m.ints(*size), align_corners=corners))
