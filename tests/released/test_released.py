"""The files of every released format version still open, whole."""

import json

import attrs
import numpy as np
import pytest
from PIL import Image

import clmlc
import clmlc.llm
from clmlc.backends.cost.calibration_file import CALIBRATION_VERSION
from clmlc.backends.opencl.tuning_records import RECORD_VERSION, read_records
from clmlc.files import c_sources
from clmlc.plan.artifact import FORMAT_VERSION
from tests.support.c_programs import sanitized, succeed
from tests.support.commands import cli
from tests.support.comparing import TIGHT, assert_same
from tests.support.paths import RELEASED
from tests.support.targets import CLML

ARTIFACTS = [f"artifact-{version}" for version in range(1, FORMAT_VERSION + 1)]
RECORDS = [f"records-{version}" for version in range(1, RECORD_VERSION + 1)]
pytestmark = pytest.mark.filterwarnings("error::clmlc.ClmlcWarning")
in_both_runtimes = pytest.mark.parametrize(
    "runtime", [None, pytest.param("native", marks=pytest.mark.needs("cc"))]
)


def check(module, folder):
    inputs, outputs = (dict(np.load(RELEASED / folder / n)) for n in ("inputs.npz", "outputs.npz"))
    assert_same(module.run(inputs), outputs, TIGHT[module.precision])
    return {row.backend for row in module.profile(inputs)}


@pytest.mark.portable
@in_both_runtimes
@pytest.mark.parametrize("folder", ARTIFACTS)
def test_an_artifact_runs(folder, runtime):
    module = clmlc.load(RELEASED / folder / "float32.clmlc", runtime)
    assert check(module, folder) == {"opencl"}
    assert "global.texture" in module.memory_scopes
    assert "conv2d" in module.ir


@in_both_runtimes
@pytest.mark.parametrize("folder", ARTIFACTS[5:])
def test_packed_weights_in_integer_images(folder, runtime):
    module = clmlc.load(RELEASED / folder / "packed" / "float32.clmlc", runtime)
    check(module, f"{folder}/packed")
    assert any(tensor.is_image and tensor.storage == "uint32" for tensor in module.tensors)


@in_both_runtimes
@pytest.mark.parametrize("folder", ARTIFACTS[6:])
def test_inputs_that_vary_and_durable_state(folder, runtime):
    module = clmlc.load(RELEASED / folder / "varying" / "entries.clmlc", runtime)
    check(module, f"{folder}/varying")
    with pytest.raises(clmlc.RunError, match="out of range"):
        module.run({"index": [3]})
    module.set_state({"memory": [20]})
    assert module.run({"index": [1]})["total"] == 126


@in_both_runtimes
@pytest.mark.parametrize("folder", ARTIFACTS[6:])
def test_camera_planes(folder, runtime):
    module = clmlc.load(RELEASED / folder / "camera" / "float32.clmlc", runtime)
    check(module, f"{folder}/camera")


@pytest.mark.parametrize("folder", ARTIFACTS[6:])
def test_a_stored_pipeline_still_prepares_a_photo(folder, tmp_path):
    photo, output, colour = tmp_path / "photo.png", tmp_path / "out.npz", (200, 120, 40)
    Image.new("RGB", (40, 30), colour).save(photo)
    cli("run", RELEASED / folder / "camera" / "float32.clmlc", "--input", photo, "-o", output)
    (image,) = np.load(output).values()
    assert np.abs(-image[0].T * 0.5 * 255 - colour).max() < 2


def language_model(folder):
    folder = RELEASED / folder / "language"
    return folder / "float32.clmlc", json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("folder", ARTIFACTS[6:])
def test_a_language_model_generates_and_chats(folder):
    path, expected = language_model(folder)
    model = clmlc.llm.load(path)
    greedy = {"max_tokens": len(expected["tokens"]), "temperature": 0}
    assert list(model.generate_tokens(expected["prompt"], **greedy)) == expected["tokens"]
    answer = model.chat([{"role": "user", "content": expected["message"]}], **greedy)
    assert "".join(answer) == expected["answer"]


