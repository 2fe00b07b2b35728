"""`verify` and `inspect` on a model that is compiled with `weights=`."""

import json
import math
import shlex

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import clmlc
from clmlc.cli import app
from clmlc.debug.verification import layer_costs
from clmlc.testing import relative_error
from tests.support.commands import cli
from tests.support.float_weights import (
    dense,
    mixed_network,
    trained,
    with_a_fragile_layer,
    with_rounded_initializers,
)
from tests.support.miscompiling import miscompile
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.streams import frames
from tests.support.sweeps import mostly_slow
from tests.support.targets import BUFFERS, OFFLOADING

LAYERS = ["first", "fragile", "third", "last"]


def error_of(module, model, feeds):
    (actual,), (exact,) = module.run(feeds).values(), onnxruntime_outputs(model, feeds).values()
    return relative_error(actual, exact)


@mostly_slow("weights, limit", [("int4", 0.3), ("int8", 0.05)], quick=[0])
def test_the_pins_that_it_prints_bring_the_error_down(tmp_path, weights, limit):
    m, model = with_a_fragile_layer()
    onnx.save(model, path := str(tmp_path / "m.onnx"))
    np.savez(inputs := str(tmp_path / "in.npz"), **m.feeds)
    flags = ["--target", BUFFERS, "--weights", weights]
    told = CliRunner().invoke(app, ["verify", path, "-i", inputs, *flags])
    assert told.exit_code == 1 and "it passes with" in " ".join(told.stdout.split())
    assert max(len(line) for line in told.stdout.splitlines() if "in.npz" not in line) <= 80
    pins = shlex.split(told.stdout.splitlines()[-1])
    assert pins == ["--keep-float32", "fragile"]
    before, after = (clmlc.load(cli("compile", path, *flags, *x)["output"]) for x in ([], pins))
    assert error_of(after, model, m.feeds) < limit < error_of(before, model, m.feeds) / 2
    assert cli("verify", path, "-i", inputs, *flags, *pins)["weights"]["left_alone"] == {
        "fragile": "pinned"
    }


def test_each_layers_figures_are_those_of_onnxruntime(tmp_path):
    m, model = with_a_fragile_layer()
    module = clmlc.compile(model, BUFFERS, weights="int4")
    module.save(path := tmp_path / "m.clmlc")
    result = clmlc.verify(model, m.feeds, compiled=path)
    assert (result.ok, result.cause, result.first_wrong) == (False, "weights", None)
    costs = result.weights
    assert costs.error == max(result.outputs.values())
    assert costs.error == pytest.approx(error_of(module, model, m.feeds))
    assert costs.kernel_error < 1e-5 and [layer.name for layer in costs.layers] == LAYERS
    assert result.keep_float32 == costs.pins and costs.bytes_with_pins > costs.bytes
    for layer in costs.layers:
        others = [name for name in LAYERS if name != layer.name]
        shown = m.proto(f"{layer.name}_0", model.graph.output[0].name)
        twin = with_rounded_initializers(shown, "int4", keep_float32=others)
        outputs = (onnxruntime_outputs(each, m.feeds).values() for each in (twin, shown))
        errors = list(map(relative_error, *outputs))
        assert [layer.error, layer.effect] == pytest.approx(errors, rel=1e-3)
    facts = json.loads(json.dumps(result.as_dict(), allow_nan=False))["weights"]
    assert facts["layers"][1]["effect"] == costs.layers[1].effect and facts["pins"] == ["fragile"]


def test_a_tolerance_is_for_the_weights_and_still_gets_advice():
    m, model = with_a_fragile_layer()
    options = {"target": BUFFERS, "weights": "int4"}
    loose = clmlc.verify(model, m.feeds, tolerance=2, **options)
    assert loose and not loose.keep_float32 and loose.weights.pins == ("fragile",)
    assert loose.weights.error_with_pins < loose.weights.error / 2
    strict = clmlc.verify(model, m.feeds, tolerance=1e-3, **options)
    assert not strict and sorted(strict.keep_float32) == sorted(LAYERS)


def test_a_large_model_shares_runs_among_its_layers(monkeypatch):
    m, model = with_a_fragile_layer()
    monkeypatch.setattr(layer_costs, "_BUDGET", 0)
    monkeypatch.setattr(layer_costs, "_FEWEST_RUNS", 2)
    result = clmlc.verify(model, m.feeds, target=BUFFERS, weights="int4")
    assert all(layer.is_estimate for layer in result.weights.layers) and "~" in str(result)
    assert result.keep_float32 == ("fragile",)


