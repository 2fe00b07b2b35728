"""Graphs that give a wrong answer if all their tensors are stored as halves."""

import numpy as np
from onnx import TensorProto

from tests.support.transformer_layers import dense, mean, number, square

HAZARDS = {
    "lowest_mask": lambda m: masked(m, np.finfo(np.float32).min, select=False),
    "selected_mask": lambda m: masked(m, -1e9, select=True),
    "mask_of_10000": lambda m: masked(m, -1e4, select=False),
}


def hazard(build):
    HAZARDS[build.__name__] = build
    return build


@hazard
def sum_then_scale(m):
    total = m.ReduceSum(m.input(3, 9000, low=8, high=12), m.ints(1))
    return m.Mul(m.Relu(m.Sub(total, m.input(3, 1))), number(m, 1e-4))


@hazard
def sum_through_layers(m):
    total = m.ReduceSum(m.input(2, 6, 9000, low=80, high=120), m.ints(2), keepdims=0)
    return dense(m, m.Relu(dense(m, total, 6, 5)), 5, 3)


@hazard
def variance(m):
    x = m.input(4, 33, low=-900, high=900)
    return m.Sqrt(mean(m, square(m, m.Sub(x, mean(m, x)))))


@hazard
def tiny_variance(m):
    x = m.input(4, 33, low=-0.005, high=0.005)
    return m.Div(x, m.Sqrt(m.ReduceSum(m.Mul(x, x), m.ints(1))))


@hazard
def exponentials(m):
    powers = m.Exp(m.input(5, 9, low=5, high=30))
    return m.Div(m.MatMul(powers, m.input(9, 3)), m.ReduceSum(powers, m.ints(1)))


def masked(m, fill, select):
    # A row that is masked throughout is NaN if the mask becomes infinite.
    visible = m.input(value=np.arange(6) < np.reshape([6, 3, 0, 1], (4, 1)))
    scores = m.MatMul(m.input(4, 5), m.input(5, 6))
    if select:
        return m.Softmax(m.Where(visible, scores, number(m, fill)))
    mask = m.Mul(m.Sub(number(m, 1), m.Cast(visible, to=1)), number(m, fill))
    return m.Softmax(m.Add(scores, mask))


@hazard
def large_constants(m):
    scaled = m.Mul(m.input(5, 7), m.weight(7, low=1e5, high=1e6))
    return m.Div(dense(m, m.Abs(scaled), 7, 3), number(m, 1e5))


@hazard
def large_constant_beside_nan(m):
    return m.Add(m.input(3), m.const([np.nan, 1e6, -np.inf], np.float32))


@hazard
def large_weights(m):
    y = m.Relu(m.Conv(m.input(1, 3, 5, 5), m.weight(5, 3, 1, 1, low=-1e6, high=1e6)))
    return m.Conv(y, m.weight(3, 5, 1, 1, low=-1e-6, high=1e-6))


@hazard
def tiny_weights(m):
    y = m.Relu(m.MatMul(m.input(3, 7), m.weight(7, 5, low=-1e-5, high=1e-5)))
    return m.MatMul(y, m.weight(5, 3, low=-1e3, high=1e3))


@hazard
def tiny_scale_among_others(m):
    return m.Mul(m.input(value=np.float32([1e-3, 1000])), m.const([1, 2e-5], np.float32))


@hazard
def epsilon(m):
    x = m.Relu(m.input(5, 7))
    return m.Div(x, m.Add(x, m.const(np.full(7, 1e-12), np.float32)))


@hazard
def floor_under_a_norm(m):
    x = m.input(value=np.float32([[0, 0, 0], [1, 2, 3]]))
    norm = m.Sqrt(m.ReduceSum(square(m, x), m.ints(1)))
    return m.Div(x, m.Expand(m.Clip(norm, number(m, 1e-12)), m.ints(2, 3)))


@hazard
def log_of_probabilities(m):
    return m.Log(m.Softmax(m.input(3, 9, low=-9, high=9)))


@hazard
def long_softmax(m):
    return m.MatMul(m.Softmax(m.input(2, 9000, low=-2, high=2)), m.weight(9000, 3, low=0))


@hazard
def gram_matrix(m):
    x = m.input(3, 2000, low=5, high=9)
    return m.Div(m.MatMul(x, m.Transpose(x)), number(m, 2000))


@hazard
def angles(m):
    positions = m.Cast(m.input(value=np.arange(3001, 3008).reshape(7, 1)), to=1)
    return m.Sin(m.Mul(positions, m.weight(5)))


@hazard
def running_sum(m):
    total = m.CumSum(m.input(2, 120, low=700, high=900), m.const(1, np.int64))
    return dense(m, total, 120, 3)


@hazard
def sampling_grid(m):
    return m.GridSample(m.input(1, 2, 3, 900), m.Neg(m.input(1, 4, 5, 2)))


