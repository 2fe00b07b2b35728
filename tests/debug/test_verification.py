"""`clmlc.verify` names the faults that these tests plant."""

import json
import shlex
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import clmlc
from clmlc.cli import app
from clmlc.compiler import taps
from clmlc.debug.verification.made_up_inputs import made_up_inputs
from clmlc.frontends import import_model
from clmlc.frontends.onnx.registry import CONVERTERS
from clmlc.runtime.module import internals
from tests.support import tflite_builder
from tests.support.comparing import assert_same
from tests.support.miscompiling import miscompile
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.processes import run_cli
from tests.support.small_models import overflowing, sample, three_regions, two_branches
from tests.support.sweeps import mostly_slow, one_in
from tests.support.targets import BUFFERS, CLML, TEXTURES

NATIVE = pytest.param("native", marks=pytest.mark.needs("cc"))


def network():
    """Its parts are views of a concatenation, and its tensors share memory."""
    m = Model()
    stem = m.Relu(m.conv(m.input(1, 5, 9, 7), 5, 8, name="stem"))
    left = m.Relu(m.conv(stem, 8, 4, name="left"))
    right = m.Relu(m.conv(stem, 8, 6, 1, name="right"))
    joined = m.conv(m.Concat(left, right, axis=1), 10, 6, name="joined")
    rows = m.Reshape(m.Softplus(joined), m.ints(6, 63))
    return m, m.proto(m.MatMul(rows, m.weight(63, 5), name="head"))


@pytest.mark.portable
@pytest.mark.parametrize(
    ("target", "precision"), [(TEXTURES, "float32"), (BUFFERS, "float16_acc32")]
)
def test_a_right_model_passes_at_every_step(target, precision):
    m, model = network()
    result = clmlc.verify(model, m.feeds, target=target, precision=precision)
    assert result and (result.reference, result.first_wrong) == ("onnxruntime", None)
    module = clmlc.compile(model, target, precision=precision)
    assert not any("concatenate" in step.ops for step in module.steps)
    assert [step.name for step in result.steps] == [step.name for step in module.steps]
    assert 0 < max(s.error for s in result.steps) < (1e-6 if precision == "float32" else 2e-3)


@pytest.mark.parametrize("device", [None, NATIVE])
def test_a_wrong_kernel_is_named_and_its_template_disabled(monkeypatch, device):
    miscompile(monkeypatch, "conv_1x1")
    m, model = network()
    result = clmlc.verify(model, m.feeds, device=device)
    assert not result
    assert (result.cause, result.first_wrong.nodes[0]) == ("step", "right")
    assert [step for step in result.steps if step.error > 1e-5] == [result.first_wrong]
    assert result.steps[-1].accumulated_error > 1e-2
    assert "--disable-template conv_1x1" in str(result)
    m.check(model.graph.output[0].name, disabled_templates=result.disabled_templates)


def test_the_shipped_file_is_what_runs(monkeypatch, tmp_path):
    _, model = network()
    with monkeypatch.context() as patch:
        miscompile(patch, "conv_1x1")
        clmlc.compile(model, opt_level=0).save(tmp_path / "m.clmlc")
    assert clmlc.verify(model, compiled=tmp_path / "m.clmlc").first_wrong.nodes == ("right",)
    with pytest.raises(clmlc.OptionError, match="opt_level cannot change"):
        clmlc.verify(model, compiled=tmp_path / "m.clmlc", opt_level=3)
    m = Model()
    other = m.proto(m.Relu(m.input(1, 5, 9, 7)))
    with pytest.raises(clmlc.OptionError, match="not made from this model"):
        clmlc.verify(other, compiled=tmp_path / "m.clmlc")
    with pytest.raises(clmlc.OptionError, match="--compiled"):
        clmlc.verify(tmp_path / "m.clmlc")


def test_taps_leave_the_plan_as_it_is_and_may_take_several_runs(monkeypatch):
    m, model = network()
    whole, plans, module = clmlc.verify(model, m.feeds), [], taps.Module
    monkeypatch.setattr(taps, "_MOST_BYTES_A_RUN", 5000)
    monkeypatch.setattr(taps, "Module", lambda plan, d: plans.append(plan) or module(plan, d))
    assert clmlc.verify(model, m.feeds).steps == whole.steps
    shipped = internals(clmlc.compile(model)).plan
    assert len(plans) > 1
    for plan in plans:
        assert tuple(step for step in plan.steps if step.template != "tap") == shipped.steps
        assert plan.tensors[: len(shipped.tensors)] == shipped.tensors


