"""`compile(weights=...)`, alone and with the other options."""

import numpy as np
import onnx
import pytest

import clmlc
from clmlc import ir, onnx_backend
from clmlc.plan import Role
from clmlc.runtime.module import artifact_of
from clmlc.testing import assert_close, relative_error
from tests.support import photos
from tests.support.clml import regions
from tests.support.commands import cli
from tests.support.comparing import TIGHT, assert_same
from tests.support.float_weights import (
    dense,
    mixed_network,
    packed_weights,
    trained,
    with_a_fragile_layer,
    with_rounded_initializers,
)
from tests.support.large_models import count_as_large, forbid_whole_weights
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.sweeps import covering, mostly_slow
from tests.support.targets import BUFFERS, OFFLOADING, TEXTURES

pytestmark = pytest.mark.filterwarnings("error::clmlc.ClmlcWarning")


def stored_bytes(module):
    blobs = {t.data for t in artifact_of(module).tensors if t.role is Role.CONSTANT}
    return sum(blob.nbytes for blob in blobs)


@covering(
    ("weights, cost", [("int8", 0.015), ("int4", 0.2)]),
    ("target", [TEXTURES, BUFFERS]),
    ("options", [{}, {"precision": "float16_acc32", "opt_level": 0}]),
)
def test_it_computes_with_the_rounded_weights(weights, cost, target, options):
    m, model = mixed_network()
    module = clmlc.compile(model, target, weights=weights, **options)
    outputs, twin = module.run(m.feeds), with_rounded_initializers(model, weights)
    assert_same(outputs, onnxruntime_outputs(twin, m.feeds), TIGHT[module.precision])
    assert_same(outputs, onnxruntime_outputs(model, m.feeds), cost)
    assert [weight["storage"] for weight in packed_weights(module)] == [weights] * 4


def test_half_weights_and_a_weight_on_the_left(rng):
    weight, x = rng.standard_normal((37, 70)).astype("f2"), rng.random((70, 3)).astype("f2")
    m = Model()
    model = m.proto(m.MatMul(m.const(weight), m.input(value=x)))
    module = clmlc.compile(model, BUFFERS, weights="int8")
    steps = np.abs(weight, dtype="f").max(1, keepdims=True) / 127
    assert_close(module(x), np.rint(weight / steps) * steps @ x, 1e-3)
    assert packed_weights(module)[0]["blocks"] == [1, 70]


@pytest.mark.parametrize("weights", ["int2", "INT8", "", 8, True, ["int8"], np.int8, np.ones(2)])
def test_other_values_are_refused(weights):
    with pytest.raises(clmlc.OptionError, match="Known: int8, int4"):
        clmlc.compile(mixed_network()[1], weights=weights)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_pinned_layer_keeps_float32_weights(precision):
    options = {"weights": "int4", "precision": precision, "keep_float32": ["head"]}
    found = {tuple(w["shape"]): w for w in clmlc.inspect(mixed_network()[1], **options).weights}
    assert (found[180, 7]["storage"], found[23, 180]["storage"]) == ("float32", "int4")