def features(m, rows, width=12):
    """The result of enough layers to count as learned."""
    x = m.input(rows, width)
    for _ in range(4):
        x = m.Tanh(dense(m, x, width, width))
    return x


def cut(m, x, start, end, axis=-1):
    return m.Slice(x, m.ints(start), m.ints(end), m.ints(axis))


def blur(m, x, side=3):
    return m.AveragePool(x, kernel_shape=[side, side])


@hazard
def rotary_angles_from_a_product(m):
    positions = m.Cast(m.input(value=np.arange(3000, 3007).reshape(1, 7)), to=1)
    rates = m.const(1e4 ** -np.linspace(0, 1, 6).reshape(6, 1), np.float32)
    angles = m.Transpose(m.MatMul(rates, positions))
    return m.Mul(features(m, 7), m.Cos(m.Concat(angles, angles, axis=1)))


@hazard
def angles_from_two_inputs(m):
    phase = m.Mul(m.input(7, 1, low=500, high=900), m.input(5, low=0.5))
    return m.Sin(m.Add(phase, m.input(7, 5)))


@hazard
def phase_of_a_learned_pitch(m):
    steps = m.Mul(m.Sigmoid(features(m, 100)), number(m, 9))
    return m.Sin(m.CumSum(steps, m.const(0, np.int64)))


@hazard
def boxes_shifted_by_class(m):
    corner = m.rng.uniform(0, 600, (9, 2)).repeat(2, 0) + m.rng.uniform(0, 2, (18, 2))
    boxes = m.input(value=np.float32(np.hstack([corner, corner + 12])))
    classes = m.Cast(m.input(value=np.arange(71, 80).repeat(2).reshape(18, 1)), to=1)
    shifted = m.Add(boxes, m.Mul(classes, m.ReduceMax(boxes, keepdims=0)))
    scores, half = m.input(1, 1, 18, low=0), m.const([0.5], np.float32)
    return m.NonMaxSuppression(m.Unsqueeze(shifted, m.ints(0)), scores, m.ints(9), half)


@hazard
def indices_from_a_ramp(m):
    ramp, middle = (
        m.const(np.linspace(-1, 0.99, 192), np.float32),
        m.input(value=np.float32(1920.37)),
    )
    positions = m.Cast(m.Add(m.Mul(ramp, middle), middle), to=TensorProto.INT32)
    return m.Gather(m.input(3841), positions)


@hazard
def affine_grid(m):
    m.opset = 20
    theta = m.input(value=np.float32([[[0.9, 0.1, 0.02], [-0.1, 0.8, 0.03]]]))
    return m.GridSample(m.input(1, 2, 7, 900), m.AffineGrid(theta, m.ints(1, 2, 5, 63)))


@hazard
def learned_regions(m):
    corners = m.Add(cut(m, features(m, 5), 0, 4), m.const([880, 1, 884, 4], np.float32))
    return m.RoiAlign(m.input(1, 2, 7, 900), corners, m.ints(0, 0, 0, 0, 0), output_width=3)


@hazard
def residual_stream_with_large_scales(m):
    x, scale = m.input(3, 40), m.const([900, *[1] * 39], np.float32)
    ones, bias = m.const(np.ones(40), np.float32), m.const([300, *[0.1] * 39], np.float32)
    for _ in range(14):
        update = m.Add(dense(m, m.LayerNormalization(x, ones), 40, 40), bias)
        x = m.Add(x, m.LayerNormalization(update, scale))
    return m.LayerNormalization(x, ones)


@hazard
def mask_from_an_input(m):
    hidden = (np.arange(7) < 2) | (np.arange(7) > np.arange(7)[:, None])
    x, mask = features(m, 7), m.input(value=np.float32(hidden * -1e9))
    scores = m.MatMul(dense(m, x, 12, 6), m.Transpose(dense(m, x, 12, 6)))
    return m.MatMul(m.Softmax(m.Add(scores, m.Transpose(m.Transpose(mask)))), x)


@hazard
def boxes_sorted_by_area(m):
    sides = m.Sub(m.input(9, 2, low=700, high=999), m.input(9, 2, low=0, high=300))
    areas = m.Mul(cut(m, sides, 0, 1), cut(m, sides, 1, 2))
    return m.TopK(areas, m.ints(9), axis=0, outputs=2)[1]


@hazard
def box_filter(m):
    total = m.Conv(m.input(1, 1, 23, 25, low=150, high=255), m.const(np.ones((1, 1, 21, 21), "f")))
    return m.Div(blur(m, total), number(m, 441))


@hazard
def local_variance(m):
    x = m.input(1, 3, 7, 9, low=196, high=204)
    return m.Sub(blur(m, m.Mul(x, x)), square(m, blur(m, x)))


