"""`compile(samples=...)` pins what the user's own inputs need."""

import ast
import json
import re
import shlex

import numpy as np
import onnx
import pyopencl as cl
import pytest
from attrs import evolve
from PIL import Image
from typer.testing import CliRunner

import clmlc
from clmlc.cli import app
from clmlc.compiler import samples as sampling
from clmlc.compiler import trial
from clmlc.runtime.local.workspace import Workspace
from clmlc.testing import assert_close, build_run_compare
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.processes import run_cli
from tests.support.small_models import BRANCH_SHAPE, sample, two_branches
from tests.support.sweeps import one_in
from tests.support.targets import BUFFERS

HALF = {"target": BUFFERS, "precision": "float16_acc32"}
pytestmark = pytest.mark.filterwarnings("error::clmlc.ClmlcWarning")


def assert_right(module, model, feeds):
    outputs = module.run(feeds)
    for name, wanted in onnxruntime_outputs(model, feeds).items():
        assert_close(outputs[name], wanted, 2e-2)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    m, model = two_branches()
    onnx.save(model, "m.onnx")
    np.savez("left.npz", **sample(m, left=3e4))
    both = [sample(m), sample(m, right=3e4)]
    np.savez("stack.npz", **{name: np.stack([each[name] for each in both]) for name in m.feeds})
    return m, model


def test_the_pins_hold_on_every_sample_and_are_told(tmp_path):
    m, model = two_branches()
    samples = [sample(m), sample(m, left=3e4), sample(m, right=3e4)]
    with pytest.raises((AssertionError, clmlc.RunError)):
        assert_right(clmlc.compile(model, **HALF), model, samples[1])
    with pytest.warns(clmlc.ClmlcWarning, match=r"samples\[1\]") as warned:
        module = clmlc.compile(model, samples=samples, keep_float32=["left3"], **HALF)
    for each in samples:
        assert_right(module, model, each)
    (warning,) = warned
    assert warning.filename == __file__
    pasted = ast.literal_eval(re.search(r"keep_float32=(\[.*\])", str(warning.message))[1])
    assert tuple(pasted) == module.keep_float32 and pasted[0] == "left3"
    assert len(pasted) < 6 and "float16" in {tensor.storage for tensor in module.tensors}
    assert clmlc.compile(model, keep_float32=pasted, **HALF).steps == module.steps
    module.save(path := tmp_path / "m.clmlc")
    assert clmlc.load(path).keep_float32 == module.keep_float32
    assert clmlc.verify(model, samples, compiled=path)
    with pytest.raises(clmlc.OptionError, match="samples cannot change"):
        clmlc.inspect(path, samples=samples)


def test_samples_on_a_device_without_half_sums_say_so(device):
    m, model = two_branches()
    plain = evolve(device, extensions=device.extensions - {"cl_khr_fp16"})
    host = Workspace(plain, cl.Context([device.handle]))
    lists = {name: [array, -array] for name, array in m.feeds.items()}
    with pytest.warns(clmlc.ClmlcWarning, match="no half arithmetic"):
        clmlc.compile(model, BUFFERS, precision="float16", samples=lists, device=host)


def test_only_what_a_sample_needs_is_pinned():
    m, model = two_branches()
    assert clmlc.compile(model, samples=sample(m), **HALF).keep_float32 == ()
    with pytest.warns(clmlc.ClmlcWarning):
        module = build_run_compare(model, huge := sample(m, right=3e4), samples=huge, **HALF)
    assert {pin[:-1] for pin in module.keep_float32} == {"right"}


def test_the_search_runs_a_bad_trial_on_few_samples(monkeypatch):
    m, model = two_branches()
    runs, run = [], trial.Trial._run
    monkeypatch.setattr(trial.Trial, "_run", lambda t, case: runs.append((t, case)) or run(t, case))
    with pytest.warns(clmlc.ClmlcWarning):
        clmlc.compile(model, samples=[*[sample(m)] * 5, sample(m, left=3e4)], **HALF)
    firsts = {id(each): case.name for each, case in reversed(runs) if each is not runs[0][0]}
    assert set(firsts.values()) == {"samples[5]"}


def test_float32_checks_its_samples_and_needs_no_device():
    m, model = two_branches()
    module = clmlc.compile(model, samples=[sample(m, left=3e4)], device="no such device")
    assert module.keep_float32 == () and module.steps == clmlc.compile(model).steps


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda good: [], "samples is empty"),
        (lambda good: "in.npz", "list of dicts"),
        (lambda good: good["x0"], "list of dicts"),
        (lambda good: [good, good["x0"]], r"samples\[1\]: Give a dict"),
        (lambda good: [good, {"x0": good["x0"]}], r"samples\[1\]: Input 'x1' is missing"),
        (lambda good: [{**good, "x2": 1}], r"samples\[0\]: Unknown input 'x2'"),
        (lambda good: [{**good, "x1": good["x1"][0]}], r"samples\[0\]: Input 'x1' has shape"),
        (lambda good: {**good, "x1": np.full(BRANCH_SHAPE, "a")}, "samples: .* not numbers"),
        (
            lambda good: {"x0": np.ones((2, *BRANCH_SHAPE)), "x1": np.ones((3, *BRANCH_SHAPE))},
            "same number",
        ),
        (lambda good: dict.fromkeys(good, np.ones((0, *BRANCH_SHAPE))), "at least one"),
    ],
)
def test_a_bad_sample_is_named_before_anything_is_built(monkeypatch, precision, spoil, message):
    m, model = two_branches()
    monkeypatch.setattr(sampling, "build_plan", None)
    with pytest.raises(clmlc.InputError, match=message):
        clmlc.compile(model, precision=precision, samples=spoil(m.feeds))


