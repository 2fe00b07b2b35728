"""Quantised weights stay integers and scales, in every kind of file, and give LiteRT's answer."""

import itertools

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import clmlc
from clmlc.debug.verification.litert import has_hybrid_ops
from clmlc.frontends import import_model
from clmlc.passes.simplify import simplify
from tests.support.comparing import TIGHT, assert_same
from tests.support.large_models import count_as_large, forbid_whole_weights, weights_of
from tests.support.packed_layers import bits_of_weights
from tests.support.sweeps import covering, mostly_slow
from tests.support.targets import BUFFERS, TEXTURES
from tests.support.tflite_builder import NARROW_BITS, RELU6, codes_between, litert_outputs, options

STRIDES = {"strideH": 2, "strideW": 1}
DEPTH, OUTPUTS = 37, 11


def assert_packed(m, module, count, dtype):
    assert bits_of_weights(m.path) == [4 if dtype in NARROW_BITS else 8] * count
    assert sum(tensor.storage == "uint32" for tensor in weights_of(module)) >= count


def codes(m, dtype, shape):
    least, greatest = codes_between(dtype)
    return m.rng.integers(least + (dtype == "int8"), greatest + 1, shape)


def by_channel(m, dtype, shape, axis, has_zeros=False):
    count, (least, greatest) = 1 if axis is None else shape[axis], codes_between(dtype)
    scales = m.rng.uniform(0.3, 0.6, count) / (greatest - least)
    zeros = (least + greatest + 1) // 2 + m.rng.integers(-1, 2, count) if has_zeros else 0
    return m.const(codes(m, dtype, shape), dtype, grid=(scales, zeros, axis or 0))