@pytest.mark.needs("cc")
@pytest.mark.parametrize("folder", ARTIFACTS[6:])
def test_a_language_model_generates_in_c(folder):
    path, expected = language_model(folder)
    generate = sanitized(c_sources() / "examples/generate.c")
    printed = succeed(generate, path, len(expected["tokens"]), 0, *expected["prompt"]).stdout
    assert list(map(int, printed.split())) == expected["tokens"]


@in_both_runtimes
@pytest.mark.parametrize("folder", ARTIFACTS[:3])
def test_an_artifact_from_before_entries_is_saved_again_whole(folder, runtime, tmp_path):
    old = clmlc.load(RELEASED / folder / "float32.clmlc")
    old.save(tmp_path / "m.clmlc")
    new = clmlc.load(tmp_path / "m.clmlc", runtime)
    assert (new.entries, new.steps, new.tensors) == (["main"], old.steps, old.tensors)
    check(new, folder)


@in_both_runtimes
@pytest.mark.parametrize("folder", ARTIFACTS[3:])
def test_entries_state_and_attachments(folder, runtime):
    module = clmlc.load(RELEASED / folder / "entries.clmlc", runtime)
    assert module.attachments == {"labels": b"cat\ndog"}
    inputs, outputs = (
        dict(np.load(RELEASED / folder / f"stream_{n}puts.npz")) for n in ("in", "out")
    )
    for turn in range(3):
        frame, expected = ({n: x[turn] for n, x in side.items()} for side in (inputs, outputs))
        assert_same(module.entry("cell").run(frame), expected, TIGHT["float32"])
        check(module, folder)


@pytest.mark.needs("cc")
@in_both_runtimes
@pytest.mark.parametrize("folder", ARTIFACTS)
def test_an_artifact_runs_on_clml(folder, runtime, monkeypatch):
    monkeypatch.setenv("CLMLC_CLML", "simulator")
    module = clmlc.load(RELEASED / folder / "clml.clmlc", runtime)
    assert check(module, folder) == {"clml", "opencl"}


@in_both_runtimes
@pytest.mark.parametrize("folder", ARTIFACTS)
def test_an_artifact_falls_back_from_clml(folder, runtime, monkeypatch):
    monkeypatch.delenv("CLMLC_CLML", raising=False)
    with pytest.warns(clmlc.ClmlcWarning, match="CLML"):
        assert check(clmlc.load(RELEASED / folder / "clml.clmlc", runtime), folder) == {"opencl"}


@in_both_runtimes
@pytest.mark.parametrize("folder", RECORDS)
def test_a_tuning_record_still_chooses_its_schedule(folder, runtime):
    path = RELEASED / folder / "records.jsonl"
    (record,) = read_records(path)
    written = json.loads(path.read_text())
    del written["version"]
    assert {name: attrs.asdict(record)[name] for name in written} == written
    module = clmlc.compile(RELEASED / folder / "model.onnx", tuning=path, device=runtime)
    check(module, folder)
    assert module.memory_scopes[1] == record.config["input_scope"]
    assert module.steps[1].local_size[2] == record.config["split"]


@pytest.mark.parametrize("folder", RECORDS)
def test_a_record_of_a_region_still_chooses_its_cut(folder):
    folder = RELEASED / folder / "regions"
    module = clmlc.compile(folder / "model.onnx", CLML, tuning=folder / "records.jsonl")
    offloaded = [step.ops for step in module.steps if step.backend == "clml"]
    assert offloaded == [("conv2d", "add", "mean")]


@pytest.mark.parametrize("version", range(1, CALIBRATION_VERSION + 1))
def test_a_calibration_still_applies(version):
    folder = RELEASED / f"calibration-{version}"
    module = clmlc.compile(folder / "model.onnx", calibration=folder / "phone.json")
    check(module, folder)
    assert "conv_1x1" not in [step.template for step in module.steps]
    assert min(step["estimated_ms"] for step in clmlc.inspect(module).steps) >= 5
