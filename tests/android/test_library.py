"""The Java library, on a desktop JVM and the tests' OpenCL device."""

import json
import math
import zipfile

import numpy as np
import pytest
from attrs import evolve

import clmlc
import clmlc.llm
from clmlc import ir, preprocess
from clmlc.plan import Artifact, artifact
from clmlc.runtime.module import internals
from clmlc.testing import assert_close
from tests.support import camera, chat_models, streams, varying
from tests.support.c_programs import calls, layer, layered, save_case, stateful_artifact
from tests.support.comparing import assert_identical, assert_same
from tests.support.jvm import java, needs_jdk
from tests.support.onnx_builder import Model, onnxruntime_outputs

pytestmark = needs_jdk
NOTHING_HELD = "queues 0, memory 0, programs 0, kernels 0, events 0"


def give(folder, runs):
    for tag, inputs in runs.items():
        for name, array in inputs.items():
            array.tofile(folder / f"{tag}.{name}")


def taken(folder, printed, tag, like):
    """What Runs.java wrote, in the shapes that it printed."""
    lines = dict(line.split(" ", 1) for line in printed.splitlines())
    found = {}
    for name, array in like.items():
        shape = json.loads(lines[f"{tag}.{name}"])
        numbers = np.fromfile(folder / f"{tag}.{name}", array.dtype, math.prod(shape))
        found[name] = numbers.reshape(shape)
    return found


@pytest.mark.portable
def test_a_classifier_runs_from_inside_an_apk(tmp_path):
    module = save_case(tmp_path)
    with zipfile.ZipFile(tmp_path / "app.apk", "w") as apk:
        apk.writestr("classes.dex", bytes(70_001))
        apk.write(tmp_path / "m.clmlc", "assets/model.clmlc")
    content = (tmp_path / "m.clmlc").read_bytes()
    offset = (tmp_path / "app.apk").read_bytes().index(content)
    for index in (0, 1):
        (tmp_path / f"in{index}.bin").rename(tmp_path / f"{index}.x0")

    printed = java("Runs", tmp_path, "asset", offset, len(content))

    name = module.outputs[0].name
    assert (tmp_path / f"0.{name}").read_bytes() == (tmp_path / "out0.bin").read_bytes()
    expected = bytes(4) + (tmp_path / "out1.bin").read_bytes() + bytes(8)
    assert (tmp_path / "padded").read_bytes() == expected
    lines = [f"peak {module.peak_memory}", f"0.{name} [1, 7, 1, 1]"]
    assert printed.splitlines() == lines + [f"step {step.name}" for step in module.steps]


def test_a_stream_pauses_fails_and_goes_on(tmp_path):
    model, feeds, state = streams.recurrent()
    clmlc.compile(model, state=state).save(tmp_path / "m.clmlc")
    frames = streams.frames(feeds, state, 4)
    give(tmp_path, dict(enumerate(frames)))

    printed = java("Runs", tmp_path, "stream")

    expected = list(streams.onnxruntime_stream(model, feeds, state, frames[:3]))
    expected += streams.onnxruntime_stream(model, feeds, state, frames[3:])
    for tag, (outputs, _) in enumerate(expected):
        assert_same(taken(tmp_path, printed, tag, outputs), outputs, 1e-5)
    for name, held in expected[1][1].items():
        assert_close(np.fromfile(tmp_path / f"paused.{name}", held.dtype), held.ravel(), 1e-5)


def test_entries_share_their_state(tmp_path, rng):
    artifact.save(stateful_artifact(), tmp_path / "m.clmlc")
    module = clmlc.load(tmp_path / "m.clmlc")
    runs = {
        name: {x.name: rng.random(x.shape).astype(x.dtype) for x in module.entry(name).inputs}
        for name in module.entries
    }
    (tmp_path / "feed").mkdir()  # The names of its shapes start with "feed/".
    give(tmp_path, runs)

    printed = java("Runs", tmp_path, "entries")

    for name, inputs in runs.items():
        expected = module.entry(name).run(inputs)
        assert_identical(taken(tmp_path, printed, name, expected), expected)


def test_inputs_that_vary(tmp_path, rng):
    clmlc.compile(varying.sums()).save(tmp_path / "m.clmlc")
    runs = [varying.inputs_of_sums(rng, *sizes) for sizes in ((7, 50), (2, 0), (0, 13), (3, 49))]
    give(tmp_path, dict(enumerate(runs)))
    printed = java("Runs", tmp_path, "runs", len(runs))
    for tag, expected in enumerate(map(varying.expected_sums, runs)):
        assert_same(taken(tmp_path, printed, tag, expected), expected, 1e-5)


def test_outputs_that_vary_and_names_beyond_ascii(tmp_path):
    m = Model()
    x = m.input(value=np.float32([[0, 2, 0], [3, 0, 4]]))
    model = m.proto(m.NonZero(x, name="où😀"), m.Neg(x))
    clmlc.compile(model).save(tmp_path / "m.clmlc")
    runs = [m.feeds, {x: np.zeros((2, 3), np.float32)}]
    give(tmp_path, dict(enumerate(runs)))
    printed = java("Runs", tmp_path, "runs", len(runs))
    for tag, expected in enumerate(onnxruntime_outputs(model, inputs) for inputs in runs):
        assert_same(taken(tmp_path, printed, tag, expected), expected, 0)


