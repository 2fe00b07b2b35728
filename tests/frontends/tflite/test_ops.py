"""Each TFLite converter, against LiteRT."""

import struct

import numpy as np
import pytest

import clmlc
from clmlc.runtime.module import internals
from clmlc.testing import assert_close
from tests.support.sweeps import covering
from tests.support.tflite_builder import RELU, RELU6, RELU_N1_TO_1, SAME, VALID, options


def window(kind, padding, activation=0, **fields):
    fields = {"strideH": 2, "strideW": 1, **fields}
    return options(kind, padding=padding, fusedActivationFunction=activation, **fields)


@pytest.mark.parametrize(("padding", "activation"), [(SAME, RELU6), (VALID, RELU_N1_TO_1)])
def test_convolutions(m, padding, activation):
    x = m.input(2, 10, 9, 6, low=-4, high=4)
    dense = window("Conv2D", padding, activation, dilationWFactor=2)
    depthwise = window("DepthwiseConv2D", padding, RELU, depthMultiplier=2)
    module = m.check(
        m.CONV_2D(x, m.weight(5, 3, 2, 6), m.weight(5), options=dense),
        m.CONV_2D(x, m.weight(4, 3, 3, 3), m.weight(4), options=dense),
        m.DEPTHWISE_CONV_2D(x, m.weight(1, 3, 4, 12), m.weight(12), options=depthwise),
    )
    assert "transpose" not in {op for step in module.steps for op in step.ops}


@pytest.mark.parametrize(("padding", "space"), [(SAME, (9, 12)), (VALID, (12, 13))])
def test_transposed_convolution(m, padding, space):
    operands = m.const([1, *space, 5]), m.weight(5, 3, 4, 3), m.input(1, 5, 4, 3), m.weight(5)
    m.check(m.TRANSPOSE_CONV(*operands, options=window("TransposeConv", padding, RELU, strideW=3)))


@pytest.mark.parametrize(("padding", "space"), [(1, (10, 12)), (1, (9, 11)), (2, (12, 14))])
def test_mediapipe_transposed_convolution(m, padding, space):
    operands = m.input(1, 5, 4, 3), m.weight(5, 4, 5, 3), m.weight(5)
    custom = struct.pack("<3i", padding, 3, 2)
    y = m.Convolution2DTransposeBias(*operands, custom=custom, shape=(1, *space, 5))
    m.check(y, xnnpack=True)


def test_convolutions_in_three_dimensions(m):
    x, geometry = m.input(1, 4, 5, 3, 2), window("Conv3D", SAME, strideD=2)
    shape = m.const([1, 8, 9, 3, 3])
    m.check(
        m.CONV_3D(x, m.weight(2, 3, 2, 2, 3), m.weight(3), options=geometry),
        m.CONV_3D_TRANSPOSE(shape, m.weight(3, 3, 2, 3, 2), x, m.weight(3), options=geometry),
    )


@pytest.mark.parametrize(("padding", "size"), [(SAME, (3, 2)), (VALID, (8, 7))])
def test_pools(m, padding, size):
    x = m.input(1, 8, 7, 5)
    geometry = window("Pool2D", padding, filterHeight=size[0], filterWidth=size[1])
    pools = m.MAX_POOL_2D, m.AVERAGE_POOL_2D, m.L2_POOL_2D
    m.check(*(pool(x, options=geometry) for pool in pools))


@pytest.mark.parametrize("mode", [{}, {"alignCorners": True}, {"halfPixelCenters": True}])
def test_resizing(m, mode):
    x, size = m.input(1, 14, 7, 3), m.const([46, 5])
    m.check(
        m.RESIZE_BILINEAR(x, size, options=options("ResizeBilinear", **mode)),
        m.RESIZE_NEAREST_NEIGHBOR(x, size, options=options("ResizeNearestNeighbor", **mode)),
    )


def test_unary_ops(m):
    x, positive = m.input(3, 7, low=-8, high=8), m.input(3, 7, low=0.1, high=4)
    names = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC NEG RELU RELU6 RELU_0_TO_1 ROUND SIGN"
    m.check(
        *(getattr(m, name)(x) for name in f"{names} RELU_N1_TO_1 SIN SQUARE TANH".split()),
        *(op(positive) for op in (m.LOG, m.RSQRT, m.SQRT)),
        *(m.GELU(x, options=options("Gelu", approximate=flag)) for flag in (False, True)),
        m.LEAKY_RELU(x, options=options("LeakyRelu", alpha=0.3)),
        m.CAST(x, dtype="int32"),
    )


