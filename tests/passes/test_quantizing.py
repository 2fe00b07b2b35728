"""Which weights `weights=` takes, and how it rounds them."""

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
from attrs import evolve

import clmlc
from clmlc.compiler.kernels import before_quantizing
from clmlc.compiler.preparation import prepare
from clmlc.frontends.language.description import Linear
from clmlc.frontends.language.functions import functions_of
from clmlc.graph import constant
from clmlc.graph.lazy import Borrowed
from clmlc.graph.quantized import quantized_of
from clmlc.ir import interpret
from clmlc.passes.quantizing import rounding
from clmlc.passes.quantizing.rounding import quantized
from clmlc.runtime.module import artifact_of
from clmlc.storage.words import packed_operand
from clmlc.target import Target
from tests.support.comparing import assert_same
from tests.support.decoders import seeded_decoder
from tests.support.float_weights import choices_of, dense, mixed_network, trained
from tests.support.large_models import count_as_large
from tests.support.onnx_builder import Model, onnxruntime_outputs

STORAGES = pytest.mark.parametrize("storage", ["int8", "int4"])


def rounded(rows, storage):
    return quantized(constant(rows), 1, 0, storage)


def reasons(model, **options):
    return {name: choice.reason for name, choice in choices_of(model, **options).items()}


def q4_0(blocks):
    """In llama.cpp's format, the largest value becomes -8 steps, and a step is a half."""
    step = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1) / -8
    return (np.minimum(np.floor(blocks / step + 8.5), 15) - 8) * step.astype(np.float16)


@pytest.mark.parametrize("tails", [2, 5, 100])
def test_no_block_is_worse_than_q4_0(rng, tails):
    weight = (rng.standard_t(tails, (70, 1024)) / 50).astype(np.float32)
    blocks = weight.reshape(70, -1, 32)
    ours = np.square(rounded(weight, "int4").value.reshape(blocks.shape) - blocks).sum(-1)
    theirs = np.square(q4_0(blocks) - blocks).sum(-1)
    assert (ours <= theirs * 1.0001).all() and np.mean(ours / theirs) < 0.98


def test_int8_has_a_scale_for_each_channel(rng):
    weight = rng.standard_normal((9, 45, 3, 2)) * 10.0 ** rng.uniform(-3, 3, (9, 1, 1, 1))
    weight = weight.astype(np.float32)
    content = quantized_of(rounded(weight, "int8"))
    steps = np.abs(weight).max((1, 2, 3), keepdims=True) / 127
    np.testing.assert_allclose(content.scales.value, steps, rtol=1e-6)
    np.testing.assert_allclose(content.whole(), np.rint(weight / steps) * steps, rtol=1e-6)


def test_int8_takes_blocks_where_an_outlier_would_flatten_a_channel(rng):
    weight = rng.standard_normal((12, 500)).astype(np.float32)
    weight[3, 7] = 200
    content = quantized_of(rounded(weight, "int8"))
    assert content.blocks == (1, 32)
    assert np.abs(content.whole() - weight)[:, 32:].max() < 0.02


@STORAGES
@pytest.mark.parametrize("size", [1e-38, 1e-9, 1e-4, 1, 1e5, 1e36])
def test_the_error_is_the_same_at_any_size(rng, storage, size):
    weight = rng.standard_normal((6, 75)) * size
    weight[2], weight[4, :32] = 0, 0
    with np.errstate(over="raise", divide="raise", invalid="raise"):
        values = rounded(weight.astype(np.float32), storage).value
    assert not values[weight == 0].any()
    error = np.linalg.norm(values - weight) / np.linalg.norm(weight)
    assert error < {"int8": 0.008, "int4": 0.095}[storage]


@pytest.mark.parametrize("size", [1e-4, 1, 1e3])
def test_scales_are_stored_as_halves_despite_a_dead_channel(size):
    m = Model()
    weight = m.rng.standard_normal((70, 20)) * size
    weight[:, 3] *= 1e-12
    model = m.proto(m.MatMul(m.input(2, 70), m.const(weight, np.float32), name="layer"))
    ((_, layer),) = choices_of(model, "int4")["layer"].rebuilt_layers()
    packed = packed_operand(layer, 1, Target(""))
    assert (packed.bits, packed.blocks, packed.zeros) == (4, (32, 1), 8)
    assert packed.scales.half_unit


@STORAGES
def test_codes_depend_on_neither_layout_nor_laziness(rng, monkeypatch, storage):
    table = rng.standard_t(3, (150, 77)).astype(np.float16)
    plain = quantized_of(rounded(table, storage))
    count_as_large(monkeypatch)
    flipped = quantized_of(quantized(constant(Borrowed(table.T.copy())), 0, 1, storage))
    assert flipped.codes.lazy and flipped.dtype == np.float16
    assert np.array_equal(flipped.scales.value.T, plain.scales.value)
    monkeypatch.setattr(rounding, "_by_block", None)
    assert np.array_equal(flipped.codes.value.T, plain.codes.value)
    box = (slice(30, 67), slice(5, 9))
    assert np.array_equal(flipped.read(box), plain.whole().T[box])