@mostly_slow("precision", ["float16_acc32", "float16"], quick=[0])
def test_an_overflow_is_named_and_the_printed_pin_cures_it(tmp_path, precision):
    m, model = overflowing()
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **m.feeds)
    command = ("verify", tmp_path / "m.onnx", "-i", tmp_path / "in.npz", "--precision", precision)
    failed = run_cli(*command)
    assert failed.returncode == 1, failed.stderr
    assert "nodes: middle" in failed.stdout and "too large for a half" in failed.stdout
    option = shlex.split(failed.stdout.splitlines()[-1])
    assert option == ["--keep-float32", "middle"]
    cured = run_cli(*command, *option, "--json")
    assert (cured.returncode, json.loads(cured.stdout)["first_wrong"]) == (0, None)


@pytest.mark.usefixtures("no_foresight")
def test_rounding_that_a_later_step_magnifies_is_pinned():
    m = Model()
    y = m.conv(m.Relu(m.conv(m.input(1, 4, 6, 6), 4, 4)), 4, 4)
    lifted = m.Conv(y, m.weight(4, 4, 1, 1), m.const([900] * 4, "f"), name="lift")
    taps = np.tile(np.float32([1, -1]), (4, 4, 1, 1))
    model = m.proto(m.conv(m.Conv(lifted, m.const(taps), name="cancel"), 4, 4))
    result = clmlc.verify(model, m.feeds, precision="float16_acc32")
    assert (result.ok, result.cause) == (False, "rounding")
    assert result.first_wrong.nodes == ("cancel",)
    assert result.keep_float32 in (("cancel",), ("lift",))
    pins = {"precision": "float16_acc32", "keep_float32": result.keep_float32}
    m.check(model.graph.output[0].name, tolerance=3e-3, **pins)


def test_a_misread_node_is_told_from_a_wrong_kernel(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Softplus", lambda node: clmlc.ir.tanh(node.inputs[0]))
    result = clmlc.verify(network()[1])
    assert (result.ok, result.cause, result.first_wrong) == (False, "import", None)
    assert result.misread_node.startswith("softplus")


def small(path):
    m = Model()
    onnx.save(m.proto(m.Softplus(m.input(1, 3, 4, 5))), path)
    return path


def test_without_the_framework_nothing_is_verified(monkeypatch, tmp_path):
    path = small(tmp_path / "m.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for options in ({}, {"preprocess": "imagenet frame=6x8"}):
        result = clmlc.verify(path, **options)
        assert (bool(result), result.cause) == (False, "reference")
        assert "pip install onnxruntime" in result.not_verified
    text, data = (CliRunner().invoke(app, ["verify", str(path), *f]) for f in ([], ["--json"]))
    assert (text.exit_code, data.exit_code, json.loads(data.stdout)["ok"]) == (1, 1, False)
    assert "not verified" in text.stdout and "ok" not in text.stdout.split()


def test_what_the_framework_rejects_is_not_verified(tmp_path):
    model = onnx.load(small(tmp_path / "m.onnx"))
    model.ir_version = 99
    result = clmlc.verify(model)
    assert not result and "onnxruntime rejects" in result.not_verified
    assert result.steps and result.first_wrong is None


def test_a_model_with_a_pipeline_is_held_against_its_framework(monkeypatch, tmp_path):
    path, steps = small(tmp_path / "m.onnx"), "imagenet frame=6x8 mirror=true"
    result = clmlc.verify(path, preprocess=steps)
    assert (result.ok, result.reference) == (True, "onnxruntime")
    monkeypatch.setitem(CONVERTERS, "Softplus", lambda node: clmlc.ir.tanh(node.inputs[0]))
    assert clmlc.verify(path, preprocess=steps).misread_node.startswith("softplus")


def test_indices_and_json():
    m = Model()
    model = m.proto(m.ArgMax(m.conv(m.input(1, 3, 5, 5), 3, 7), axis=1))
    assert set(clmlc.verify(model).outputs.values()) == {0}
    m, model = overflowing()
    report = clmlc.verify(model, m.feeds, precision="float16_acc32").as_dict()
    assert json.loads(json.dumps(report, allow_nan=False))["first_wrong"]["error"] is None
    with pytest.raises(clmlc.OptionError, match="tolerance"):
        clmlc.verify(model, tolerance=float("nan"))


@pytest.mark.usefixtures("simulator")
def test_clml_regions_are_steps():
    m, y = three_regions()
    result = clmlc.verify(m.proto(y), target=CLML, keep_small_regions=True)
    assert result.ok and sum(step.backend == "clml" for step in result.steps) >= 3
    assert max(step.error for step in result.steps) < 1e-5


def test_the_fallback_is_checked_where_it_runs():
    m, y = three_regions()
    with pytest.warns(clmlc.ClmlcWarning, match="CLML is not used"):
        result = clmlc.verify(m.proto(y), target=CLML, keep_small_regions=True)
    assert result.ok and {step.backend for step in result.steps} == {"opencl"}


def test_pytorch_is_the_reference_for_its_modules():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), torch.nn.GELU()).eval()
    result = clmlc.verify(model, example_inputs=(torch.zeros(1, 3, 7, 6),))
    assert (result.ok, result.reference) == (True, "PyTorch")