def test_camera_planes_are_warped(tmp_path, rng):
    fields = {"frame": (10, 14), "size": (7, 9), "scale": 1, "layout": "NHWC"}
    pipeline = preprocess.Pipeline(format="yuv_420_888", warp=True, **fields)
    clmlc.compile(pipeline.function(batch=2)).save(tmp_path / "m.clmlc")
    samples = camera.samples(rng, 10, 14)
    planes = camera.planes(*samples, (20, 16, 2))
    planes["y"].tofile(tmp_path / "y")
    interleaved = np.append(planes["v"], np.uint8(0))
    interleaved[1::2] = planes["u"][::2]
    interleaved.tofile(tmp_path / "vu")

    points = json.loads(java("Runs", tmp_path, "camera"))

    whole = preprocess.frame_matrix((10, 14), (7, 9), rotation=270, mirror=True, resize="letterbox")
    crop = preprocess.crop_matrix((6, 4.5), (8, 5), 0.3, (7, 9))
    expected = [camera.warped(camera.colours(*samples), matrix, (7, 9)) for matrix in (whole, crop)]
    assert_close(np.fromfile(tmp_path / "image", np.float32), np.ravel(expected), 1e-4)
    assert_close(points, preprocess.to_frame([[1, 2, 3], [4, 5, 6]], crop).ravel(), 1e-5)


def test_a_language_model_gives_the_reference_tokens(tmp_path_factory):
    path = chat_models.saved_model(tmp_path_factory.getbasetemp())
    short, long = [1, 5, 9], list(range(7, 307, 3))
    drawn = clmlc.llm.load(path).generate_tokens(short, 12, 3, 40, 0.9, seed=2**32 - 2)
    greedy = [chat_models.expected_tokens(prompt, 12) for prompt in (short, long)]
    assert json.loads(java("Generations", path)) == [*greedy, list(drawn)]


def test_misuse_never_crashes(tmp_path):
    save_case(tmp_path)
    # Freed memory is overwritten, so that a use of it shows.
    assert not java("Misuse", tmp_path, MALLOC_PERTURB_=165)


def one_kernel(folder):
    x = ir.var("x", (3, 5))
    y = ir.sum(x * np.arange(5, dtype=np.float32), 1)
    clmlc.compile(ir.Function([x], y)).save(folder / "m.clmlc")
    return folder / "m.clmlc"


def check_lifetimes(path, rounds, log):
    java("Lifetimes", path, rounds, OPENCL_LAYERS=layer("counting"), LAYER_LOG=log)
    assert calls(log, "") == [NOTHING_HELD] * (rounds + 1)


def test_200_opens_and_closes_leak_nothing(tmp_path):
    check_lifetimes(one_kernel(tmp_path), 200, tmp_path / "log")


@pytest.mark.parametrize("rounds", [2, pytest.param(200, marks=pytest.mark.slow)])
def test_generators_leak_nothing(tmp_path, tmp_path_factory, rounds):
    path = chat_models.saved_model(tmp_path_factory.getbasetemp())
    check_lifetimes(path, rounds, tmp_path / "log")


def test_hints_reach_the_driver_and_kernels_are_kept_in_the_folder(tmp_path):
    path = one_kernel(tmp_path)
    driver = layered(tmp_path / "log", LAYER_NAME="QUALCOMM Adreno(TM) 750")
    for builds in (["compile"], []):
        printed = java("Support", path, tmp_path / "code cache😀", **driver)
        assert printed == "asked: null\nloaded: adreno 750\n"
        lines = calls(tmp_path / "log", "performance", "priority", "compile")
        assert lines == ["performance 40C3", "priority 40CC", *builds]
    assert len(list((tmp_path / "code cache😀" / "programs").iterdir())) == 1


@pytest.mark.parametrize(
    ("driver", "reason"),
    [
        ({"CLMLC_OPENCL_LIBRARY": "absent.so"}, "absent.so"),
        ({"LAYER_INFO_1011": 4}, "allows 4 texels a side"),
        ({"LAYER_INFO_1010": 64}, "allocates at most 64"),
        ({"LAYER_INFO_101F": 999}, "has 999"),
    ],
)
def test_an_app_is_told_why_the_phone_cannot_run_a_model(tmp_path, driver, reason):
    save_case(tmp_path)
    driver = {"OPENCL_LAYERS": layer("fussy"), **driver}
    asked, loaded = java("Support", tmp_path / "m.clmlc", tmp_path, **driver).split("DEVICE: ")
    assert reason in loaded
    assert asked == f"asked: {loaded}"


def test_an_app_is_told_of_a_work_group_that_cannot_shrink(tmp_path):
    plan = internals(save_case(tmp_path)).plan
    steps = tuple(evolve(step, launches=step.launches[:1]) for step in plan.steps)
    artifact.save(Artifact({"main": evolve(plan, steps=steps)}), tmp_path / "rigid.clmlc")
    driver = {"OPENCL_LAYERS": layer("fussy"), "LAYER_INFO_1004": 1}
    assert "asked: null" in java("Support", tmp_path / "m.clmlc", tmp_path, **driver)
    printed = java("Support", tmp_path / "rigid.clmlc", tmp_path, **driver)
    assert printed.startswith("asked: Step") and "needs a larger work-group" in printed


def test_a_missing_native_library_is_an_exception(tmp_path):
    printed = java("Support", "m.clmlc", tmp_path, libraries=tmp_path)
    assert printed.startswith("DEVICE: Cannot load libclmlc_jni.so.")