def by_block(m, dtype, shape, blocks, scale_dtype="float16", zero_dtype=None):
    sizes = blocks if np.ndim(blocks) else (1, blocks)
    grid = [-(-extent // size) for extent, size in zip(shape, sizes, strict=True)]
    least, greatest = codes_between(dtype)
    scales = (m.rng.uniform(0.3, 0.6, grid) / (greatest - least)).astype(scale_dtype)
    zeros = zero_dtype and m.rng.uniform(least, greatest, grid).astype(zero_dtype)
    return m.in_blocks(codes(m, dtype, shape), dtype, blocks, scales, zeros)


def unrounded(m, *shape, least=-127):
    """LiteRT rounds float data to 8 bits, between its extremes. That leaves these as they are."""
    data = m.rng.integers(least, 128, shape)
    data[..., ::16], data[..., 1::16] = 127, least
    return m.input(value=data / 128)


def ids(m):
    return m.input(value=[OUTPUTS - 1, 0, 3], dtype="int32")


def filters(m, x, weight, bias, **result):
    """`weight` takes a shape and the axis of its outputs, and `bias` their number."""
    fused = {"fusedActivationFunction": RELU6}
    flat, dense = options("FullyConnected"), options("Conv2D", **STRIDES, **fused)
    depthwise = options("DepthwiseConv2D", depthMultiplier=1, **STRIDES)
    return [
        m.FULLY_CONNECTED(x, weight((OUTPUTS, DEPTH), 0), bias(OUTPUTS), options=flat, **result),
        m.CONV_2D(x, weight((OUTPUTS, 3, 2, DEPTH), 0), bias(OUTPUTS), options=dense, **result),
        m.DEPTHWISE_CONV_2D(
            x, weight((1, 5, 5, DEPTH), 3), bias(DEPTH), options=depthwise, **result
        ),
        m.TRANSPOSE_CONV(
            m.const([1, 10, 3, OUTPUTS]),
            weight((OUTPUTS, 3, 2, DEPTH), 0),
            x,
            bias(OUTPUTS),
            options=options("TransposeConv", **STRIDES),
            **result,
        ),
    ]


def test_dynamic_range_layers(m):
    def weight(shape, axis):
        return by_channel(m, "int8", shape, axis)

    x = unrounded(m, 2, 3, DEPTH)
    outputs = [
        m.FULLY_CONNECTED(x, weight((OUTPUTS, DEPTH), None), m.weight(OUTPUTS)),
        m.BATCH_MATMUL(x, weight((DEPTH, OUTPUTS), None), options=options("BatchMatMul")),
        m.EMBEDDING_LOOKUP(ids(m), weight((OUTPUTS, DEPTH), 0)),
    ]
    assert_packed(m, m.check(*outputs), 3, "int8")


@mostly_slow("dtype", ["int4", "int8"], quick=[0])
def test_dynamic_range_filters_differ_only_by_literts_rounding_of_the_data(m, dtype):
    """That is half a step of 1/127 at most. It is uniform, so a sum has a known deviation."""
    weights = []

    def weight(shape, axis):
        # With float data, LiteRT's last two filters take no 4 bits.
        weights.append(by_channel(m, "int8" if len(weights) > 1 else dtype, shape, axis))
        return weights[-1]

    outputs = filters(m, m.input(1, 5, 3, DEPTH), weight, m.weight)
    expected = litert_outputs(m.save(*outputs), m.feeds)
    actual = clmlc.compile(m.path).run(m.feeds)
    assert None not in bits_of_weights(m.path)
    for (name, wanted), terms in zip(
        expected.items(), (DEPTH, 6 * DEPTH, 25, 4 * DEPTH), strict=True
    ):
        largest_deviation = 0.3 / 3**0.5 * terms**0.5 / 127 / 12**0.5
        assert np.abs(actual[name] - wanted).max() < 5 * largest_deviation, name
    assert clmlc.verify(m.path, inputs=m.feeds).ok


@covering(
    ("dtype", ["uint8", "int4", "int2", "uint4", "int8"]),
    ("target, precision", [(TEXTURES, "float32"), (BUFFERS, "float16_acc32")]),
)
def test_weights_behind_dequantize(m, dtype, target, precision):
    def weight(shape, axis):
        return m.DEQUANTIZE(by_channel(m, dtype, shape, axis, has_zeros=True))

    x = m.input(1, 5, 3, DEPTH)
    outputs = [
        *filters(m, x, weight, m.weight),
        m.BATCH_MATMUL(
            x, weight((OUTPUTS, DEPTH), None), options=options("BatchMatMul", adjY=True)
        ),
        m.GATHER(weight((OUTPUTS, DEPTH), 1), ids(m), options=options("Gather")),
    ]
    assert_packed(m, m.check(*outputs, target=target, precision=precision), 6, dtype)
    assert not has_hybrid_ops(m.path)


@mostly_slow(
    "data, dtype",
    [("int8", "int8"), ("uint8", "uint8"), ("int16", "int8"), ("int8", "int4")],
    quick=[0, 1],
)
def test_full_integer_layers(m, data, dtype):
    least, greatest = codes_between(data)
    grid = (8 / (greatest - least), {"int8": -9, "uint8": 120, "int16": 0}[data])
    counter = itertools.count()
    same, reach = {"dtype": data, "grid": grid}, 1 / grid[0]
    x = m.input(1, 5, 3, DEPTH, low=grid[1] - reach, high=grid[1] + reach, **same)

    def weight(shape, axis):
        # LiteRT's transposed convolution takes no 4 bits.
        own = "int8" if dtype == "int4" and next(counter) == 3 else dtype
        return by_channel(m, own, shape, None if data == "uint8" else axis, data == "uint8")

    def bias(count):
        scales = np.multiply(m.graph.tensors[-1].quantization.scale, grid[0])
        wide = "int64" if data == "int16" else "int32"
        return m.const(m.rng.uniform(-1, 1, count) / scales, wide, grid=(scales, 0))

    outputs = filters(m, x, weight, bias, **same)
    if data != "uint8":
        table = m.const(codes(m, "int8", (OUTPUTS, DEPTH)), "int8", grid=(0.002, 3))
        outputs.append(
            m.GATHER(table, ids(m), options=options("Gather"), dtype="int8", grid=(0.002, 3))
        )
    expected = litert_outputs(m.save(*outputs), m.feeds)
    module = clmlc.compile(m.path)
    for name, actual in module.run(m.feeds).items():
        assert len(np.unique(expected[name])) > 20, name
        assert np.abs(actual.astype(int) - expected[name]).max() <= 1, name
    assert data != "int16" or clmlc.verify(m.path, inputs=m.feeds).ok
    assert bits_of_weights(m.path)[:3] == [NARROW_BITS.get(dtype, 8)] * 3
    assert None not in bits_of_weights(m.path)
    assert sum(tensor.storage == "uint32" for tensor in weights_of(module)) >= len(outputs)


def test_weights_that_the_model_quantises_or_moves_itself(m):
    """Training for quantisation leaves the first."""
    grid = {"dtype": "int8", "grid": (0.007, 2)}
    trained = m.DEQUANTIZE(m.QUANTIZE(m.weight(OUTPUTS, DEPTH), **grid))
    turned = m.TRANSPOSE(
        by_channel(m, "int8", (DEPTH, OUTPUTS), 1),
        m.const([1, 0]),
        shape=(OUTPUTS, DEPTH),
        dtype="int8",
        grid=(m.rng.uniform(0.001, 0.01, OUTPUTS), 0, 0),
    )
    x = m.input(2, DEPTH)
    outputs = (m.FULLY_CONNECTED(x, w, m.weight(OUTPUTS)) for w in (trained, m.DEQUANTIZE(turned)))
    assert_packed(m, m.check(*outputs), 2, "int8")


@mostly_slow(
    "dtype, blocks, scale_dtype, zero_dtype",
    [
        ("int4", 32, "float16", None),
        ("int2", (1, 32), "float32", "float32"),
        ("uint8", (1, 48), "float16", "int16"),
        ("uint4", (1, 96), "float32", "int32"),
    ],
    quick=[0, 1],
)
def test_layers_in_blocks(m, dtype, blocks, scale_dtype, zero_dtype):
    weight = by_block(m, dtype, (OUTPUTS, 96), blocks, scale_dtype, zero_dtype)
    x = unrounded(m, 3, 96, least=-127 if np.ndim(blocks) else -128)
    dense = m.FULLY_CONNECTED(x, weight, m.weight(OUTPUTS))
    path = m.save(dense, m.EMBEDDING_LOOKUP(ids(m), weight))
    module = clmlc.compile(path)
    assert_same(module.run(m.feeds), litert_outputs(path, m.feeds, optimised=True), 1e-5)
    assert bits_of_weights(path) == [4 if dtype in NARROW_BITS else 8] * 2
    assert "uint32" in {tensor.storage for tensor in weights_of(module)}


def test_blocks_with_integer_data(m):
    x = m.input(3, 96, low=-128, high=127, dtype="int8", grid=(0.01, 5))
    weight = by_block(m, "int4", (OUTPUTS, 96), (1, 32), zero_dtype="int8")
    bias = m.weight(OUTPUTS, low=-999, high=999, dtype="int32", grid=(0.001, 0))
    result = {"dtype": "int8", "grid": (0.04, -3), "options": options("FullyConnected")}
    (expected,) = litert_outputs(
        m.save(m.FULLY_CONNECTED(x, weight, bias, **result)), m.feeds
    ).values()
    assert np.abs(clmlc.compile(m.path)(m.feeds["t0"]).astype(int) - expected).max() <= 1
    assert bits_of_weights(m.path) == [4]
    with pytest.raises(clmlc.ModelError, match="bias 'b' has no scale"):
        import_model(
            m.save(m.FULLY_CONNECTED(x, weight, m.const([1] * OUTPUTS, name="b"), **result))
        )


def test_any_blocks_behind_dequantize(m):
    """They may be ragged, span several axes, and share their scales along an axis."""
    shape, rng = (OUTPUTS, DEPTH), m.rng
    shared = rng.uniform(-0.1, 0.1, (1, 3)).astype("f"), rng.uniform(-1, 1, (6, 1)).astype("f")
    weights = [
        by_block(m, "int4", shape, (1, 16), zero_dtype="int8"),
        by_block(m, "int4", shape, (4, 10), "float32", "float32"),
        m.in_blocks(codes(m, "int4", shape), "int4", (2, 16), *shared),
        m.in_blocks(codes(m, "int4", shape), "int4", (2, 16), shared[0]),
    ]
    x = m.input(2, DEPTH)
    m.check(*(m.FULLY_CONNECTED(x, m.DEQUANTIZE(w), m.weight(OUTPUTS)) for w in weights))
    assert bits_of_weights(m.path) == [4] * 4


def test_a_block_size_alone_takes_flat_scales_and_unset_zero_points(m):
    rows, values = ids(m), codes(m, "int4", (OUTPUTS, 64))
    table = m.in_blocks(values, "int4", 32, m.rng.uniform(0.1, 1, 2 * OUTPUTS).astype("f2"))
    m.graph.tensors[table].quantization.details.zeroPoints = 0
    m.check(
        m.EMBEDDING_LOOKUP(rows, table),
        m.EMBEDDING_LOOKUP(rows, table, dtype="float16"),
        tolerance=1e-3,
    )


@mostly_slow("dtype, depth", [("int4", 96), ("int4", 95), ("int2", 96), ("int8", 96)], quick=[0])
def test_blocks_of_a_large_file_are_read_in_pieces(m, dtype, depth, monkeypatch):
    weight = m.DEQUANTIZE(by_block(m, dtype, (175, depth), (1, 16), zero_dtype="int8"))
    y = m.FULLY_CONNECTED(m.input(1, depth), weight, m.weight(175))
    expected = litert_outputs(m.save(y), m.feeds)
    count_as_large(monkeypatch)
    forbid_whole_weights(monkeypatch)
    stored = [node for node in import_model(m.path).nodes() if node.is_constant]
    assert sum(bool(node.lazy) for node in stored if node.type.size > 1000) == 3
    module = clmlc.compile(m.path)
    assert_same(module.run(m.feeds), expected, TIGHT["float32"])
    assert "uint32" in {tensor.storage for tensor in weights_of(module)}


def channels(dtype="int8", **fields):
    def build(m):
        index = m.const(np.ones((3, 8)), dtype, grid=([1, 2, 3], 0, 0), name="w")
        vars(m.graph.tensors[index].quantization).update(fields)
        return index

    return build


def blocks(sizes=4, scales=((1.0, 1.0),) * 3, zeros=None, kind=None, **fields):
    def build(m):
        arrays = (None if x is None else np.array(x) for x in (scales, zeros))
        index = m.in_blocks(np.ones((3, 8)), "int4", sizes, *arrays, name="w")
        quantization = m.graph.tensors[index].quantization
        vars(quantization.details).update(fields)
        quantization.detailsType = kind or quantization.detailsType
        return index

    return build


def blocks_of_an_input(m):
    index = blocks()(m)
    m.graph.tensors[index].buffer = 0
    m.graph.inputs.append(index)
    return index


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (channels(scale=[1, 2]), r"2 scales for axis 0 of the shape \(3, 8\)"),
        (channels(quantizedDimension=2), "3 scales for axis 2"),
        (channels(scale=[1, -2, 3]), "the scale -2"),
        (channels(scale=[1, np.nan, 3]), "the scale nan"),
        (channels(scale=[0, 0, 0]), "no scale"),
        (channels(zeroPoint=[0, 0]), "2 zero points for 3 scales"),
        (channels(zeroPoint=[0, 128, 0]), "zero point 128, but int8 is from -128 to 127"),
        (channels("int4", zeroPoint=[-9]), "zero point -9, but int4 is from -8 to 7"),
        (channels(detailsType=schema.QuantizationDetails.BlockwiseQuantization), "no size"),
        (blocks(0), r"no blocks of \(1, 0\)"),
        (blocks((1, -4)), "no blocks of"),
        (blocks((4,)), "no blocks of"),
        (blocks(2), r"take \(3, 4\) scales, not \(3, 2\)"),
        (blocks((2, 4)), r"take \(2, 2\) scales"),
        (blocks((1, 4), zeros=[1, 2]), r"take \(3, 2\) zero points, not \(2,\)"),
        (blocks(scales=[[1, 2]] * 3), "no constant of floats"),
        (blocks(scales=None), "scales in tensor -1"),
        (blocks((1, 4), zeroPoints=99), "zero points in tensor 99"),
        (blocks(scales=[[1, np.inf]] * 3), "not finite"),
        (blocks(zeros=[[1, np.nan]] * 3), "not finite"),
        (blocks(kind=schema.QuantizationDetails.MultiAxisQuantization), "by channel or by block"),
        (blocks_of_an_input, "must be a constant"),
    ],
)
def test_bad_scales_are_refused_by_name(m, build, cause):
    path = m.save(m.FULLY_CONNECTED(m.input(1, 8), build(m), -1))
    with pytest.raises(clmlc.ModelError, match=f"'w'.* {cause}"):
        clmlc.compile(path)


def test_bad_scales_of_a_tensor_that_nothing_needs_do_no_harm(m):
    channels(scale=[1, 2])(m)
    module = clmlc.compile(m.save(m.NEG(m.input(3))))
    np.testing.assert_array_equal(module(m.feeds["t1"]), -m.feeds["t1"])


def test_a_changed_byte_never_gives_a_traceback(m, rng):
    x = m.FULLY_CONNECTED(m.input(1, 4), by_block(m, "int4", (4, 4), 2), -1)
    weight = m.DEQUANTIZE(by_block(m, "int2", (2, 4), (1, 3), zero_dtype="int8"))
    y = m.FULLY_CONNECTED(m.FULLY_CONNECTED(x, weight, -1), by_channel(m, "int8", (2, 2), 0), -1)
    content, refusals = m.save(y).read_bytes(), 0
    for position in rng.permutation(len(content))[:300]:
        damaged = bytearray(content)
        damaged[position] ^= rng.choice([1, 4, 128, 255])
        m.path.write_bytes(damaged)
        try:
            simplify(import_model(m.path), 2)
        except clmlc.Error:
            refusals += 1
    assert refusals > 50
