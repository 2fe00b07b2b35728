"""Real models at several widths, and as a stream, against onnxruntime."""

import wave

import numpy as np
import onnx
import onnxruntime
import pytest

import clmlc
from clmlc.files import c_sources
from clmlc.plan import Role
from clmlc.runtime.module import artifact_of
from clmlc.testing import assert_close
from tests.support.c_programs import sanitized, succeed
from tests.support.downloads import from_wheel
from tests.support.onnx_builder import onnxruntime_outputs
from tests.support.real_onnx import LIMITS, load, printed_text
from tests.support.sweeps import HEAVY
from tests.support.targets import TEXTURES

pytestmark = HEAVY
WIDTHS = (80, 160, 320, 480, 640)
FRAMES, HOP, CONTEXT = 300, 512, 64


def sizes(module, path):
    """Of the file without its kernels' sources, and of the weights on the device."""
    module.save(path)
    artifact = artifact_of(clmlc.load(path))
    steps = [step for plan in artifact.entries.values() for step in plan.steps]
    sources = {launch.source for step in steps for launch in step.launches}
    return np.array(
        [path.stat().st_size - sum(map(len, sources)), artifact.fixed_bytes(Role.CONSTANT)]
    )


@pytest.mark.parametrize(
    ("target", "precision"),
    [(TEXTURES, "float32"), (TEXTURES, "float16_acc32"), ("opencl", "float32")],
)
def test_text_recognition_at_five_widths(target, precision, tmp_path):
    path, _ = load("rec")
    shapes = [{"x": (1, 3, 48, width)} for width in WIDTHS]
    one, five = (
        sizes(clmlc.compile(path, target, shapes=given, precision=precision), tmp_path / "m.clmlc")
        for given in (shapes[2], shapes)
    )
    print(f"{target}, {precision}: {one} bytes at one width, {five} at five: {five / one}")
    assert all(five <= 1.25 * one)
    module = clmlc.load(tmp_path / "m.clmlc")
    # What half costs this model is another test's matter.
    for width in WIDTHS if precision == "float32" else ():
        feeds = printed_text(slice(8, 38), slice(0, width * 5 // 8), (48, width))
        (expected,) = onnxruntime_outputs(onnx.load(path), feeds).values()
        assert expected.argmax(-1).any(), "The input must give the model something to read."
        assert_close(module(feeds["x"]), expected, LIMITS[precision])


@pytest.fixture(scope="module")
def speech():
    """Each frame starts with the end of the last, as Silero's own wrapper has it."""
    with wave.open(str(from_wheel("pyannote.audio==3.3.2", "sample/sample.wav"))) as file:
        file.setpos(3 * 16000)
        samples = np.frombuffer(file.readframes(FRAMES * HOP + CONTEXT), np.int16) / np.float32(
            2**15
        )
    return np.lib.stride_tricks.sliding_window_view(samples, CONTEXT + HOP)[::HOP, None]


@pytest.fixture(scope="module")
def detector(speech):
    """The module, and what onnxruntime says of each frame."""
    path = from_wheel("silero-vad==6.3", "silero_vad.onnx")
    session, state, expected = onnxruntime.InferenceSession(path), np.zeros((2, 1, 128), "f"), []
    for frame in speech:
        voice, state = session.run(None, {"input": frame, "state": state, "sr": np.array(16000)})
        expected.append(voice.item())
    assert len(expected) == FRAMES and min(expected) < 0.05 < 0.95 < max(expected)
    shapes = {"input": speech[0].shape, "state": state.shape}
    module = clmlc.compile(path, shapes=shapes, params={"sr": 16000}, state={"state": "stateN"})
    return module, expected


def test_a_voice_detector_keeps_its_state_on_the_device(speech, detector):
    module, expected = detector
    assert [tensor.name for tensor in (*module.inputs, *module.outputs)] == ["input", "output"]
    actual = [module(frame).item() for frame in speech]
    print(f"{len(module.steps)} launches, off by {np.abs(np.subtract(actual, expected)).max():.1e}")
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.needs("cc")
def test_the_same_from_c(speech, detector, tmp_path):
    module, expected = detector
    module.save(tmp_path / "vad.clmlc")
    speech.tofile(tmp_path / "frames.bin")
    program = sanitized(c_sources() / "examples/stream.c")
    printed = succeed(program, tmp_path / "vad.clmlc", tmp_path / "frames.bin").stdout
    np.testing.assert_allclose(list(map(float, printed.split())), expected, atol=1e-5)