def test_a_wrong_kernel_fails_at_any_tolerance(monkeypatch):
    m = Model()
    padded = m.Pad(m.input(1, 16, 5, 5), m.ints(0, 0, 1, 0, 0, 0, 0, 1))
    model = m.proto(m.conv(m.Relu(m.conv(padded, 16, 12, name="layer")), 12, 3, 1))
    options = {"weights": "int4", "forced_templates": ["conv"], "tolerance": 10}
    right = clmlc.verify(model, m.feeds, **options)
    assert right and [layer.name for layer in right.weights.layers] == ["layer"]
    miscompile(monkeypatch, "conv")
    result = clmlc.verify(model, m.feeds, **options)
    assert (result.ok, result.cause) == (False, "step") and "layer" in result.first_wrong.nodes
    assert result.weights.kernel_error > 0.1 and not result.weights.pins


@pytest.mark.slow
def test_an_overflow_is_told_from_what_the_weights_cost():
    m = Model()
    loud = m.MatMul(m.input(3, 40, low=-3e4, high=3e4), trained(m, 40, 40, terms=1), name="loud")
    model = m.proto(dense(m, m.Relu(loud), 40, 36, "last"))
    options = {"target": BUFFERS, "weights": "int4", "precision": "float16_acc32"}
    result = clmlc.verify(model, m.feeds, **options)
    assert result.cause == "overflow" and "loud" in result.keep_float32
    assert json.dumps(result.as_dict(), allow_nan=False) and "loud" in str(result)
    assert clmlc.verify(model, m.feeds, keep_float32=result.keep_float32, **options)


@pytest.mark.slow
def test_state_and_classes_are_held_against_the_rounded_weights():
    m = Model()
    x, hidden = m.input(6, 40), m.input(6, 40)
    fed = m.Tanh(m.Add(dense(m, x, 40, 40, "in"), dense(m, hidden, 40, 40, "again")))
    model = m.proto(m.ArgMax(dense(m, fed, 40, 500, "out"), axis=1), fed)
    options = {"target": BUFFERS, "weights": "int4", "state": {hidden: fed}}
    inputs = frames(m.feeds, options["state"], 4)
    result = clmlc.verify(model, inputs, tolerance=0.12, **options)
    assert result.weights.kernel_error < 1e-5 and result.cause == "weights"
    assert result.weights.error_with_pins <= 0.12
    options |= {"precision": "float16_acc32", "samples": inputs}
    assert not clmlc.compile(m.proto(fed, m.Neg(fed)), **options).keep_float32


@pytest.mark.slow
def test_regions_are_verified_too(simulator):
    result = clmlc.verify(mixed_network()[1], weights="int4", **OFFLOADING)
    assert result and result.weights.kernel_error < 1e-5 and len(result.inputs) == 4
    assert "clml" in {step.backend for step in result.steps}


def test_a_model_with_nothing_to_quantise_says_so():
    m = Model()
    result = clmlc.verify(m.proto(dense(m, m.input(2, 5), 5, 3, "tiny")), weights="int8")
    assert result and "No weight is quantised" in str(result) and "1 too small" in str(result)
    assert result.weights.is_made_up and not result.weights.pins


@pytest.mark.parametrize(
    ("weights", "scales", "blocks", "nbytes"),
    [
        ("int8", "channel", [180, 1], 8 * (180 + 4)),
        ("int4", "block", [32, 1], 8 * (23 * 4 + 6 * 2)),
    ],
)
def test_inspect_shows_how_each_weight_is_stored(tmp_path, weights, scales, blocks, nbytes):
    _, model = mixed_network()
    clmlc.compile(model, weights=weights).save(path := tmp_path / "m.clmlc")
    found = clmlc.inspect(path)
    (head,) = (weight for weight in found.weights if weight["shape"] == [180, 7])
    wanted = {"storage": weights, "scales": scales, "blocks": blocks, "zero_points": False}
    assert {key: head[key] for key in wanted} == wanted and head["bytes"] == nbytes
    assert found.tensors[head["tensors"][0]]["scope"] == head["scope"] != "global"
    assert sum(weight["bytes"] for weight in found.weights) == found.memory["weight_bytes"]
    floats = 4 * sum(math.prod(tensor.dims) for tensor in model.graph.initializer)
    assert found.memory["constant_float32_bytes"] == floats
    page = tmp_path / "m.html"
    assert cli("inspect", path, "--html", page)["weights"] == found.weights
    for text in (str(found), page.read_text()):
        assert "180x7" in text and f"{found.memory['weight_bytes'] / floats:.3f} of their" in text
    assert max(map(len, str(found).splitlines())) < 80


def test_inspect_lists_float_weights_too():
    found = clmlc.inspect(mixed_network()[1], precision="float16")
    assert {(w["storage"], w["scales"]) for w in found.weights} == {("float16", None)}
