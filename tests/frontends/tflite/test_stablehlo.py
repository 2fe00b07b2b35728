"""StableHLO's ops in TFLite files, against LiteRT or, where it has no kernel, NumPy and ONNX."""

import numpy as np
import pytest

import clmlc
from clmlc.testing import assert_close
from tests.support import onnx_builder
from tests.support.sweeps import covering
from tests.support.tflite_builder import options


def body(m, op_type, dtype="float32"):
    """With no op, it takes the new value."""

    def combine(old, new):
        return [getattr(m, op_type)(old, new, dtype=dtype) if op_type else new]

    return m.subgraph([((), dtype)] * 2, combine)


def test_elementwise_ops(m):
    x, y = m.input(3, 5), m.input(3, 5)
    a, b = (m.input(7, low=low, high=9, dtype="int32") for low in (-9, 0))
    p, q = (m.input(value=flags, dtype="bool") for flags in ([0, 0, 1, 1], [0, 1, 0, 1]))
    m.check(
        *(getattr(m, f"STABLEHLO_{op}")(x, y) for op in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")),
        m.STABLEHLO_AND(a, b, dtype="int32"),
        m.STABLEHLO_SHIFT_LEFT(a, b, dtype="int32"),
        m.STABLEHLO_AND(p, q, dtype="bool"),
    )


def test_elementwise_ops_that_litert_lacks(m):
    x, y, (a, b) = m.input(9, low=0.1, high=3), m.input(9, low=0.5), m.rng.integers(1, 99, (2, 9))
    u, v = m.feeds.values()
    i, j, typed = m.input(value=-a, dtype="int32"), m.const(b), {"dtype": "int32"}
    unary = {"COSINE": np.cos(u), "EXPONENTIAL": np.exp(u), "FLOOR": np.floor(u), "LOG": np.log(u)}
    unary |= {"LOGISTIC": 1 / (1 + np.exp(-u)), "NEGATE": -u, "RSQRT": u**-0.5, "TANH": np.tanh(u)}
    binary = {"DIVIDE": u / v, "POWER": u**v, "SUBTRACT": u - v}
    expected = {getattr(m, f"STABLEHLO_{op}")(x): value for op, value in unary.items()}
    expected |= {getattr(m, f"STABLEHLO_{op}")(x, y): value for op, value in binary.items()}
    expected[m.STABLEHLO_ABS(i, **typed)] = a
    expected[m.STABLEHLO_OR(i, j, **typed)] = -a | b
    expected[m.STABLEHLO_REMAINDER(i, j, **typed)] = np.fmod(-a, b)
    expected[m.STABLEHLO_CONVERT(x, **typed)] = u.astype(int)
    expected[m.STABLEHLO_CLAMP(y, x, m.const(2, "float32"))] = u.clip(v, 2)
    expected[m.STABLEHLO_SELECT(m.const(a > b, "bool"), x, y)] = np.where(a > b, u, v)
    found = clmlc.compile(m.save(*expected)).run(m.feeds)
    np.testing.assert_allclose([*found.values()], [*expected.values()], rtol=1e-5)


def test_scales_are_ignored_as_in_litert(m):
    fine, coarse = {"dtype": "int8", "grid": (0.1, 5)}, {"dtype": "int8", "grid": (0.5, -3)}
    x, y = m.input(4, 7, low=-9, high=9, **fine), m.input(4, 7, low=-9, high=9, **coarse)
    index = m.subgraph([((), "int8", (0.1, 5))] * 2, lambda a, b: [m.MAXIMUM(a, b, **fine)])
    window = options("StablehloReduceWindow", windowDimensions=[2, 3], bodySubgraphIndex=index)
    m.check(
        *(
            getattr(m, f"STABLEHLO_{op}")(x, y, **fine)
            for op in ("ADD", "MULTIPLY", "MAXIMUM", "AND")
        ),
        m.STABLEHLO_REDUCE_WINDOW(x, m.const(-128, **fine), options=window, **fine),
        m.WHERE(m.const([0, 5, 3], **fine), dtype="int64"),
    )


def test_padding_between_elements(m):
    x, fill = m.input(3, 1, 5), m.input()
    widths = {"edgePaddingLow": [1, 0, -2], "edgePaddingHigh": [-1, 2, 3]}
    m.check(
        m.STABLEHLO_PAD(
            x, fill, options=options("StablehloPad", **widths, interiorPadding=[2, 1, 1])
        ),
        m.DILATE(x, m.const([2, 3, 3]), fill),
    )


WINDOWS = {
    "channels first": ([1, 1, 3, 2], [1, 1, 2, 2], [1] * 4, [1, 1, 2, 1], [0, 0, 0, 0, 1, 2, 0, 1]),
    "channels last": ([1, 3, 3, 1], [1, 2, 2, 1], [1] * 4, [1] * 4, [0, 0, 1, 2, 4, 0, 0, 0]),
    "every axis": (
        [2, 2, 1, 3],
        [1, 1, 3, 2],
        [1, 2, 1, 1],
        [1, 1, 1, 2],
        [1, 0, 0, 1, -1, 0, 2, 2],
    ),
}


@covering(
    (
        "op_type, start, dtype",
        [
            ("STABLEHLO_ADD", 0, "float32"),
            ("ADD", 0.5, "float32"),
            ("MAXIMUM", -np.inf, "float32"),
            ("MINIMUM", 0.3, "float32"),
            ("MUL", 1, "int32"),
        ],
    ),
    ("window", WINDOWS),
)
def test_reduce_window(m, window, op_type, start, dtype):
    settings = options("StablehloReduceWindow")
    settings.windowDimensions, settings.windowStrides, settings.baseDilations = WINDOWS[window][:3]
    settings.windowDilations, settings.padding = WINDOWS[window][3:]
    settings.bodySubgraphIndex = body(m, op_type, dtype)
    x = m.input(2, 5, 7, 6, low=-3, high=3, dtype=dtype)
    module = m.check(
        m.STABLEHLO_REDUCE_WINDOW(x, m.const(start, dtype), options=settings, dtype=dtype)
    )
    is_pool = start in (0, -np.inf) and window != "every axis"
    assert any("pool" in op for step in module.steps for op in step.ops) == is_pool


def test_the_builtin_reduce_window(m):
    window = [m.const(each, "int64") for each in ([2, 3], [1, 2], [2, 1])]
    x, flags = m.input(5, 9), m.input(value=m.rng.random((5, 9)) < 0.8, dtype="bool")

    def reduced(code, data, start, dtype):
        settings = options("ReduceWindow", reduceFunction=code)
        return m.REDUCE_WINDOW(data, m.const(start, dtype), *window, options=settings, dtype=dtype)

    m.check(*(reduced(code, x, 0.5, "float32") for code in (1, 2, 3, 4)))
    found = clmlc.compile(m.save(reduced(5, flags, True, "bool"), reduced(6, flags, False, "bool")))
    seen = np.lib.stride_tricks.sliding_window_view(m.feeds["t4"], (3, 3))[:, ::2, ::2]
    np.testing.assert_equal([*found.run(m.feeds).values()], [seen.all((2, 3)), seen.any((2, 3))])


@pytest.mark.parametrize(
    ("indices", "vector_axis", "indexed", "sizes", "dropped", "offsets"),
    [
        ((4, 1), 1, [1], [5, 1, 3], [1], [0, 2]),
        ((2, 3, 2), 2, [1, 0], [1, 2, 2], [0], [2, 3]),
        ((2, 4), 0, [0, 2], [3, 6, 1], [2], [0, 2]),
        ((3, 2, 1), 2, [0], [1, 6, 3], [0], [2, 3]),
    ],
)
def test_gather(m, indices, vector_axis, indexed, sizes, dropped, offsets):
    settings = options("StablehloGather", offsetDims=offsets, collapsedSliceDims=dropped)
    settings.startIndexMap, settings.indexVectorDim, settings.sliceSizes = (
        indexed,
        vector_axis,
        sizes,
    )
    starts = m.input(*indices, low=0, high=8, dtype="int32")
    # LiteRT takes the result's shape from the file.
    shape = [extent for axis, extent in enumerate(indices) if axis != vector_axis]
    for place, axis in zip(offsets, sorted({0, 1, 2} - set(dropped)), strict=True):
        shape.insert(place, sizes[axis])
    m.check(m.STABLEHLO_GATHER(m.input(5, 6, 3), starts, options=settings, shape=shape))


@covering(
    (
        "indices, vector_axis, indexed, updates, dropped, window",
        [
            ((4, 1), 1, [1], (5, 4, 3), [1], [0, 2]),
            ((2, 3, 2), 2, [1, 0], (2, 3, 2, 2), [0], [2, 3]),
            ((9, 3), 1, [0, 1, 2], (9,), [0, 1, 2], []),
        ],
    ),
    ("op_type", [None, "STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM"]),
)
def test_scatter(m, indices, vector_axis, indexed, updates, dropped, window, op_type):
    settings = options("StablehloScatter", updateWindowDims=window, insertedWindowDims=dropped)
    settings.scatterDimsToOperandDims, settings.indexVectorDim = indexed, vector_axis
    settings.updateComputationSubgraphIndex = body(m, op_type)
    starts = m.input(*indices, low=0, high=7, dtype="int64")
    m.check(m.STABLEHLO_SCATTER(m.input(5, 6, 3), starts, m.input(*updates), options=settings))


def test_indices_far_outside_are_clamped_or_left_out(m):
    x, far = m.input(4), m.input(value=[-1, 2**32 + 1, 2, -(2**40)], dtype="int64")
    reading = options(
        "StablehloGather",
        offsetDims=[],
        collapsedSliceDims=[0],
        startIndexMap=[0],
        indexVectorDim=1,
        sliceSizes=[1],
    )
    writing = options("StablehloScatter", updateWindowDims=[], insertedWindowDims=[0])
    writing.scatterDimsToOperandDims, writing.indexVectorDim = [0], 1
    writing.updateComputationSubgraphIndex = body(m, None)
    outputs = (
        m.STABLEHLO_GATHER(x, far, options=reading),
        m.STABLEHLO_SCATTER(x, far, m.const([5, 6, 7, 8], "float32"), options=writing),
    )
    read, written = clmlc.compile(m.save(*outputs))([1, 2, 3, 4], m.feeds["t1"])
    assert (read.tolist(), written.tolist()) == ([1, 4, 3, 1], [1, 2, 7, 4])


@pytest.mark.parametrize("number", [-1, 0, 1, 2, 7])
def test_case(m, number):
    ops = (m.SIN, m.EXP, m.NEG)
    branches = [m.subgraph([((5,),)], lambda x, op=op: [op(x, shape=(5,))]) for op in ops]
    settings, x = options("StablehloCase", branchSubgraphIndices=branches), m.input(5)
    numbers = m.input(value=number, dtype="int32"), m.const(number)
    m.check(*(m.STABLEHLO_CASE(each, x, options=settings, shape=(5,)) for each in numbers))


@pytest.mark.parametrize("gaps", [[1, 1], [2, 3]])
def test_convolution(m, gaps):
    x, weight = m.input(2, 5, 7, 4), m.weight(3, 2, 2, 6)
    settings = options("StablehloConvolution", windowStrides=[2, 1], padding=[3, 1, -1, 2])
    settings.lhsDilation, settings.rhsDilation, settings.featureGroupCount = gaps, [1, 2], 2
    settings.inputFeatureDimension, settings.inputSpatialDimensions = 3, [1, 2]
    settings.kernelInputFeatureDimension, settings.kernelOutputFeatureDimension = 2, 3
    settings.kernelSpatialDimensions, settings.windowReversal = [0, 1], [False, True]
    settings.outputBatchDimension, settings.outputSpatialDimensions = 1, [2, 3]
    found = clmlc.compile(m.save(m.STABLEHLO_CONVOLUTION(x, weight, options=settings)))(
        m.feeds["t0"]
    )

    spaced = np.zeros((2, 4, 4 * gaps[0] + 1, 6 * gaps[1] + 1), "f")
    spaced[:, :, :: gaps[0], :: gaps[1]] = m.feeds["t0"].transpose(0, 3, 1, 2)
    taps = m.file.buffers[1].data.view("f").reshape(3, 2, 2, 6).transpose(3, 2, 0, 1)
    plain = onnx_builder.Model()
    operands = plain.input(value=spaced[..., 1:]), plain.const(taps[..., ::-1])
    y = plain.Conv(*operands, strides=[2, 1], pads=[3, 0, 1, 2], dilations=[1, 2], group=2)
    (expected,) = onnx_builder.onnxruntime_outputs(plain.proto(y), plain.feeds).values()
    assert_close(found, expected.swapaxes(0, 1), 1e-5)


def sort(m, compare):
    def comparator(a, b, *_):
        return [compare(a, b)]

    index = m.subgraph([((), "float32")] * 2 + [((), "int32")] * 2, comparator)
    settings = options("StablehloSort", dimension=0, comparatorSubgraphIndex=index)
    operands = m.input(value=m.rng.integers(-3, 3, (9, 2))), m.input(9, 2, high=99, dtype="int32")
    return m.save(*m.STABLEHLO_SORT(*operands, options=settings, dtypes=["float32", "int32"]))


def ordered(m, a, b, direction):
    settings = options("StablehloCompare", comparisonDirection=direction, compareType=2)
    return m.STABLEHLO_COMPARE(a, b, options=settings, dtype="bool")


@pytest.mark.parametrize(("direction", "sign"), [(5, 1), (3, -1)])
def test_sort(m, direction, sign):
    def canonical(x):
        zero = m.const(0, "float32")
        return m.SELECT(m.EQUAL(x, zero, dtype="bool"), zero, x)

    path = sort(m, lambda a, b: ordered(m, canonical(a), canonical(b), direction))
    order = np.argsort(sign * m.feeds["t0"], 0, stable=True)
    expected = [np.take_along_axis(x, order, 0) for x in m.feeds.values()]
    np.testing.assert_equal([*clmlc.compile(path).run(m.feeds).values()], expected)


def test_other_subgraphs_are_refused(m):
    with pytest.raises(clmlc.ModelError, match="upwards or downwards"):
        clmlc.compile(sort(m, lambda a, b: ordered(m, m.FLOOR(a), m.FLOOR(b), 5)))
    window = options(
        "StablehloReduceWindow", windowDimensions=[2], bodySubgraphIndex=body(m, "SUB")
    )
    with pytest.raises(clmlc.ModelError, match="not one sum"):
        clmlc.compile(m.save(m.STABLEHLO_REDUCE_WINDOW(m.input(5), m.input(), options=window)))