@hazard
def structural_similarity(m):
    window = m.const(np.outer([1, 2, 1], [1, 2, 1])[None, None] / 16, np.float32)
    x = m.input(1, 1, 9, 11, low=0.78, high=0.8)
    y = m.Add(x, m.input(1, 1, 9, 11, low=-0.004, high=0.004))

    def covariance(a, b):
        return m.Sub(m.Conv(m.Mul(a, b), window), m.Mul(m.Conv(a, window), m.Conv(b, window)))

    spread = m.Add(m.Add(covariance(x, x), covariance(y, y)), number(m, 1e-5))
    return m.Div(m.Add(m.Mul(covariance(x, y), number(m, 2)), number(m, 1e-5)), spread)


@hazard
def distances_from_norms(m):
    x = m.Add(features(m, 7), number(m, 9))
    norms = m.ReduceSum(m.Mul(x, x), m.ints(1))
    products = m.Mul(m.MatMul(x, m.Transpose(x)), number(m, -2))
    return m.Add(m.Add(norms, m.Transpose(norms)), products)


@hazard
def edges_on_an_offset(m):
    sobel = m.const(np.outer([1, 2, 1], [1, 0, -1])[None, None], np.float32)
    return m.Conv(blur(m, m.input(1, 1, 9, 11, low=899, high=901)), sobel)


@hazard
def norm_of_an_offset(m):
    x = blur(m, m.input(1, 3, 9, 7, low=899, high=901))
    return m.InstanceNormalization(x, m.weight(3), m.weight(3))


@hazard
def threshold_on_an_offset(m):
    x = blur(m, m.input(1, 3, 9, 7, low=899, high=901))
    return m.Cast(m.Greater(x, number(m, 900)), to=1)


@hazard
def differences_of_a_running_sum(m):
    totals = m.CumSum(features(m, 7), m.const(1, np.int64))
    totals = m.Add(totals, m.input(7, 1, low=500, high=900))
    return m.Sub(cut(m, totals, 1, 12), cut(m, totals, 0, 11))


@hazard
def logarithm_of_a_tone(m):
    tone = np.sin(0.83 * np.arange(384)).reshape(1, 1, -1)
    x = m.input(value=np.float32(tone + m.rng.normal(0, 3e-5, tone.shape)))
    turns = np.arange(1, 64)[:, None, None] * np.arange(128) * np.pi / 64
    real, imaginary = (
        m.Conv(x, m.const(wave(turns) * np.blackman(128) ** 2, np.float32), strides=[64])
        for wave in (np.cos, np.sin)
    )
    magnitude = m.Sqrt(m.Add(square(m, real), square(m, imaginary)))
    return m.Log(m.Add(m.MatMul(m.const(np.eye(9).repeat(7, 1), "f"), magnitude), number(m, 1e-6)))


def attention(m, adjust):
    x = features(m, 7)
    scores = m.MatMul(dense(m, x, 12, 6), m.Transpose(dense(m, x, 12, 6)))
    return m.MatMul(m.Softmax(adjust(scores)), x)


@hazard
def bias_that_grows_with_the_position(m):
    bias = m.const(0.707 * np.arange(2000, 2007), np.float32)
    return attention(m, lambda scores: m.Add(scores, bias))


@hazard
def mask_before_the_scale(m):
    mask = m.input(value=np.float32(np.tri(7, k=-1) - 1) * 1e9)
    return attention(m, lambda scores: m.Mul(m.Add(scores, mask), number(m, 0.125)))


@hazard
def mask_before_a_maximum(m):
    mask = m.input(value=np.float32([0, -1e9, 0]).reshape(3, 1))
    return m.ReduceMax(m.Add(features(m, 3), mask), axes=[1])


@hazard
def learned_offsets_from_a_grid(m):
    grid = m.const(np.arange(900, 912), np.float32)
    points = blur(m, m.Reshape(m.Add(features(m, 7), grid), m.ints(1, 1, 7, 12)))
    return m.Sub(points, m.input(value=np.arange(901, 911, dtype=np.float32)))


@hazard
def blur_beside_edges(m):
    sobel = np.outer([1, 2, 1], [1, 0, -1])
    bank = m.const(np.stack([abs(sobel) / 8, sobel, sobel.T])[:, None], np.float32)
    return cut(m, m.Conv(blur(m, m.input(1, 1, 9, 11, low=899, high=901)), bank), 1, 3, axis=1)


@hazard
def norm_after_the_first_layer(m):
    y = m.conv(m.input(1, 3, 9, 7, low=899, high=901), 3, 5, pads=[0] * 4)
    return m.InstanceNormalization(y, m.weight(5), m.weight(5))


@hazard
def product_of_factors_near_one(m):
    factors = m.Sub(number(m, 1), m.Mul(m.Sigmoid(features(m, 99)), number(m, 1e-4)))
    return m.Sub(number(m, 1), m.ReduceProd(m.Transpose(factors), axes=[1]))


@hazard
def large_integers_through_pools(m):
    counts = m.input(value=m.rng.integers(100_000, 100_009, (1, 2, 7, 9)))
    return blur(m, blur(m, m.Cast(counts, to=1)))