def test_litert_is_the_reference_for_tflite(tmp_path):
    m = tflite_builder.Model(tmp_path / "m.tflite")
    m.check(m.TANH(m.input(2, 5)))
    result = clmlc.verify(m.path)
    assert (result.ok, result.reference) == (True, "LiteRT")


def test_litert_runs_the_default_signature(tmp_path):
    m = tflite_builder.Model(tmp_path / "m.tflite")
    m.sign("serving_default", m.subgraph([((2, 5),)], lambda x: [m.COS(x)]))
    result = clmlc.verify(m.save(m.TANH(m.input(2, 5))))
    assert (result.ok, result.reference) == (True, "LiteRT")


def odd_functions():
    x, unused = clmlc.ir.var("x", shape=(1, 3, 4, 5)), clmlc.ir.var("unused", shape=(2,))
    empty, scalar = clmlc.ir.var("e", shape=(0, 3)), clmlc.ir.var("s", shape=(), dtype="int64")
    twice = clmlc.ir.nn.max_pool2d(x, 2)
    yield clmlc.ir.Function([x, unused], [x, twice, twice, clmlc.ir.const([1.0, 2.0])])
    yield clmlc.ir.Function([empty], empty * 2)
    yield clmlc.ir.Function([empty, scalar], [clmlc.ir.sum(empty, 0), scalar + 1])
    yield clmlc.ir.Function([x], [clmlc.ir.greater(x, 0.0), clmlc.ir.log(x)])


@pytest.mark.parametrize("device", [None, NATIVE])
@one_in(2, "function", list(odd_functions()))
def test_every_tool_takes_odd_graphs(function, device, tmp_path):
    result = clmlc.verify(function, device=device)
    assert result.ok and result.first_wrong is None, str(result)
    found, report = clmlc.inspect(function), clmlc.profile(function, runs=1, device=device)
    assert [step["name"] for step in found.steps] == [step.name for step in report.steps]
    found.save_html(tmp_path / "r.html")
    report.save_trace(tmp_path / "t.json")
    for each in (result, found, report):
        assert str(each) and json.dumps(each.as_dict(), allow_nan=False)


KINDS = ["noise", "smooth", "tonal", "constant"]


@pytest.fixture
def no_foresight(monkeypatch):
    monkeypatch.setattr("clmlc.passes.precision._beyond_half", lambda *_, **__: set())


def log_spectrum():
    m = Model()
    turns = np.outer(np.arange(33), np.arange(64)) / 64
    bank = np.concatenate([np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)]) * np.hanning(64)
    x = m.Conv(m.input(1, 1, 333), m.const(bank[:, None], "f"), strides=[32], name="bank")
    power = m.ReduceSum(m.Reshape(m.Mul(x, x), m.ints(2, 33, 9)), m.ints(0))
    return m.proto(m.Log(m.Add(power, m.const(1e-8, "f"))))


@pytest.mark.usefixtures("no_foresight")
def test_a_tone_shows_what_noise_hides_and_the_remedy_holds_on_all():
    options = {"precision": "float16_acc32", "target": BUFFERS}
    result = clmlc.verify(log_spectrum(), **options)
    assert list(result.inputs) == KINDS
    assert not result and result.inputs["noise"] < result.tolerance < result.inputs["tonal"]
    assert list(result.outputs.values()) == [max(result.inputs.values())]
    assert f"On {result.failed_input}:" in str(result)
    cured = clmlc.verify(log_spectrum(), keep_float32=result.keep_float32, **options)
    assert cured and list(cured.inputs) == KINDS


def test_the_remedy_holds_on_every_given_input(tmp_path):
    m, model = two_branches()
    sets = [sample(m), sample(m, left=3e4), sample(m, right=3e4)]
    options = {"precision": "float16_acc32", "target": BUFFERS}
    result = clmlc.verify(model, sets, **options)
    assert (result.failed_input, result.first_wrong.nodes[0][:4]) == ("inputs[1]", "left")
    module = clmlc.compile(model, keep_float32=result.keep_float32, **options)
    for each in sets:
        assert_same(module.run(each), onnxruntime_outputs(model, each), result.tolerance)
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "one.npz", **sets[0])
    np.savez(tmp_path / "two.npz", **{n: np.stack([s[n] for s in sets[1:]]) for n in m.feeds})
    files = [word for name in ("one", "two") for word in ("-i", f"{tmp_path}/{name}.npz")]
    done = CliRunner().invoke(app, ["verify", f"{tmp_path}/m.onnx", *files, "--json"])
    tried = [name.rpartition("/")[2] for name in json.loads(done.stdout)["inputs"]]
    assert tried == ["one.npz", "two.npz[0]", "two.npz[1]"]


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_an_input_that_rounding_decides_raises_no_false_alarm(dtype):
    m = Model()
    x = m.Cast(m.input(value=np.zeros((3, 1001), dtype)), to=onnx.TensorProto.FLOAT)
    # The weights of a blur add up to 1, but for rounding.
    blur = m.rng.dirichlet(np.ones(1001), 1001).T
    centred = m.Sub(x, m.MatMul(x, m.const(blur, "f")))
    model = m.proto(m.Div(centred, m.Add(m.ReduceL2(centred), m.const(1e-12, "f"))))
    result = clmlc.verify(model)
    assert (
        result and list(result.left_out) == ["constant"] and "Left out on constant" in str(result)
    )
    assert list(result.inputs) == KINDS[:3]
    own = made_up_inputs(import_model(model))["constant"]
    assert not clmlc.verify(model, own), "The user's own inputs are never left out."


