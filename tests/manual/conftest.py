import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import clmlc
from tests.support import chat_models, tflite_builder

SHAPE = (1, 3, 224, 224)


def classifier():
    weight = np.random.default_rng(0).uniform(0, 1, (8, 3, 1, 1)).astype(np.float32)
    nodes = [
        helper.make_node("Conv", ["x", "weight"], ["a"], "/head/Conv", strides=[32, 32]),
        helper.make_node("Relu", ["a"], ["b"], "/head/Relu"),
        helper.make_node("Flatten", ["b"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, SHAPE)
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, (1, 8 * 7 * 7))
    graph = helper.make_graph(nodes, "head", [x], [y], [numpy_helper.from_array(weight, "weight")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def lines():
    model = classifier()
    for port in (model.graph.input[0], model.graph.output[0]):
        for dim in port.type.tensor_type.shape.dim[1:]:
            dim.dim_param = "open"
    return model


def cell():
    x, h, y, fed = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, 8))
        for name in ("x", "h", "y", "h_next")
    )
    nodes = [
        helper.make_node("Add", ["x", "h"], ["y"]),
        helper.make_node("Tanh", ["y"], ["h_next"]),
    ]
    graph = helper.make_graph(nodes, "cell", [x, h], [y, fed])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """A folder with a small file for each one that the examples read."""
    folder = tmp_path_factory.mktemp("manual")
    for name, make in (("model", classifier), ("lines", lines), ("cell", cell)):
        onnx.save(make(), folder / f"{name}.onnx")
    clmlc.compile(folder / "model.onnx").save(folder / "model.clmlc")
    m = tflite_builder.Model(folder / "model.tflite")
    m.save(m.RELU(m.input(1, 4)))
    chat_models.write_model(folder / "chat-model")
    for name in ("in.npz", "quiet.npz", "loud.npz"):
        np.savez(folder / name, x=np.ones(SHAPE, np.float32))
    for name in ("phone.jsonl", "model.tuning.jsonl"):
        (folder / name).touch()
    for name in ("app/src/main/assets", "imagenet/val/0"):
        (folder / name).mkdir(parents=True)
    for name in ("photo.jpg", "imagenet/val/0/photo.jpg"):
        Image.new("RGB", (256, 256), "orange").save(folder / name)
    return folder


@pytest.fixture
def folder(stand_ins, tmp_path, monkeypatch):
    """Works in a copy of the stand-ins."""
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "folder"))