def test_small_layers_are_left_alone():
    small = dict.fromkeys(["stem", "depthwise"], "too small to gain")
    assert reasons(mixed_network()[1]) == small | dict.fromkeys(["wide", "up", "table", "head"], "")


def positions(join):
    angles = np.arange(200)[:, None] / 1e4 ** (np.arange(32) / 32)
    return join([np.sin(angles), np.cos(angles)], -1).reshape(200, 64)


def stencil():
    edges = np.triu(np.random.default_rng(0).random((64, 64)) ** 40, 1)
    edges = np.where(edges > 0.01, edges, 0)
    return np.diag((edges + edges.T).sum(0)) - edges - edges.T


_TURNS = 2 * np.pi * np.outer(np.arange(400), np.arange(201)) / 400
FORMULAS = {
    "windowed Fourier": np.hstack([np.cos(_TURNS), np.sin(_TURNS)]) * np.hanning(400)[:, None],
    "inverse Fourier": np.stack([np.cos(_TURNS.T), np.sin(_TURNS.T)], 1).reshape(402, 400) / 400,
    "inverse cosine": scipy.fft.idct(np.eye(40), norm="ortho"),
    "Hadamard": scipy.linalg.hadamard(64) / 8,
    "blur": np.exp(-(np.subtract.outer(np.arange(50), np.arange(40)) ** 2) / 3),
    "centring": np.eye(48) - 1 / 48,
    "Laplacian": stencil(),
    "positions": positions(np.stack),
    "rotary": positions(np.concatenate),
    "one-hot": np.eye(70, 33),
    "indices": np.random.default_rng(0).integers(-900, 900, (60, 40)),
    "mask": np.triu(np.full((40, 40), -1e9), 1) + np.random.default_rng(0).random((40, 40)),
}


@pytest.mark.parametrize("kind", FORMULAS)
def test_what_a_formula_gives_is_left_alone(kind):
    m, values = Model(), np.float32(FORMULAS[kind])
    rows, columns = values.shape
    outputs = [
        m.MatMul(m.input(2, rows), m.const(values)),
        m.MatMul(m.const(values.T), m.input(rows, 3)),
        m.Conv(m.input(1, rows, 5), m.const(values.T.reshape(columns, rows, 1))),
        m.Gather(m.const(values), m.input(value=[1, 2])),
    ]
    assert list(reasons(m.proto(*outputs)).values()) == ["not trained"] * 4


@pytest.mark.parametrize("kind", ["standardised", "pruned", "padded", "offset"])
def test_unusual_trained_weights_are_taken(kind):
    m = Model()
    weight = m.rng.standard_normal((96, 300))
    weight = {
        "standardised": weight - weight.mean(0),
        "pruned": weight * (np.abs(weight) > 1.6),
        "padded": weight * (np.arange(300) > 200),
        "offset": weight + 0.5,
    }[kind]
    y = m.MatMul(m.input(2, 96), m.const(weight, np.float32), name="layer")
    assert reasons(m.proto(y)) == {"layer": ""}


@STORAGES
@pytest.mark.parametrize("value", [np.nan, -np.inf, 3.4e38])
def test_a_weight_that_is_not_finite_is_left_alone(storage, value):
    m = Model()
    weight = m.rng.standard_normal((40, 400))
    weight[11, 333] = value
    y = m.MatMul(m.input(2, 40), m.const(weight, np.float32), name="layer")
    assert reasons(m.proto(y), weights=storage) == {"layer": "not finite"}


@pytest.mark.filterwarnings("ignore::clmlc.ClmlcWarning")
def test_the_models_own_codes_are_kept():
    m = Model()
    codes = m.const(m.rng.integers(-127, 128, (40, 50)), np.int8)
    weight = m.DequantizeLinear(codes, m.weight(50, low=0.01, high=0.02), axis=1)
    y = m.MatMul(m.input(2, 40), weight, name="layer")
    assert reasons(m.proto(y), weights="int4") == {"layer": "quantised by the model"}


@pytest.mark.parametrize(
    ("pin", "layer"), [("wide", "wide"), ("wide_relu", "wide"), ("head_bias", "head")]
)
def test_a_pin_holds_for_the_layer_of_its_kernel(pin, layer):
    found = reasons(mixed_network()[1], keep_float32=[pin])
    assert [name for name, reason in found.items() if reason == "pinned"] == [layer]


@pytest.mark.parametrize("pin", ["q", "k_bias", "v"])
def test_a_pin_outlasts_the_merging_of_projections(pin):
    m = Model()
    x = m.input(5, 40)
    q, k, v = (dense(m, x, 40, 36, name) for name in "qkv")
    model = m.proto(dense(m, m.MatMul(m.Softmax(m.MatMul(q, m.Transpose(k))), v), 36, 40, "out"))
    assert choices_of(model)["q"].quantized.shape == (40, 108)
    assert reasons(model, keep_float32=[pin]) == {"q": "pinned", "out": ""}