def test_binary_ops(m):
    x, y = m.input(3, 7, low=-8, high=8), m.input(7, low=0.5, high=3)
    names = "DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL PRELU SQUARED_DIFFERENCE SUB"
    m.check(
        *(getattr(m, name)(x, y) for name in names.split()),
        m.ADD(x, y, options=options("Add", fusedActivationFunction=RELU6)),
        m.POW(y, x),
        m.ATAN2(x, m.input(3, 7)),
        m.ADD_N(x, x, m.input(3, 7)),
    )


def test_integers_and_bools(m):
    x, y = (
        m.input(3, 5, low=-4, high=4, dtype="int32"),
        m.input(value=[1, 2, 3, 1, 2], dtype="int32"),
    )
    names = "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL"
    flags = [getattr(m, name)(x, y, dtype="bool") for name in names.split()]
    arithmetic = m.DIV, m.FLOOR_DIV, m.FLOOR_MOD, m.BITWISE_XOR, m.RIGHT_SHIFT
    rows = m.input(value=[1, 0, 1], dtype="bool")
    m.check(
        *flags,
        *(op(x, y, dtype="int32") for op in arithmetic),
        *(op(flags[1], flags[3], dtype="bool") for op in (m.LOGICAL_AND, m.LOGICAL_OR)),
        *(
            op(flags[1], m.const([1]), options=options("Reducer"), dtype="bool")
            for op in (m.REDUCE_ALL, m.REDUCE_ANY)
        ),
        m.LOGICAL_NOT(flags[0], dtype="bool"),
        m.SELECT_V2(flags[2], x, y, dtype="int32"),
        m.SELECT(rows, m.input(3, 3), m.input(3, 3)),
    )


def test_reductions(m):
    x, axes = m.input(2, 3, 4, 5), m.const([1, -2, 1])
    reducers = m.MEAN, m.SUM, m.REDUCE_MAX, m.REDUCE_MIN, m.REDUCE_PROD
    m.check(
        *(op(x, axes, options=options("Reducer", keepDims=n % 2)) for n, op in enumerate(reducers)),
        m.ARG_MAX(x, m.const(-1), options=options("ArgMax", outputType=2), dtype="int32"),
        m.ARG_MIN(x, m.const(1), options=options("ArgMin", outputType=4), dtype="int64"),
        m.SOFTMAX(x, options=options("Softmax", beta=2.5)),
        m.LOG_SOFTMAX(x),
        m.L2_NORMALIZATION(x, options=options("L2Norm")),
        m.CUMSUM(x, m.const(2), options=options("Cumsum", exclusive=True, reverse=True)),
        *m.TOPK_V2(x, m.const(2), dtypes=["float32", "int32"]),
    )


@pytest.mark.parametrize(("radius", "channels"), [(1, 5), (17, 41)])
def test_local_response_normalization(m, radius, channels):
    local = options("LocalResponseNormalization", radius=radius, bias=2, alpha=0.5, beta=0.75)
    # LiteRT's reference kernel disagrees with the default one, which is what users run.
    m.check(m.LOCAL_RESPONSE_NORMALIZATION(m.input(2, 3, 4, channels), options=local), xnnpack=True)


def test_matrix_products(m):
    x, kept = m.input(2, 3, 5), options("FullyConnected", keepNumDims=True)
    fused = options("FullyConnected", fusedActivationFunction=RELU)
    m.check(
        m.FULLY_CONNECTED(x, m.weight(7, 5), -1, options=kept),
        m.FULLY_CONNECTED(x, m.weight(7, 15), m.weight(7), options=fused),
        m.BATCH_MATMUL(x, m.input(4, 3), options=options("BatchMatMul", adjX=True, adjY=True)),
    )


