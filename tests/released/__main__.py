"""Writes the missing fixtures of the current format versions: `python -m tests.released`."""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx

import clmlc
import clmlc.llm
from clmlc.backends.cost.calibration_file import CALIBRATION_VERSION, Failure
from clmlc.backends.opencl.scheduling import describe, workload_of
from clmlc.backends.opencl.tuning_records import RECORD_VERSION, TuningRecord, append_records
from clmlc.compiler.kernels import partition_into_kernels
from clmlc.compiler.preparation import prepare
from clmlc.compiler.region_choice import LEFT_OUT, workload_of_region
from clmlc.graph.regions import regions_of
from clmlc.plan.artifact import FORMAT_VERSION
from clmlc.target import parse_target
from tests.support import camera, chat_models
from tests.support.calibrations import write_calibration
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.packed_layers import packed
from tests.support.streams import frames, onnxruntime_stream, recurrent
from tests.support.targets import CLML, TEXTURES
from tests.support.varying import counter, expected_sums, inputs_of_sums, sums
from tests.support.vocabularies import sentencepiece

HERE = Path(__file__).parent
SCHEDULE = {"tile_x": 3, "split": 2, "input_scope": "global.texture-weight"}
MADE_UP = {"device": "phone", "driver": "1", "microseconds": 1.5, "trials": 7}


def small_model():
    """It has weights in textures and buffers, a cooperative step, a check and a length."""
    m = Model()
    features = m.Erf(m.Relu(m.conv(m.input(1, 9, 6, 7), 9, 6)))
    pooled = m.Flatten(m.GlobalAveragePool(m.conv(features, 6, 7, size=1)))
    scores = m.Gemm(pooled, m.weight(7, 3), m.weight(3))
    boxes = m.const([[[0, 0, 2, 2], [0, 0, 2, 2], [3, 3, 4, 4]]], "float32")
    rows = m.NonMaxSuppression(boxes, m.Reshape(scores, m.ints(1, 1, 3)), m.ints(3))
    picked = m.Gather(rows, m.input(value=[2, 0]), axis=1)
    return m.proto(scores, m.ArgMax(scores, axis=1), picked), m.feeds


def write_case(folder):
    model, feeds = small_model()
    write_expected(folder, model, feeds)
    return model


def write_expected(folder, model, feeds):
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **feeds)
    np.savez(folder / "outputs.npz", **onnxruntime_outputs(model, feeds))


def write_artifacts(folder):
    model = write_case(folder)
    clmlc.compile(model).save(folder / "float32.clmlc")
    half = clmlc.compile(model, CLML, precision="float16_acc32", keep_small_regions=True)
    half.save(folder / "clml.clmlc")
    write_entries(folder, model)


def write_varying(folder):
    functions = {"sums": sums(), "count": counter(seed=True, memory=False)}
    clmlc.compile(functions).save(folder / "entries.clmlc")
    inputs = inputs_of_sums(np.random.default_rng(0), 3, 11)
    np.savez(folder / "inputs.npz", **inputs)
    np.savez(folder / "outputs.npz", **expected_sums(inputs))


def write_packed(folder):
    m = Model()
    rows = m.Gather(packed(m, (9, 45), 1, 0, "uint8 channels"), m.input(value=[8, 2]))
    model = m.proto(m.MatMul(rows, packed(m, (45, 7), 0, 1, "int4 blocks")))
    clmlc.compile(model).save(folder / "float32.clmlc")
    write_expected(folder, model, m.feeds)


def write_entries(folder, model):
    cell, feeds, state = recurrent()
    module = clmlc.compile({"small": model, "cell": cell}, state={"cell": state})
    module.save(folder / "entries.clmlc", {"labels": b"cat\ndog"})
    inputs = frames(feeds, state, 3)
    outputs = [own for own, _ in onnxruntime_stream(cell, feeds, state, inputs)]
    for name, runs in (("stream_inputs.npz", inputs), ("stream_outputs.npz", outputs)):
        np.savez(folder / name, **{key: [run[key] for run in runs] for key in runs[0]})


def write_camera(folder):
    """Its notes hold the pipeline, by which the tools prepare a photo."""
    m, frame, size = Model(), (12, 16), (4, 6)
    pipeline = clmlc.preprocess.Pipeline(frame=frame, format="yuv_420_888", warp=True, std=0.5)
    model = m.proto(m.Neg(m.input(1, 3, *size)))
    module = clmlc.compile(model, preprocess=pipeline)
    module.save(folder / "float32.clmlc")
    samples = camera.samples(np.random.default_rng(0), *frame)
    matrix = np.float32([[0.4, 0.1, -0.5], [-0.1, 0.4, 0.25]])
    np.savez(folder / "inputs.npz", **camera.planes(*samples, (20, 18, 2)), matrix=matrix[None])
    image = camera.warped(camera.colours(*samples), matrix, size).transpose(2, 0, 1)[None]
    np.savez(folder / "outputs.npz", **{module.outputs[0].name: np.float32(-image / 255 / 0.5)})


def write_language_model(folder):
    with tempfile.TemporaryDirectory() as scratch:
        source = chat_models.write_model(Path(scratch))
        clmlc.llm.load(source, context=32, precision="float32").save(folder / "float32.clmlc")
    # With this message no token is a near tie, and most are whole characters.
    message, count = "Hello user", 8
    prompt = sentencepiece().encode(message).ids
    expected = {
        "prompt": prompt,
        "tokens": chat_models.expected_tokens(prompt, count),
        "message": message,
        "answer": chat_models.expected_answer([message], count),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def write_records(folder):
    _, specs = partition_into_kernels(*prepare(write_case(folder), TEXTURES))
    spec = next(spec for spec in specs if "conv2d" in spec.group.op_names)
    choice = {"layer": describe(spec), "template": "conv", "config": SCHEDULE}
    record = TuningRecord(workload=workload_of(spec), precision="float32", **choice, **MADE_UP)
    append_records(folder / "records.jsonl", [record])


def write_region_records(folder):
    """Of a convolution, a pool and a dense layer, the record leaves out the last."""
    region = regions_of(clmlc.partition_for_clml(write_case(folder), keep_small_regions=True))[-1]
    choice = {"layer": "a CLML region of 3 ops", "template": "clml", "config": {LEFT_OUT: [2]}}
    key = workload_of_region(region, parse_target(CLML))
    record = TuningRecord(workload=key, precision="float32", **choice, **MADE_UP)
    append_records(folder / "records.jsonl", [record])


def write_calibrations(folder):
    write_case(folder)
    failure = Failure(template="conv_1x1", scope="texture", precision="float32")
    write_calibration(folder / "phone.json", {"launch": 5000.0}, failures=(failure,))


if __name__ == "__main__":
    warnings.simplefilter("error", clmlc.ClmlcWarning)
    artifacts, records = f"artifact-{FORMAT_VERSION}", f"records-{RECORD_VERSION}"
    writers = {
        artifacts: write_artifacts,
        f"{artifacts}/packed": write_packed,
        f"{artifacts}/varying": write_varying,
        f"{artifacts}/camera": write_camera,
        f"{artifacts}/language": write_language_model,
        records: write_records,
        f"{records}/regions": write_region_records,
        f"calibration-{CALIBRATION_VERSION}": write_calibrations,
    }
    for name, write in writers.items():
        if not (HERE / name).exists():
            # Elsewhere first, so that a failure leaves no folder that would count as done.
            with tempfile.TemporaryDirectory() as scratch:
                (folder := Path(scratch) / "fixture").mkdir()
                write(folder)
                shutil.move(folder, HERE / name)
            print(f"Wrote {name}")
