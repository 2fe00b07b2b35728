"""The Kotlin of docs/android.md compiles and runs, on the stand-ins in manual/."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import clmlc
from clmlc import ir, preprocess
from clmlc.testing import assert_close
from tests.manual.pages import blocks, read
from tests.support import camera, chat_models, jvm
from tests.support.c_programs import succeed
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.paths import ROOT

pytestmark = [jvm.needs_jdk, pytest.mark.needs("kotlinc"), pytest.mark.slow]
STAND_INS = Path(__file__).with_name("manual")


@pytest.fixture(scope="module")
def run_examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kotlin")
    for language, code in blocks(read(ROOT / "docs" / "android.md")):
        if language == "kotlin" and not re.match(r"// \S+\.gradle\.kts\n", code):
            (folder / re.match(r"// (\w+\.kt)\n", code)[1]).write_text(code)
    jvm.javac("-d", folder, *STAND_INS.rglob("*.java"))
    class_path = [jvm.classes(), jvm.programs(), folder]
    sources = [*folder.glob("*.kt"), STAND_INS / "Main.kt"]
    flags = "-Werror", "-jvm-target", "17", "-cp", os.pathsep.join(map(str, class_path))
    succeed("kotlinc", *flags, "-include-runtime", "-d", folder / "examples.jar", *sources)
    start = "--add-opens=java.base/java.io=ALL-UNNAMED", "MainKt"
    class_path.append(folder / "examples.jar")
    return lambda assets, **environment: jvm.java(
        *start, assets, class_path=class_path, PYTHON=sys.executable, **environment
    )


def classifier(folder):
    m = Model()
    pooled = m.GlobalAveragePool(m.conv(m.input(1, 3, 224, 224), 3, 7, strides=[8, 8]))
    model = m.proto(m.Flatten(pooled))
    clmlc.compile(model).save(folder / "model.clmlc")
    return model


def test_the_examples_give_the_reference_answers(run_examples, tmp_path, tmp_path_factory, rng):
    model = classifier(tmp_path)
    image = rng.uniform(0, 50, (1, 3, 224, 224)).astype(np.float32)
    classes = []
    for index, x in enumerate([image, -image]):
        x.tofile(tmp_path / f"image{index}")
        classes += [str(y.argmax()) for y in onnxruntime_outputs(model, {"x0": x}).values()]
    assert classes[0] != classes[1]

    pipeline = re.search(r'--preprocess "(.*?)"', read(ROOT / "docs" / "android.md"))[1]
    from_planes = clmlc.compile(model, preprocess=pipeline)
    from_planes.save(tmp_path / "camera.clmlc")
    planes = camera.planes(*camera.samples(rng, 480, 640), (768, 704, 2))
    for name in "yuv":
        planes[name].tofile(tmp_path / name)

    x, h = ir.var("x", (5,)), ir.var("h", (5,))
    cell = ir.Function([x, h], {"y": x + h, "h_next": ir.tanh(x + h)})
    clmlc.compile(cell, state={"h": "h_next"}).save(tmp_path / "cell.clmlc")
    frames = rng.uniform(-1, 1, (2, 5)).astype(np.float32)
    for index, frame in enumerate(frames):
        frame.tofile(tmp_path / f"x{index}")
    shutil.copy(chat_models.saved_model(tmp_path_factory.getbasetemp()), tmp_path / "chat.clmlc")

    printed = run_examples(tmp_path)

    assert printed.splitlines() == ["why not: null", *classes, "pieces until the stop: 1"]
    matrix = preprocess.frame_matrix((480, 640), 224, rotation=90, resize="crop")
    (scores,) = from_planes.run({**planes, "matrix": matrix[None]}).values()
    last = np.tanh(frames[0]) + frames[1]
    for name, expected in {"scores": scores[0], "last": last, "state": np.tanh(last)}.items():
        assert_close(np.fromfile(tmp_path / name, np.float32), expected, 1e-6, name)
    turns = ["Be brief."]
    for index, question in enumerate(["the sing", "Hello"]):
        turns += [question, chat_models.expected_answer([*turns, question], 6)]
        assert (tmp_path / f"answer{index}").read_bytes().decode() == turns[-1]


def test_without_opencl_the_app_falls_back(run_examples, tmp_path):
    classifier(tmp_path)
    printed = run_examples(tmp_path, CLMLC_OPENCL_LIBRARY="absent.so")
    asked, loaded = printed.split("Classifier: No GPU: ")
    assert "absent.so" in loaded
    assert asked == f"why not: {loaded}"