def test_reshaping_and_joining(m):
    x, y, two = m.input(2, 1, 6), m.input(2, 1, 6), ["float32"] * 2
    m.check(
        m.RESHAPE(x, m.const([-1, 4])),
        m.RESHAPE(x, options=options("Reshape", newShape=[3, 4])),
        m.SQUEEZE(x, options=options("Squeeze")),
        m.EXPAND_DIMS(x, m.const(-1)),
        m.TRANSPOSE(x, m.const([2, 0, 1])),
        m.BROADCAST_TO(x, m.BROADCAST_ARGS(m.const([2, 1, 6]), m.const([3, 1]), dtype="int32")),
        m.TILE(x, m.const([2, 3, 1])),
        m.REVERSE_V2(x, m.const([2])),
        m.CONCATENATION(x, y, options=options("Concatenation", axis=-2)),
        m.PACK(x, y, options=options("Pack", valuesCount=2, axis=-1)),
        *m.UNPACK(x, options=options("Unpack", num=2), dtypes=two),
        *m.SPLIT(m.const(-1), x, options=options("Split", numSplits=2), dtypes=two),
        *m.SPLIT_V(
            x, m.const([-1, 2]), m.const(2), options=options("SplitV", numSplits=2), dtypes=two
        ),
    )


def test_slicing_and_padding(m):
    x, widths = m.input(4, 5, 6), m.const([[0, 1], [2, 0], [1, 3]])

    def sliced(begin, end, strides, **masks):
        bounds = map(m.const, (begin, end, strides))
        return m.STRIDED_SLICE(x, *bounds, options=options("StridedSlice", **masks))

    m.check(
        m.SLICE(x, m.const([1, 0, 2]), m.const([2, -1, 3])),
        sliced([1, -1, 0], [9, 0, 0], [2, -2, -1], beginMask=4, endMask=4),
        sliced([-1, 1], [0, 4], [1, 1], shrinkAxisMask=1),
        sliced([0, 0, 1], [0, 0, 4], [1, 1, 2], newAxisMask=1, ellipsisMask=2),
        sliced([1, 2, 3], [2, 2, 2], [1, 1, 1], offset=True),
        sliced([-2, 2, 3], [2, -2, 2], [1, -1, 1], offset=True),
        m.PAD(x, widths),
        m.PADV2(x, widths, m.const(1.5, "float32")),
        *(m.MIRROR_PAD(x, widths, options=options("MirrorPad", mode=mode)) for mode in (0, 1)),
    )


def test_moving_blocks(m):
    x, blocks = m.input(6, 4, 6, 8), m.const([2, 3])
    m.check(
        m.DEPTH_TO_SPACE(x, options=options("DepthToSpace", blockSize=2)),
        m.SPACE_TO_DEPTH(x, options=options("SpaceToDepth", blockSize=2)),
        m.SPACE_TO_BATCH_ND(x, blocks, m.const([[1, 1], [1, 2]])),
        m.BATCH_TO_SPACE_ND(x, blocks, m.const([[1, 0], [2, 3]])),
    )


def test_indexing(m):
    x, indices = m.input(3, 4, 5, 2), m.input(value=[[2, 0], [1, 1], [2, 0]], dtype="int32")
    on, off = m.const(2.5, "float32"), m.const(-1, "float32")
    m.check(
        m.GATHER(x, indices, options=options("Gather", axis=-2)),
        m.GATHER(x, indices, options=options("Gather", axis=2, batchDims=1)),
        m.GATHER_ND(x, indices),
        m.SCATTER_ND(indices, m.input(3, 5), m.const([3, 2, 5])),
        m.EMBEDDING_LOOKUP(m.input(value=[3, 0, 3], dtype="int32"), m.weight(4, 5)),
        m.ONE_HOT(indices, m.const(4), on, off, options=options("OneHot", axis=1)),
        m.DYNAMIC_UPDATE_SLICE(x, m.input(3, 2, 2, 2), m.input(value=[0, 1, 9, 0], dtype="int32")),
    )


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_segments_and_diagonals(m, dtype):
    x, typed = m.input(6, 3, low=-9, high=9, dtype=dtype), {"dtype": dtype}
    segments = m.input(value=[3, -1, 0, 3, 0, 3], dtype="int32")
    kinds = ("MAX", "MIN", "PROD", "SUM")
    m.check(
        *(getattr(m, f"UNSORTED_SEGMENT_{k}")(x, segments, m.const(5), **typed) for k in kinds),
        m.SEGMENT_SUM(x, m.const([0, 0, 1, 1, 1, 2]), **typed),
        m.MATRIX_DIAG(x, **typed),
        m.MATRIX_SET_DIAG(m.input(6, 3, 5, high=9, **typed), x, **typed),
        m.MATRIX_SET_DIAG(m.input(6, 4, 3, high=9, **typed), x, **typed),
    )


