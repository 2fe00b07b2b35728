"""The C runtime against the Python runtime, which other tests compare with onnxruntime."""

import gc
import json
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from attrs import asdict, evolve

import clmlc
from clmlc.demo import zoo
from clmlc.runtime.inputs import seeded_inputs
from clmlc.runtime.module import internals
from clmlc.runtime.remote.session import Command, session
from clmlc.runtime.selection import resolve_target
from tests.support.c_programs import layer, runner, save_case, succeed
from tests.support.comparing import assert_identical
from tests.support.onnx_builder import Model
from tests.support.processes import run_cli
from tests.support.small_models import residual_block, with_clml
from tests.support.targets import BUFFERS, CLML, TEXTURES

# A silent fallback from CLML would make comparisons pass.
pytestmark = [pytest.mark.needs("cc"), pytest.mark.filterwarnings("error::clmlc.ClmlcWarning")]
PRECISIONS = ["float32", "float16_acc32"]


def in_c(module):
    return clmlc.Module(internals(module).plan, "native")


def check_identical(module, feeds):
    expected = module.run(feeds)
    assert all(np.isfinite(array).all() for array in expected.values())
    assert_identical(in_c(module).run(feeds), expected)


@pytest.fixture
def case(tmp_path):
    return save_case(tmp_path)


@pytest.mark.portable
@pytest.mark.parametrize("arena", ["1", "0"])
@pytest.mark.parametrize("target", [TEXTURES, BUFFERS])
def test_a_block_gives_identical_bytes(monkeypatch, target, arena):
    monkeypatch.setenv("CLMLC_ARENA", arena)
    m, y = residual_block()
    check_identical(m.check(y, target=target), m.feeds)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param("resnet18", "float32", marks=pytest.mark.slow),
        pytest.param("resnet18", "float16_acc32", marks=pytest.mark.slow),
        pytest.param("mobilenet_v2", "float16_acc32", marks=pytest.mark.slow),
        pytest.param("mobilenet_v2", "float32", marks=pytest.mark.slow),
    ],
)
def test_networks_give_identical_bytes(name, precision):
    module = clmlc.compile(zoo.build_model(name), precision=precision)
    check_identical(module, seeded_inputs(module.inputs))


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_networks_give_identical_bytes_through_clml(name, precision, simulator):
    module = clmlc.compile(zoo.build_model(name), CLML, precision=precision)
    assert "clml" in {step.backend for step in module.steps}
    check_identical(module, seeded_inputs(module.inputs))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_clml_regions_give_identical_bytes_and_rows(precision, simulator):
    module, feeds = with_clml(precision)
    check_identical(module, feeds)
    ours, theirs = in_c(module).profile(feeds), module.profile(feeds)
    assert "simulated CLML" in ours.device
    assert {row.backend for row in ours} == {"clml", "opencl"}
    assert [(row.name, row.milliseconds > 0) for row in ours] == [
        (row.name, row.milliseconds > 0) for row in theirs
    ]


def test_without_a_shim_the_fallback_runs(monkeypatch, tmp_path):
    monkeypatch.setenv("CLMLC_CLML_SHIM", str(tmp_path / "absent.so"))
    module, feeds = with_clml()
    native = in_c(module)
    with pytest.warns(clmlc.ClmlcWarning, match=r"CLML is not used.*absent.so cannot be loaded"):
        outputs = native.run(feeds)
    assert_identical(outputs, clmlc.Module(internals(module).plan.fallback).run(feeds))
    assert {row.backend for row in native.profile(feeds)} == {"opencl"}
    with pytest.raises(clmlc.DeviceError, match=r"no fallback plan.*absent.so"):
        clmlc.Module(evolve(internals(module).plan, fallback=None), "native").run(feeds)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("target", [TEXTURES, CLML])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_minilm_gives_identical_bytes(rng, precision, target, simulator):
    from huggingface_hub import hf_hub_download

    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shapes = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], (1, 128))
    module = clmlc.compile(model, target, shapes=shapes, precision=precision)
    feeds = {**seeded_inputs(module.inputs), "input_ids": rng.integers(0, 30522, (1, 128))}
    check_identical(module, feeds)


@pytest.mark.portable
def test_inputs_and_outputs_of_every_size_and_kind(rng):
    m = Model()
    large, empty, scalar = m.input(1100, 1000), m.input(0, 3), m.input()
    integers = m.input(value=rng.integers(-9, 9, (3, 5)))
    outputs = m.Mul(large, scalar), m.Relu(empty), m.Less(integers, m.ints(2)), m.Neg(scalar)
    check_identical(m.check(*outputs), m.feeds)


