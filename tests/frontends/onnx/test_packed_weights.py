"""Weights that DequantizeLinear, MatMulNBits and GatherBlockQuantized read stay packed."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import clmlc
from clmlc import ir
from clmlc.frontends import import_model
from tests.frontends.onnx.fused_builder import with_and_without_kernels
from tests.frontends.onnx.quantized_builder import (
    QuantizedModel,
    as_bytes,
    weight_bytes,
)
from tests.support.comparing import TIGHT, assert_same
from tests.support.large_models import count_as_large, forbid_whole_weights, weights_of
from tests.support.onnx_builder import onnxruntime_outputs
from tests.support.packed_layers import bits_of_weights
from tests.support.sweeps import covering, one_in
from tests.support.targets import BUFFERS, TEXTURES

CODES = ("int8", "uint8", "int4", "uint4", "int2", "uint2")
FORMS = ("tensor", "outputs", "inputs", "blocks")


def field(dtype):
    return max(ml_dtypes.iinfo(dtype).bits, 4)


def dequantized(m, shape, axes, form, dtype, has_zeros, is_trained=False):
    """`axes` are those of the outputs and of the inputs. Training leaves floats to be quantised."""
    axis = axes[form != "outputs"]
    grid, how = (() if form == "tensor" else (shape[axis],)), {"axis": axis}
    if form == "blocks":
        grid, how["block_size"] = (*shape[:axis], -(-shape[axis] // 8), *shape[axis + 1 :]), 8
    parameters = [m.scales(*grid), *([m.codes(dtype, *grid)] if has_zeros else [])]
    if not is_trained:
        return m.DequantizeLinear(m.codes(dtype, *shape), *parameters, **how)
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    reach = 0.005 * 2 ** ml_dtypes.iinfo(dtype).bits
    floats = m.weight(*shape, low=-reach, high=reach)
    steps = m.QuantizeLinear(floats, *parameters, output_dtype=to, **how)
    return m.DequantizeLinear(steps, *parameters, **how)


def layers(m, *kind):
    def weight(*shape, axes):
        return dequantized(m, shape, axes, *kind)

    rows, image = m.input(3, 21), m.input(1, 21, 5, 4)
    normed = m.BatchNormalization(
        m.Conv(image, weight(10, 21, 3, 3, axes=(0, 1)), m.weight(10), pads=[1, 0, 1, 2]),
        *(m.weight(10, low=0.5) for _ in range(4)),
    )
    return [
        m.Add(m.MatMul(rows, weight(21, 10, axes=(1, 0))), m.weight(10)),
        m.Gemm(m.Neg(rows), weight(11, 21, axes=(0, 1)), m.weight(11), transB=1),
        normed,
        m.ConvTranspose(image, weight(21, 7, 2, 3, axes=(1, 0)), m.weight(7), strides=[2, 1]),
        m.Gather(weight(13, 21, axes=(0, 1)), m.numbers([[12, -2, 0], [5, 5, 7]])),
    ]


def expected_of(m, model):
    """onnxruntime cannot quantise blocks to 2 bits."""
    outputs = ReferenceEvaluator(model).run(None, m.feeds)
    return dict(zip((value.name for value in model.graph.output), outputs, strict=True))


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", CODES)
def test_dequantised_weights_stay_packed(dtype, form, is_trained):
    m = QuantizedModel(opset=25)
    has_zeros = (CODES.index(dtype) // 2 + FORMS.index(form) + is_trained) % 2 == 0
    model = m.proto(*layers(m, form, dtype, has_zeros, is_trained))
    assert bits_of_weights(model) == [field(dtype)] * 5
    assert_same(ir.interpret(import_model(model), m.feeds), expected_of(m, model), 1e-5)


@covering(
    ("form, dtype", [("blocks", "uint4"), ("outputs", "int8")]),
    ("has_zeros", [True, False]),
    ("target, precision", [(TEXTURES, "float32"), (BUFFERS, "float16_acc32")]),
)
def test_kernels_read_dequantised_weights(form, dtype, has_zeros, target, precision):
    m = QuantizedModel(opset=21)
    module = m.check(*layers(m, form, dtype, has_zeros), target=target, precision=precision)
    words = [w for w in weights_of(module) if w.storage == "uint32" and "/zeros" not in w.name]
    assert len(words) == 5


@pytest.mark.parametrize("form", ["outputs", "blocks"])
def test_scales_in_half(form):
    m = QuantizedModel(opset=21)
    y = m.MatMul(m.input(3, 21), dequantized(m, (21, 10), (1, 0), form, "int4", True))
    m.halve()
    assert bits_of_weights(m.proto(y)) == [4]
    m.check(y, tolerance=2e-3)


@with_and_without_kernels("kind, gates", [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_weights_stay_packed(check, kind, gates):
    m = QuantizedModel(opset=21)
    weights = (dequantized(m, (2, 6 * gates, n), (1, 2), "outputs", "int8", True) for n in (9, 6))
    y = getattr(m, kind)(
        m.input(3, 2, 9),
        *weights,
        m.weight(2, 12 * gates),
        hidden_size=6,
        direction="bidirectional",
    )
    assert set(bits_of_weights(m.proto(y))) == {8}
    check(m, y)


def picked_then_dequantized(m, form):
    indices = m.numbers([3, 60, -1] if form == "rows" else [[3, 60, -1], [0, 0, 17]])
    if form == "columns":
        rows = m.Gather(m.codes("int4", 67, 61), indices, axis=1)
        return m.DequantizeLinear(rows, m.scales(67), m.codes("int4", 67), axis=0)
    rows = m.Gather(m.codes("int4", 61, 67), indices)
    if form in ("tensor", "features"):
        grid = (67,) if form == "features" else ()
        return m.DequantizeLinear(rows, m.scales(*grid), m.codes("int4", *grid), axis=-1)
    grid, how = ((61,), {"axis": 0}) if form == "rows" else ((61, 3), {"axis": 2, "block_size": 32})
    pair = m.Gather(m.scales(*grid), indices), m.Gather(m.codes("int4", *grid), indices)
    return m.DequantizeLinear(rows, *pair, **how)


@one_in(4, "form", ["tensor", "features", "columns", "rows", "blocks"])
def test_a_table_that_is_gathered_first_keeps_its_four_bits(form):
    m = QuantizedModel(opset=21)
    model = m.proto(picked_then_dequantized(m, form))
    module = clmlc.compile(model)
    assert weight_bytes(module) < 0.85 * 61 * 67
    assert_same(module.run(m.feeds), expected_of(m, model), 1e-6)
    with pytest.raises(clmlc.RunError, match="out of range"):
        module.run({"x0": m.feeds["x0"] + 1})


@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize(("block", "depth"), [(16, 75), (32, 96), (64, 40), (128, 300), (256, 257)])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_matmul_nbits_in_the_importer(bits, block, depth, zeros):
    m = QuantizedModel()
    y = m.nbits(m.input(2, 3, depth), depth, 7, bits, block, zeros, flat=block in (16, 128))
    model = m.proto(y)
    assert bits_of_weights(model) == [max(bits, 4)]
    # From the definition, since onnxruntime lacks some of these.
    stored, scales, *rest = (numpy_helper.to_array(t) for t in m.initializers[zeros is not None :])
    points = np.full((7, -(-depth // block)), 2.0 ** (bits - 1))
    if zeros:
        given = numpy_helper.to_array(m.initializers[0]).reshape(7, -1)
        points = given if zeros == "float" else fields(given, bits)
    cells = np.arange(depth) // block
    steps = fields(stored.reshape(7, -1), bits)[:, :depth] - points[:, cells]
    wanted = m.feeds["x0"] @ (steps * scales.reshape(7, -1)[:, cells]).T + rest[0]
    assert_same(ir.interpret(import_model(model), m.feeds), {y: np.float32(wanted)}, 1e-5)
    if zeros != "float" or bits == 4:
        m.check_import(y)


def fields(rows, bits):
    digits = np.unpackbits(rows, -1, bitorder="little").reshape(len(rows), -1, bits)
    return digits @ 2.0 ** np.arange(bits)


@covering(
    ("rows, bits, zeros", [((), 4, "packed"), ((2, 19), 8, None), ((3,), 4, "float")]),
    ("target, precision", [(TEXTURES, "float32"), (BUFFERS, "float32"), (TEXTURES, "float16")]),
)
def test_matmul_nbits_on_the_device(rows, bits, zeros, target, precision):
    m = QuantizedModel()
    y = m.nbits(m.input(*rows, 203), 203, 37, bits, 32, zeros)
    module = m.check(y, target=target, precision=precision)
    name = m.nodes[0].input[1]
    assert {w.name: w.storage for w in weights_of(module)}[name] == "uint32"


@pytest.mark.parametrize(("bits", "share"), [(4, 0.17), (8, 0.30)])
def test_the_bytes_of_matmul_nbits(bits, share, tmp_path):
    m = QuantizedModel()
    module = clmlc.compile(m.proto(m.nbits(m.input(1, 2048), 2048, 1024, bits, 32, "packed")))
    module.save(tmp_path / "m.clmlc")
    assert weight_bytes(module) < (tmp_path / "m.clmlc").stat().st_size < share * 4 * 2048 * 1024


def test_matmul_nbits_in_half():
    m = QuantizedModel()
    y = m.nbits(m.input(5, 75), 75, 9, zeros="packed")
    m.halve()
    assert bits_of_weights(m.proto(y)) == [4]
    m.check(y, tolerance=2e-3)


@pytest.mark.parametrize("level", [1, 4])
def test_every_accuracy_level_gets_floats(level):
    def build(**level):
        m = QuantizedModel()
        return m.proto(m.nbits(m.input(5, 75), 75, 9, **level)), m.feeds

    model, feeds = build(accuracy_level=level)
    actual = ir.interpret(import_model(model), feeds)
    assert_same(actual, onnxruntime_outputs(*build()), 1e-6)
    assert_same(actual, onnxruntime_outputs(model, feeds), 1e-2)


@with_and_without_kernels("order", ["in_order", "shuffled", "uneven"])
def test_matmul_nbits_with_groups(check, order):
    m = QuantizedModel()
    groups = m.rng.integers(3, size=96) if order == "uneven" else np.arange(96) // 32
    groups = m.rng.permutation(groups) if order == "shuffled" else groups
    # With packed zero points, even groups that are in order change onnxruntime's result.
    y = m.nbits(m.input(5, 96), 96, 9, zeros="float", groups=m.const(groups, np.int32))
    assert bits_of_weights(m.proto(y)) == [None if order == "uneven" else 4]
    check(m, y)


def test_matmul_nbits_without_weights():
    m = QuantizedModel()
    empty = m.const(np.zeros((0, 3, 16), np.uint8)), m.const(np.zeros((0, 3), "f")), None, None
    m.check_import(
        m.own("MatMulNBits", m.input(2, 75), *empty, m.weight(9), K=75, N=9, block_size=32)
    )


@with_and_without_kernels("kind", [0, 1])
def test_matmul_bnb4(check, kind):
    m = QuantizedModel()
    x, weights = m.input(3, 21), (m.codes("uint8", 74), m.scales(10))
    sizes = {"K": 21, "N": 7, "block_size": 16, "quant_type": kind}
    check(m, m.own("MatMulBnb4", x, *weights, **sizes))


def block_table(m, dtype, bits, shape, axes, has_zeros, indices):
    """`axes` are the gather's and the blocks'."""
    grid = list(shape)
    grid[axes[1]] = -(-grid[axes[1]] // 16)

    def stored(*shape):
        if dtype != "uint8":
            return m.codes(dtype, *shape)
        return m.const(as_bytes(m.rng.integers(2**bits, size=shape), bits))

    return m.own(
        "GatherBlockQuantized", stored(*shape), indices, m.scales(*grid),
        *([stored(*grid)] if has_zeros else []),
        bits=bits, block_size=16, gather_axis=axes[0], quantize_axis=axes[1],
    )  # fmt: skip


TABLES = [
    ("uint8", 4, (9, 44), (0, 1)),
    ("uint8", 8, (9, 3, 37), (0, 2)),
    ("uint8", 2, (9, 76), (0, -1)),
    ("int4", 4, (9, 37), (0, 1)),
    ("uint4", 4, (37, 9), (1, 0)),
    ("int4", 4, (37, 5), (0, 0)),
    ("uint4", 4, (3, 9, 21), (-2, 2)),
]


@pytest.mark.parametrize("has_zeros", [False, True])
@with_and_without_kernels("dtype, bits, shape, axes", TABLES)
def test_gather_block_quantized(check, dtype, bits, shape, axes, has_zeros):
    m = QuantizedModel(opset=21)
    y = block_table(m, dtype, bits, shape, axes, has_zeros, m.numbers([[8, 0, -9], [3, 3, -1]]))
    assert bits_of_weights(m.proto(y)) == [max(bits, 4)]
    check(m, y)


def test_gather_block_quantized_checks_its_indices():
    m = QuantizedModel(opset=21)
    y = block_table(m, "uint8", 4, (9, 44), (0, 1), True, m.numbers([8, -9], np.int64))
    m.halve()
    module = m.check(y, tolerance=1e-3)
    assert "uint32" in {weight.storage for weight in weights_of(module)}
    for indices in ([9, 0], [0, -10]):
        with pytest.raises(clmlc.RunError, match=r"gatherblockquantized0.*from -9 to 8"):
            module.run({"x0": np.int64(indices)})


@pytest.mark.parametrize(("block", "grid"), [(16, (9, 3)), (0, (9, 1)), (16, (1, 3))])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float4_e2m1fn"])
def test_a_table_of_small_floats(dtype, block, grid):
    m = QuantizedModel(opset=23)
    values, scales = m.rng.uniform(-6, 6, (9, 38)).astype(dtype), m.rng.uniform(1, 2, grid)
    inputs = m.const(values), m.numbers([8, 0, -2]), m.const(scales, "f")
    y = m.own("GatherBlockQuantized", *inputs, block_size=block)
    wanted = np.float32(np.float32(values) * scales[:, np.arange(38) // (block or 38)])[[8, 0, -2]]
    assert_same(ir.interpret(import_model(m.proto(y)), m.feeds), {y: wanted}, 1e-6)


def test_a_tied_table_in_a_large_file_is_read_in_pieces(tmp_path, monkeypatch):
    """onnxruntime-genai's look-up reshapes the bytes of its last layer."""
    m = QuantizedModel(opset=21)
    stored, scales, zeros = m.codes("uint8", 70, 3, 16), m.scales(70, 3), m.codes("uint8", 70, 2)
    table = m.Reshape(stored, m.ints(70, 48))
    x = m.own("GatherBlockQuantized", table, m.numbers([[69, 3]]), scales, zeros, block_size=32)
    x = m.nbits(m.nbits(x, 96, 75, 8), 75, 96, 2, zeros="packed")
    model = m.proto(m.own("MatMulNBits", x, stored, scales, zeros, K=96, N=70, block_size=32))
    expected, path = onnxruntime_outputs(model, m.feeds), tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=100)
    count_as_large(monkeypatch)
    forbid_whole_weights(monkeypatch)
    assert sorted(bits_of_weights(path)) == [4, 4, 4, 8]
    assert_same(clmlc.compile(path).run(m.feeds), expected, TIGHT["float32"])