def test_rarer_ops_that_read_by_indices(m):
    places, default = m.input(value=[[0, 4], [2, 1]], dtype="int32"), m.input()
    lengths, lines = m.input(value=[4, 0, 2], dtype="int32"), options("SparseToDense")
    edges = options("Bucketize", boundaries=[-0.5, 0, 0.25])
    m.check(
        m.SPARSE_TO_DENSE(places, m.const([3, 5]), m.input(2), default, options=lines),
        m.SPARSE_TO_DENSE(lengths, m.const([7]), m.input(), default, options=lines),
        m.REVERSE_SEQUENCE(
            m.input(5, 2, 3), lengths, options=options("ReverseSequence", seqDim=0, batchDim=2)
        ),
        m.BUCKETIZE(m.input(value=[-1, -0.5, 0, 0.1, 0.25, 7]), options=edges, dtype="int32"),
        m.WHERE(m.const([[0, 1, 1], [1, 0, 0]], "bool"), dtype="int64"),
    )


def test_bitcasts_between_widths(m):
    floats, octets = m.input(3, 5), m.input(3, 4, low=-128, high=127, dtype="int8")
    m.check(
        *(m.BITCAST(floats, dtype=dtype) for dtype in ("int32", "uint8", "int16")),
        m.BITCAST(octets, dtype="int32"),
        m.BITCAST(m.input(5, 2, low=-9e8, high=9e8, dtype="int32"), dtype="int64"),
    )


@pytest.mark.parametrize("precision", ["float32", "float16_acc32"])
@pytest.mark.parametrize(("low", "high", "bits"), [(0, 6, 8), (-1.3, 0.9, 4), (0.4, 2, 12)])
def test_fake_quant(m, low, high, bits, precision):
    x = m.ADD(m.input(7, 31, low=-2, high=7), m.weight(31))
    grid = options("FakeQuant", min=low, max=high, numBits=bits)
    m.check(m.FAKE_QUANT(x, options=grid), precision=precision)


def test_fake_quant_with_a_narrow_range(m):
    grid = options("FakeQuant", min=-0.7, max=0.7, numBits=4, narrowRange=True)
    module = clmlc.compile(m.save(m.FAKE_QUANT(m.input(99), options=grid)))
    assert_close(module(m.feeds["t0"]), m.feeds["t0"].round(1).clip(-0.7, 0.7), 1e-6)


@pytest.mark.parametrize("lengths", [(1, 16), (1, 8), (4, 32), (2, 4)])
def test_fourier_transforms_pad_and_crop(m, lengths):
    spectrum = m.RFFT2D(m.input(2, 3, 11), m.const(lengths), dtype="complex64")
    m.check(m.COMPLEX_ABS(spectrum), m.REAL(spectrum), m.IMAG(spectrum))


def test_complex_tensors_move_and_multiply(m, rng):
    typed = {"dtype": "complex64"}
    spectra = m.RFFT2D(m.input(3, 1, 16), m.const([1, 16]), **typed)
    rows = m.RESHAPE(spectra, m.const([3, 9]), **typed)
    turns = m.const(np.exp(1j * rng.random((3, 9))), "complex64")
    masked = m.MUL(m.MUL(rows, turns, **typed), m.CAST(m.input(9), **typed), **typed)
    m.check(m.IMAG(masked), m.CAST(masked))
    with pytest.raises(clmlc.ModelError, match="Output: It is complex"):
        clmlc.compile(m.save(masked))
    with pytest.raises(clmlc.ModelError, match="EXP: It is not supported on complex"):
        clmlc.compile(m.save(m.REAL(m.EXP(masked, **typed))))


@pytest.mark.parametrize("precision", ["float32", "float16_acc32"])
def test_a_log_spectrogram_keeps_its_quiet_bins(m, rng, precision):
    tone = np.sin(np.arange(256) * np.pi / 8) + rng.normal(0, 1e-3, (5, 1, 256))
    spectra = m.RFFT2D(m.input(value=tone), m.const([1, 256]), dtype="complex64")
    m.check(m.LOG(m.COMPLEX_ABS(spectra)), precision=precision, tolerance=3e-3)


def pool_struct(mode, size, strides):
    return struct.pack("<10i", mode, *strides[::-1], *size[::-1], 0, 0, 0, 0, 0)