@pytest.mark.portable
def test_describes_the_device_as_python_does(device):
    native = session("native").device
    assert "C runtime" in str(native)
    assert asdict(evolve(native, link="")) == asdict(evolve(device, handle=None))
    assert resolve_target("opencl", "native") == resolve_target("opencl")
    assert f"name: {device.name}\n" in succeed(runner(), "describe").stdout
    with pytest.raises(clmlc.DeviceError, match="No OpenCL device matches 'toaster'") as error:
        session("native:toaster")
    assert device.name in str(error.value)


@pytest.mark.parametrize(
    ("name", "model"),
    [("QUALCOMM Adreno(TM) 750", 750), ("FD630", 630), ("Adreno X1-85", None)],
)
def test_recognises_an_adreno(monkeypatch, name, model):
    monkeypatch.setenv("OPENCL_LAYERS", str(layer()))
    monkeypatch.setenv("LAYER_NAME", name)
    address = "native:adreno"
    session(address).close()
    assert (session(address).device.kind, session(address).device.adreno_model) == ("adreno", model)
    assert resolve_target("opencl", address).textures


def test_profiles_and_times(case, monkeypatch, capsys):
    native, feeds = in_c(case), seeded_inputs(case.inputs)
    rows = [[evolve(row, milliseconds=0) for row in m.profile(feeds)] for m in (case, native)]
    assert rows[0] == rows[1]
    assert all(row.milliseconds > 0 for row in native.profile(feeds))
    for module in (case, native):
        timing = module.benchmark(feeds, 5)
        assert timing.runs == 5
        assert 0 < timing.min_ms <= timing.median_ms <= timing.max_ms
        with pytest.raises(clmlc.OptionError, match="runs must be"):
            module.benchmark(feeds, 0)
    expected = case.run(feeds)
    monkeypatch.setenv("CLML_PROFILING", "1")
    assert_identical(native.run(feeds), expected)
    assert capsys.readouterr().err.count("Device time on") == 1


def test_threads_share_one_runner(case, rng):
    modules = [in_c(case), in_c(case)]
    arrays = rng.standard_normal((24, *case.inputs[0].shape))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: modules[i % 2](arrays[i]), range(len(arrays))))
    np.testing.assert_array_equal(results, [case(array) for array in arrays])


def test_an_input_changed_in_place_is_sent_again(case):
    native, x = in_c(case), seeded_inputs(case.inputs)["x0"]
    native(x)
    x[0, 3, 2, 2] = 9
    np.testing.assert_array_equal(native(x), case(x))


def test_dropped_modules_leave_the_runner(case):
    native, feeds = in_c(case), seeded_inputs(case.inputs)
    native.run(feeds)
    again = (Command.RUN, internals(native).shared.loaded.identifier, struct.pack("<III", 0, 1, 0))
    session("native").request(*again)
    del native
    gc.collect()
    with pytest.raises(clmlc.DeviceError, match="not loaded"):
        session("native").request(*again)


def test_what_needs_the_workspace_says_so(case):
    for use in (lambda: in_c(case).workspace, lambda: clmlc.workspace("native")):
        with pytest.raises(clmlc.DeviceError, match="in another process"):
            use()


def test_the_command_line_takes_the_device_from_a_flag_or_the_environment(case, tmp_path):
    m, y = residual_block()
    onnx.save(m.proto(y), tmp_path / "m.onnx")
    flagged = run_cli("run", tmp_path / "m.onnx", "--device", "native", "--target", "opencl")
    assert "C runtime, native" in flagged.stdout, flagged.stderr
    timed = run_cli("bench", tmp_path / "m.clmlc", "--runs", 4, "--json", CLMLC_DEVICE="native")
    assert "C runtime, native" in json.loads(timed.stdout)["device"]


def test_no_compiler_and_no_opencl_are_explained(case, tmp_path):
    arguments = ("run", tmp_path / "m.clmlc", "--device", "native")
    assert "No C compiler was found" in run_cli(*arguments, PATH=tmp_path, CC="").stderr
    assert "could not build the runner" in run_cli(*arguments, CC="false").stderr
    result = run_cli(*arguments, CLMLC_OPENCL_LIBRARY="libm.so.6")
    assert result.stderr.startswith("error: No OpenCL device was found:\n  libm.so.6 is not OpenCL")