def tied(tokens="N"):
    m = Model()
    table = trained(m, 301, 96, terms=96)
    rows = m.Gather(table, m.input(value=np.arange(3)))
    model = m.proto(m.MatMul(m.Tanh(dense(m, rows, 96, 96, "inner")), m.Transpose(table)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = tokens
    return model


@pytest.mark.parametrize("target", [TEXTURES, BUFFERS])
@pytest.mark.parametrize(("weights", "bits"), [("int8", 9), ("int4", 5)])
def test_a_tied_table_and_entries_store_each_weight_once(target, weights, bits):
    module = clmlc.compile(tied(), target, shapes=[{"x0": (1,)}, {"x0": (40,)}], weights=weights)
    assert stored_bytes(module) < (301 + 96) * 96 * bits / 8


@mostly_slow("weights", ["int4", "int8"], quick=[0])
def test_a_large_model_is_never_whole_and_gets_the_same_bytes(monkeypatch, tmp_path, weights):
    m = Model()
    y = dense(m, m.Gather(trained(m, 900, 200, terms=1), m.input(value=[3])), 200, 1100, "head")
    onnx.save(m.proto(y), path := tmp_path / "m.onnx")
    small = clmlc.compile(path, weights=weights)
    count_as_large(monkeypatch, piece=4000)
    forbid_whole_weights(monkeypatch, most=40_000)
    large = clmlc.compile(path, weights=weights)
    contents = ([bytes(t.data.read()) for t in each.tensors if t.data] for each in (small, large))
    assert next(contents) == next(contents)


def test_regions_and_their_fallback_compute_with_the_same_values(simulator):
    m, model = mixed_network()
    expected = onnxruntime_outputs(with_rounded_initializers(model, "int4"), m.feeds)
    partition = clmlc.partition_for_clml(model, weights="int4", **OFFLOADING)
    assert_same(ir.interpret(partition, m.feeds), expected, TIGHT["float32"])
    module = clmlc.compile(partition)
    assert module.weights == "int4" and "wide" in {n for s in regions(module) for n in s.nodes}
    assert_same(module.run(m.feeds), expected, TIGHT["float32"])
    fallback = clmlc.Module(artifact_of(module).first.fallback)
    assert_same(fallback.run(m.feeds), expected, TIGHT["float32"])
    assert sum(tensor.storage == "uint32" for tensor in fallback.tensors) == 4


def test_a_partition_can_be_pinned_later(simulator):
    m, model = with_a_fragile_layer()
    partition = clmlc.partition_for_clml(model, weights="int8", **OFFLOADING)
    module = clmlc.compile({"main": partition}, weights="int8", keep_float32=["fragile"])
    assert_same(module.run(m.feeds), onnxruntime_outputs(model, m.feeds), 0.02)


def test_samples_do_not_chase_what_the_weights_cost():
    m, model = with_a_fragile_layer()
    options = {"weights": "int4", "precision": "float16_acc32"}
    module = clmlc.compile(model, BUFFERS, samples=[m.feeds], **options)
    ((actual,), (exact,)) = (
        module.run(m.feeds).values(),
        onnxruntime_outputs(model, m.feeds).values(),
    )
    assert module.keep_float32 == () and relative_error(actual, exact) > 0.3


@pytest.mark.slow
def test_samples_pin_only_what_half_needs():
    m = Model()
    y = m.Mul(dense(m, m.input(3, 40), 40, 40, "calm"), m.const(0.5, np.float32))
    loud = m.MatMul(m.input(3, 40, low=-3e4, high=3e4), trained(m, 40, 40, terms=1), name="loud")
    model = m.proto(m.Add(dense(m, m.Tanh(y), 40, 36, "a"), dense(m, m.Relu(loud), 40, 36, "b")))
    options = {"weights": "int4", "precision": "float16_acc32"}
    with pytest.warns(clmlc.ClmlcWarning, match="Every sample passes"):
        module = clmlc.compile(model, BUFFERS, samples=[m.feeds], **options)
    pins = module.keep_float32
    assert {*pins} <= {"loud", "b"} and len(packed_weights(module)) == 4 - len(pins)
    twin = with_rounded_initializers(model, "int4", keep_float32=pins)
    assert_same(module.run(m.feeds), onnxruntime_outputs(twin, m.feeds), 2e-2)


def test_the_flag_and_the_onnx_backend(tmp_path):
    m, model = with_a_fragile_layer()
    onnx.save(model, path := tmp_path / "m.onnx")
    told = cli("compile", path, "--weights", "int4", "--target", BUFFERS)
    module = clmlc.load(told["output"])
    assert told["weights"] == module.weights == "int4"
    (expected,) = module.run(m.feeds).values()
    (actual,) = onnx_backend.run_model(model, m.feeds, weights="int4", target=BUFFERS)
    assert np.array_equal(actual, expected)
    assert cli("run", told["output"], "--weights", "int4")["outputs"]
    with pytest.raises(clmlc.OptionError, match="weights cannot change"):
        clmlc.inspect(told["output"], weights="int8")


def test_eval_compares_with_the_float_weights(tmp_path):
    photos.write_photos(tmp_path / "val", 12)
    m = Model()
    flat = m.Flatten(m.input(1, 3, 14, 14))
    flat = m.Mul(flat, m.const(np.arange(588) % 16 > 0, np.float32))
    weight = m.rng.standard_normal((588, photos.CLASSES))
    weight[::16] *= 1000
    onnx.save(m.proto(m.MatMul(flat, m.const(weight, np.float32))), path := tmp_path / "m.onnx")
    exact = photos.evaluate(path, tmp_path)
    result = photos.evaluate(path, tmp_path, "--weights", "int4")
    assert result["agreement"] < 1 and result["float32_top5"] == exact["top5"]
    saved = cli("compile", path, "--weights", "int4")["output"]
    assert photos.evaluate(saved, tmp_path)["agreement"] is None
