"""Integer products, and the ops that onnxruntime writes for dynamic quantisation."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import clmlc
from clmlc import ir
from clmlc.frontends import import_model
from tests.frontends.onnx.fused_builder import with_and_without_kernels
from tests.frontends.onnx.quantized_builder import QuantizedModel
from tests.support.comparing import assert_identical, assert_same
from tests.support.onnx_builder import onnxruntime_outputs
from tests.support.packed_layers import bits_of_weights
from tests.support.sweeps import one_in

PRECISIONS = ["float32", "float16_acc32", "float16"]


def small_bytes(m, dtype, *shape):
    """Without VNNI, onnxruntime saturates sums of uint8 times int8 that are any larger."""
    return m.const(m.draw(dtype, *shape) // (2 if dtype == "int8" else 1))


@one_in(2, "precision", PRECISIONS)
def test_long_sums_and_wide_filters_are_exact_in_the_packed_kernels(precision):
    """Each sum is far beyond the integers that a float32 holds, and each filter fits Winograd."""
    m = QuantizedModel()

    def large(*shape):
        return m.rng.integers(200, 256, shape, np.uint8)

    zero, rows = m.input(value=np.uint8(3)), m.input(value=large(3, 999))
    outputs = [
        m.MatMulInteger(rows, m.const(large(999, 6)), zero, m.const(np.arange(6), np.uint8)),
        m.ConvInteger(
            m.input(value=large(1, 45, 12, 12)), m.const(large(32, 45, 3, 3)), zero, pads=[1] * 4
        ),
    ]
    model = m.proto(*outputs)
    assert set(bits_of_weights(model)) == {8}
    module = clmlc.compile(model, precision=precision)
    assert_identical(module.run(m.feeds), onnxruntime_outputs(model, m.feeds))
    templates = {step.template for step in module.steps if {"matmul", "conv2d"} & {*step.ops}}
    assert "conv" in templates and templates <= {"conv", "matmul", "matvec"}


def test_weights_of_both_signs_need_no_parts_until_one_sign_can_overflow():
    """The worst input is 255 at each positive weight and 0 at the others."""
    for depth, parts in ((1032, 1), (1040, 2)):
        m = QuantizedModel()
        weights = np.tile(np.int8([[127], [-127]]), (depth // 2, 3))
        weights[0] -= 1
        x = np.uint8(255 * (weights.T > 0))
        model = m.proto(y := m.MatMulInteger(m.input(value=x), m.const(weights)))
        assert bits_of_weights(model) == [8] * parts
        actual = ir.interpret(import_model(model), m.feeds)[y]
        np.testing.assert_array_equal(actual, np.int32(x) @ weights)


def test_sums_that_cannot_be_split_are_made_in_integers():
    m = QuantizedModel()
    image, filters = (m.rng.integers(200, 256, s, np.uint8) for s in [(1, 2, 700), (2, 1, 699)])
    m.check(
        m.ConvInteger(m.input(value=image), m.const(filters), group=2),
        m.ConvInteger(m.input(value=image[:, :1]), m.const(filters)),
        tolerance=1e-12,
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@with_and_without_kernels("columns", [(), (7,)])
def test_products_with_float_results(check, columns, dtype):
    m = QuantizedModel()
    weights, scale = small_bytes(m, dtype, 21, 7), m.scales(*columns)
    zero, bias = small_bytes(m, dtype, *columns), m.weight(7)
    x = m.input(2, 3, 21, high=3)
    steps, own_scale, own_zero = m.DynamicQuantizeLinear(x, outputs=3)
    outputs = [
        m.own("DynamicQuantizeMatMul", x, weights, scale, zero, bias),
        m.own("DynamicQuantizeMatMul", m.Neg(x), weights, scale),
        m.own("MatMulIntegerToFloat", steps, weights, own_scale, scale, own_zero, zero, bias),
        m.own("MatMulIntegerToFloat", steps, weights, scale, own_scale, own_zero, zero),
    ]
    assert set(bits_of_weights(m.proto(*outputs))) == {8}
    check(m, *outputs)


@with_and_without_kernels("columns, has_past", [((), False), ((36,), True)])
def test_quantised_attention(check, columns, has_past):
    m = QuantizedModel()
    x, scale, zero = m.DynamicQuantizeLinear(m.input(2, 5, 12), outputs=3)
    outputs = m.own(
        "QAttention", x, m.codes("uint8", 12, 36), m.weight(36), scale, m.scales(*columns),
        None if has_past else m.numbers([5, 3]), zero, m.codes("uint8", *columns),
        m.input(2, 2, 3, 4, 4) if has_past else None,
        num_heads=3, unidirectional=int(has_past), outputs=1 + has_past,
    )  # fmt: skip
    outputs = outputs if has_past else [outputs]
    assert bits_of_weights(m.proto(*outputs)) == [8]
    check(m, *outputs)


@with_and_without_kernels("dtype, has_segments", [("uint8", True), ("int8", False)])
def test_quantised_embeddings(check, dtype, has_segments):
    m = QuantizedModel()
    shapes = [(19, 12), (7, 12), (2, 12) if has_segments else None, (12,), (12,)]
    outputs = m.own(
        "QEmbedLayerNormalization",
        m.numbers(m.rng.integers(19, size=(2, 5))),
        m.numbers(m.rng.integers(2, size=(2, 5))) if has_segments else None,
        *(shape and m.codes(dtype, *shape) for shape in shapes),
        m.numbers([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]),
        *(shape and m.scales() for shape in shapes),
        *(shape and m.codes(dtype) for shape in shapes),
        epsilon=1e-5,
        outputs=2,
    )
    assert bits_of_weights(m.proto(*outputs)) == [8] * (1 + has_segments)
    check(m, *outputs)


@with_and_without_kernels(
    "direction, dtype, columns, lengths",
    [("forward", "uint8", (), None), ("bidirectional", "int8", (24,), [3, 3]),
     ("reverse", "uint8", (), None)],
)  # fmt: skip
def test_quantised_lstm(check, direction, dtype, columns, lengths):
    m, count = QuantizedModel(), 1 + (direction == "bidirectional")
    x = m.rng.uniform(-1, 1, (4, 2, 9)).astype("f")
    x[3] *= 50 if lengths else 1

    def grid():
        # onnxruntime takes no zero points but 0 for int8, and only equal ones for uint8.
        return m.scales(count, *columns), m.const(
            np.full((count, *columns), 121 * (dtype == "uint8")), dtype
        )

    outputs = m.own(
        "DynamicQuantizeLSTM", m.input(value=x), small_bytes(m, dtype, count, 9, 24),
        small_bytes(m, dtype, count, 6, 24), m.weight(count, 48), lengths and m.numbers(lengths),
        m.input(count, 2, 6), m.input(count, 2, 6), m.weight(count, 18), *grid(), *grid(),
        hidden_size=6, direction=direction, outputs=3,
    )  # fmt: skip
    assert set(bits_of_weights(m.proto(*outputs))) == {8}
    check(m, *outputs)


def speech_model(m):
    x = m.Relu(m.Conv(m.input(1, 8, 7), m.weight(13, 8, 3), m.weight(13)))
    weights = m.weight(1, 44, 13, low=-0.3, high=0.3), m.weight(1, 44, 11, low=-0.3, high=0.3)
    x = m.LSTM(m.Transpose(x, perm=[2, 0, 1]), *weights, m.weight(1, 88), hidden_size=11)
    return m.Add(m.MatMul(m.Squeeze(x, m.ints(1)), m.weight(11, 10)), m.weight(10))


def text_model(m):
    tables = m.weight(19, 12), m.weight(7, 12), m.weight(2, 12), m.weight(12), m.weight(12)
    ids = m.numbers([[3, 18, 0, 7, 7]]), m.numbers([[0, 0, 1, 1, 1]])
    mask = m.numbers([[1, 1, 1, 1, 0]])
    x, lengths = m.own("EmbedLayerNormalization", *ids, *tables, mask, outputs=2)
    x = m.own("Attention", x, m.weight(12, 36), m.weight(36), lengths, num_heads=3)
    x = m.Add(x, m.Gather(m.weight(19, 12), ids[0]))
    return m.Add(m.MatMul(x, m.weight(12, 9)), m.MatMul(x, m.weight(12, 9)))


@one_in(
    3,
    "build, weights, per_channel, wanted",
    [
        (speech_model, "QInt8", True, {"DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}),
        (speech_model, "QUInt8", False, {"ConvInteger", "DynamicQuantizeLSTM"}),
        (text_model, "QInt8", True, {"QAttention", "MatMulIntegerToFloat"}),
        (text_model, "QUInt8", False, {"QAttention", "QEmbedLayerNormalization"}),
    ],
)
def test_files_from_the_quantiser_and_the_optimiser(build, weights, per_channel, wanted, tmp_path):
    m, paths = QuantizedModel(), [tmp_path / f"{name}.onnx" for name in ("float", "q", "fused")]
    model = m.proto(y := build(m))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(y, 1, None))
    onnx.save(model, paths[0])
    quantization.quantize_dynamic(
        *paths[:2],
        per_channel=per_channel,
        # For the same reason as in `small_bytes`. An LSTM always gets int8.
        reduce_range=True,
        weight_type=quantization.QuantType[weights],
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(paths[2])
    onnxruntime.InferenceSession(paths[1], options, providers=["CPUExecutionProvider"])
    model = onnx.load(paths[2])
    assert wanted <= {node.op_type for node in model.graph.node}
    assert set(bits_of_weights(model)) == {8}
    assert_same(clmlc.compile(model).run(m.feeds), onnxruntime_outputs(model, m.feeds), 1e-5)