def test_a_sample_that_float32_cannot_run_is_named():
    m = Model()
    model = m.proto(m.Gather(m.Sqrt(m.input(3, low=0)), m.input(value=np.int64([2])), name="pick"))
    with pytest.raises(clmlc.RunError, match=r"samples\[1\] fails in float32.*pick"):
        clmlc.compile(model, samples=[m.feeds, {**m.feeds, "x1": [3]}], **HALF)
    with pytest.raises(clmlc.InputError, match=r"samples\[0\] fails in float32.*all NaN"):
        clmlc.compile(model, samples=[{**m.feeds, "x0": [-1, -1, -1]}], **HALF)


def test_no_module_is_given_if_no_pins_suffice(monkeypatch):
    m, model = two_branches()
    build = trial.build_plan
    unpinned = lambda f, options, stages: build(f, evolve(options, keep_float32=()), stages)  # noqa: E731
    monkeypatch.setattr(trial, "build_plan", unpinned)
    with pytest.raises(clmlc.OptionError, match=r"samples\[1\].*no pins"):
        clmlc.compile(model, samples=[sample(m), sample(m, left=3e4)], **HALF)


@pytest.mark.parametrize("device", [None, pytest.param("native", marks=pytest.mark.needs("cc"))])
def test_a_run_that_fails_only_in_half_is_pinned(monkeypatch, device):
    """2049.3 rounds to the half 2050, which is one past the table."""
    monkeypatch.setattr("clmlc.passes.precision._beyond_half", lambda *_, **__: set())
    m = Model()
    pooled = m.MaxPool(m.input(1, 1, 5, 3, low=2049.2, high=2049.4), kernel_shape=[2, 2])
    index = m.Cast(m.MaxPool(pooled, kernel_shape=[2, 2]), to=onnx.TensorProto.INT32)
    model = m.proto(m.Gather(m.weight(2050), index))
    with pytest.warns(clmlc.ClmlcWarning, match="samples fails the run"):
        module = clmlc.compile(model, samples=m.feeds, device=device, **HALF)
    assert_right(module, model, m.feeds)
    result = clmlc.verify(model, m.feeds, device=device, **HALF)
    assert "gather" in result.run_error and result.keep_float32 == module.keep_float32


def test_the_command_takes_files_and_stacks(folder):
    m, model = folder
    flags = ("--precision", "float16_acc32", "--target", BUFFERS)
    files = ("--samples", "stack.npz", "--samples", "left.npz")
    done = run_cli("compile", "m.onnx", *flags, *files, "--json")
    assert done.returncode == 0 and "stack.npz[1]" in done.stderr, done.stderr
    module = clmlc.load("m.clmlc")
    assert json.loads(done.stdout)["keep_float32"] == list(module.keep_float32)
    pasted = shlex.split(done.stderr.rpartition(", or ")[2])
    assert pasted == [word for pin in module.keep_float32 for word in ("--keep-float32", pin)]
    assert_right(module, model, sample(m, left=3e4, right=3e4))


@one_in(
    3, "words", ["run", "inspect", "verify", "clml explain", "tune --seconds 1 --target opencl"]
)
def test_other_commands_take_samples(folder, words):
    command = [*words.split(), "m.onnx", "--precision", "float16_acc32", "--samples", "left.npz"]
    with pytest.warns(clmlc.ClmlcWarning) as warned:
        result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert sum("keep_float32=['left" in str(warning.message) for warning in warned) == 1
    assert ("left.npz" in result.stdout) == (words == "verify")


def test_an_output_never_replaces_a_sample(folder):
    words = "run m.onnx --samples stack.npz -i left.npz -o stack.npz"
    assert "which is an input" in str(CliRunner().invoke(app, words.split()).exception)


@pytest.mark.parametrize("words", ["compile m.onnx", "eval m.onnx photos"])
def test_photos_are_samples(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    m = Model()
    y = m.Conv(m.input(1, 3, 6, 5), m.weight(5, 3, 3, 3, low=-3, high=3), m.weight(5), name="stem")
    y = m.conv(m.Relu(y), 5, 2)
    onnx.save(m.proto(m.Flatten(m.GlobalMaxPool(y))), "m.onnx")
    for label in "01":
        (tmp_path / "photos" / label).mkdir(parents=True)
        Image.new("RGB", (9, 8), (250, 10, 240)).save(f"photos/{label}/a.png")
    monkeypatch.setattr("clmlc.passes.precision._beyond_half", lambda *_, **__: set())
    flags = "--precision float16_acc32 --samples photos/0/a.png --preprocess std=0.00002"
    with pytest.warns(clmlc.ClmlcWarning, match="a.png.*--keep-float32"):
        result = CliRunner().invoke(app, f"{words} {flags}".split(), catch_exceptions=False)
    assert result.exit_code == 0 and "not finite" not in result.stdout