@pytest.mark.parametrize("pin", ["gate", "silu"])
def test_a_pin_on_an_activation_that_reads_its_input_twice(pin):
    m = Model()
    y = dense(m, m.input(5, 40), 40, 40, "first")
    y = m.Mul(y, m.Sigmoid(y, name="gate"), name="silu")
    model = m.proto(m.Add(y, dense(m, y, 40, 40, "second"), name="residual"))
    assert reasons(model, keep_float32=[pin]) == {"first": "pinned", "second": ""}
    assert reasons(model, keep_float32=["residual"]) == {"first": "", "second": "pinned"}


def test_a_shared_weight_is_all_packed_or_all_float():
    m = Model()
    weight = trained(m, 40, 40, terms=40)
    y = m.MatMul(m.Relu(m.MatMul(m.input(40, 40), weight, name="one")), weight, name="two")
    (shared,) = choices_of(m.proto(y)).values()
    assert len(shared.layers) == 2 and shared.quantized
    assert reasons(m.proto(y), keep_float32=["two"]) == {"one": "pinned"}
    assert reasons(m.proto(m.Add(y, weight))) == {"one": "read by another op too"}


def _bits_by_layer(model, **options):
    choices = choices_of(model, "int4", **options)
    return {name: quantized_of(choice.quantized).field[0] for name, choice in choices.items()}


@pytest.mark.parametrize(("outputs", "table", "head"), [(2051, 8, 8), (2500, 4, 8), (1000, 4, 4)])
def test_a_vocabulary_keeps_8_bits(outputs, table, head):
    m = Model()
    y = m.Gather(trained(m, 2051, 33, terms=1), m.input(value=[2050, 0]), name="table")
    y = dense(m, m.Relu(dense(m, y, 33, 2051, "up")), 2051, 33, "down")
    model = m.proto(m.Softmax(dense(m, y, 33, outputs, "head")))
    assert _bits_by_layer(model) == {"table": table, "up": 4, "down": 4, "head": head}


def test_all_entries_share_a_tied_vocabulary():
    decoder = seeded_decoder(layers=1, vocabulary=2051)
    functions = functions_of(evolve(decoder, output=decoder.embedding), 16, "float32", "int4")
    module = clmlc.compile(functions, weights="int4")
    plans = artifact_of(module).entries.values()
    words = [t for plan in plans for t in plan.tensors if "-bit codes" in t.layout]
    of_vocabulary = [tensor for tensor in words if 2051 in tensor.shape]
    assert len(of_vocabulary) == 6 and len({tensor.data for tensor in of_vocabulary}) == 1
    assert all(("8-bit" in tensor.layout) == (2051 in tensor.shape) for tensor in words)


def _after_a_norm(has_another_reader=False):
    """Every 16th input is 12 times as large as the others, and its weights as much smaller."""
    m = Model()
    m.opset, sizes = 23, np.where(np.arange(80) % 16, 1, 12)
    factor = m.const(sizes * m.rng.uniform(0.5, 1.5, 80), np.float32)
    x = m.RMSNormalization(m.input(37, 80), factor)
    gate, up = (
        m.MatMul(x, m.const(m.rng.standard_normal((80, 50)) / 9 / sizes[:, None], np.float32))
        for _ in range(2)
    )
    y = dense(m, m.Mul(m.Tanh(gate), up), 50, 33, "down")
    return m, m.proto(y, *[m.Relu(x)] * has_another_reader)


def test_a_norm_makes_up_for_evened_weights():
    errors = []
    for has_another_reader in (False, True):
        m, model = _after_a_norm(has_another_reader)
        function, options = prepare(model, weights="int4")
        expected = onnxruntime_outputs(model, m.feeds)
        assert_same(interpret(before_quantizing(function, options), m.feeds), expected, 1e-5)
        name, module = next(iter(expected)), clmlc.compile(model, weights="int4")
        errors.append(np.std(module.run(m.feeds)[name] - expected[name]) / np.std(expected[name]))
    assert errors[0] < 0.2 and errors[0] < errors[1] / 2


def test_evened_weights_let_no_norm_overflow():
    """One feature leads in the table, in the norm and in the weights that read it."""

    def leading(node, factor, others=1):
        return constant(node.value * np.where(np.arange(64), others, factor), "float32")

    decoder = seeded_decoder(layers=1)
    (layer,) = decoder.layers
    readers = {
        name: Linear(leading(getattr(layer, name).weight, 6e-3, 1e-4))
        for name in ("query", "key", "value")
    }
    layer = evolve(layer, attention_norm=leading(layer.attention_norm, 1500), **readers)
    decoder = evolve(decoder, layers=(layer,), embedding=leading(decoder.embedding, 100))
    prefill = functions_of(decoder, 16, "float16_acc32", "int4")["prefill"]
    module = clmlc.compile(prefill, precision="float16_acc32", weights="int4")
    module.run({"tokens": np.arange(16, dtype=np.int32), "start": np.int32([0])})
    assert np.isfinite(module.get_state()["hidden"]).all()