@covering(
    ("mode, space, size", [(2, (8, 12), (2, 2)), (1, (9, 8), (3, 2)), (1, (7, 5), (2, 2))]),
    ("precision", ["float32", "float16_acc32"]),
)
def test_mediapipes_pooling_and_unpooling(m, mode, space, size, precision):
    x, custom = m.ADD(m.input(1, *space, 6), m.weight(6)), pool_struct(mode, size, size)
    small = (1, -(-space[0] // size[0]), -(-space[1] // size[1]), 6)
    peaks, taps = m.tensor(small), m.tensor(small)
    m.graph.tensors[x].shape = [1, *space, 6]
    m.operator("MaxPoolingWithArgmax2D", [x], [peaks, taps], custom=custom)
    large = (1, small[1] * size[0], small[2] * size[1], 6)
    y = m.MaxUnpooling2D(peaks, taps, custom=pool_struct(2, size, size), shape=large)
    module = m.check(y, xnnpack=True, precision=precision)
    assert not internals(module).plan.faults
    assert clmlc.verify(m.path, m.feeds).ok


def test_taps_are_mediapipes_floats_and_the_first_of_a_tie(m):
    x = m.input(value=np.reshape([[1, 5, 5], [5, 2, 0], [7, 2, 7]], (1, 3, 3, 1)))
    custom = pool_struct(2, (2, 2), (1, 1))
    path = m.save(*m.MaxPoolingWithArgmax2D(x, custom=custom, dtypes=["float32"] * 2))
    peaks, taps = clmlc.compile(path)(m.feeds["t0"])
    assert peaks.ravel().tolist() == [5, 5, 7, 7]
    assert_close(taps.ravel(), [1.1, 0.1, 2.1, 3.1], 1e-6)


def test_unpooling_checks_the_taps_that_it_is_given(m):
    operands, custom = (m.input(1, 1, 1, 1) for _ in "xt"), pool_struct(2, (2, 2), (2, 2))
    module = clmlc.compile(m.save(m.MaxUnpooling2D(*operands, custom=custom)))
    assert module([[[[9]]]], [[[[2.1]]]]).ravel().tolist() == [0, 0, 9, 0]
    with pytest.raises(clmlc.RunError, match="from 0 to 3"):
        module([[[[9]]]], [[[[4.1]]]])


def test_shape_arithmetic_folds(m):
    x = m.input(2, 3)
    shape = m.SHAPE(x, options=options("Shape", outType=2), dtype="int32")
    steps = m.RANGE(m.const(1), m.const(9), m.RANK(x, dtype="int32"), dtype="int32")
    m.check(m.ADD(m.FILL(shape, m.input()), m.ZEROS_LIKE(x)), steps)


def test_ranges_are_counted_in_their_own_type(m):
    floats = [(0, 1, 1 / 25), (0, 0.3, 0.1), (0, 7, 0.7), (9, -300, -0.1)]
    m.check(
        *(m.RANGE(*(m.const(value, "float32") for value in bounds)) for bounds in floats),
        m.RANGE(*(m.const(value, "int64") for value in (2**60, 2**60 - 7, -3)), dtype="int64"),
        m.NEG(m.input(1)),
    )


@pytest.mark.parametrize("condition", [False, True])
def test_if(m, condition):
    first, second = (m.subgraph([((5,),)], lambda x, op=op: [op(x)]) for op in (m.SIN, m.EXP))
    branches = options("If", thenSubgraphIndex=first, elseSubgraphIndex=second)
    x, flags = m.input(5), (m.input(value=[condition], dtype="bool"), m.const([condition], "bool"))
    m.check(*(m.IF(flag, x, options=branches) for flag in flags))


def test_while_and_composites_are_inlined(m):
    types = [((), "int32"), ((5,), "float32")]
    test = m.subgraph(types, lambda n, _: [m.LESS(n, m.const(3), dtype="bool")])
    body = m.subgraph(types, lambda n, x: [m.ADD(n, m.const(1), dtype="int32"), m.COS(x)])
    loop = options("While", condSubgraphIndex=test, bodySubgraphIndex=body)
    _, looped = m.WHILE(m.const(0), m.input(5), options=loop, dtypes=["int32", "float32"])
    inner = m.subgraph(types[1:], lambda x: [m.MUL(x, m.LOGISTIC(x))])
    composite = options("StableHLOComposite", name="silu", decompositionSubgraphIndex=inner)
    composite.compositeAttributes = np.zeros(1, np.uint8)
    m.check(m.STABLEHLO_COMPOSITE(looped, options=composite))