@pytest.mark.parametrize("precision", ["float32", "float16_acc32"])
def test_an_output_that_vanishes_raises_no_false_alarm(precision):
    """onnxruntime's sigmoid is off by 1e-7, which is much for a mask that shows nothing."""
    m = Model()
    logits = m.Sub(m.Mul(m.input(7, 33), m.const(-2, "f")), m.const(2, "f"))
    logits = m.MaxPool(m.Unsqueeze(m.Mul(logits, m.const(3.5, "f")), m.ints(0)), kernel_shape=[1])
    model = m.proto(m.Sigmoid(logits))
    result = clmlc.verify(model, precision=precision)
    assert result and list(result.inputs) == KINDS
    blank = {"x0": np.full((7, 33), 9.3, np.float32)}
    assert clmlc.compile(model, precision=precision, samples=blank).keep_float32 == ()


@pytest.mark.usefixtures("no_foresight")
def test_an_output_that_rounding_decides_excuses_no_overflow():
    m = Model()
    x = m.input(1, 1001)
    weights = m.weight(1001, 6, low=-400, high=900)
    hidden = m.MatMul(m.MatMul(m.input(1, 1001), weights, name="loud"), m.weight(6, 5))
    centred = m.Sub(x, m.MatMul(x, m.const(m.rng.dirichlet(np.ones(1001), 1001).T, "f")))
    tie = m.Div(centred, m.Add(m.ReduceL2(centred), m.const(1e-12, "f")))
    result = clmlc.verify(m.proto(hidden, tie), precision="float16_acc32")
    assert not result and result.inputs["constant"] == np.inf
    assert result.left_out == {"constant": f"{tie!r}, which rounding alone changes"}
    assert result.keep_float32 == ("loud",)


def test_a_fault_that_only_a_made_up_input_shows_is_not_excused(monkeypatch):
    """The wrong converter is right for an input with any negative value."""
    m = Model()
    model = m.proto(m.Abs(m.ReduceMin(m.input(7, 33)), name="size"))
    monkeypatch.setitem(CONVERTERS, "Abs", lambda node: -node.inputs[0])
    result = clmlc.verify(model)
    assert (result.cause, result.failed_input, result.left_out) == ("import", "smooth", {})


def test_a_made_up_input_that_the_model_rejects_is_left_out():
    m = Model()
    # The index is past the table if all values are positive.
    smallest = m.ReduceMin(m.input(5, 7))
    index = m.Cast(m.Greater(smallest, m.const(0, "f")), to=onnx.TensorProto.INT32)
    result = clmlc.verify(m.proto(m.Gather(m.weight(1), index)))
    assert result and list(result.inputs) == ["noise", "tonal"]
    assert set(result.left_out.values()) == {"all outputs, since the reference rejects it"}


def test_made_up_inputs_are_what_they_are_called():
    shapes = {"float32": (1, 400, 3), "uint8": (1, 9, 50, 3), "int64": (7,)}
    params = [clmlc.ir.var(dtype, shape, dtype) for dtype, shape in shapes.items()]
    sets = made_up_inputs(clmlc.ir.Function(params, params))
    for name, axis in (("float32", 1), ("uint8", 2)):
        noise, smooth, tone, constant = (np.float64(sets[kind][name]) for kind in KINDS)
        assert 0 < 10 * np.abs(np.diff(smooth, axis=axis)).max() < np.ptp(noise)
        assert smooth.min() > 2 * smooth.std() and constant.min() == constant.max() > 0
        assert [n for n in range(tone.ndim) if np.ptp(tone, axis=n).any()] == [axis]
    spectrum = np.abs(np.fft.rfft(sets["tonal"]["float32"][0, :, 0])) ** 2
    assert spectrum[1:].max() > 0.9 * spectrum.sum()
    assert all(each["int64"] is sets["noise"]["int64"] for each in sets.values())
