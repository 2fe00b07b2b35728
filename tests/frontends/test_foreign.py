"""Keras's and TVM's things are named by their content. The stand-ins start as real ones do."""

import ast
import io
import tarfile
import zipfile

import pytest

import clmlc
from tests.support.commands import cli

HDF5 = b"\x89HDF\r\n\x1a\n" + bytes(900)
SAVED_MODEL = b"\x08\x01\x12\xb4\xc9\x02\n\xf0\x3a"
FROM_KERAS, FROM_SAVED = "from_keras_model", "from_saved_model"
TO_THE_SOURCE = 'clmlc.compile("model.onnx")'


def zipped(*names):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "{}")
    return stream.getvalue()


def tarred(mode, *names):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=mode) as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name))
    return stream.getvalue()


def refusal(model, tool=clmlc.compile):
    with pytest.raises(clmlc.ModelError) as caught:
        tool(model)
    for line in str(caught.value).splitlines():
        if line.startswith("  "):
            ast.parse(line.strip())
    return str(caught.value)


FILES = {
    "a Keras model in HDF5": (HDF5 + b"model_config", FROM_KERAS),
    "save_weights": (HDF5, FROM_KERAS),
    "is a Keras model,": (zipped("metadata.json", "config.json", "model.weights.h5"), FROM_KERAS),
    "SavedModel": (SAVED_MODEL, FROM_SAVED),
    "a library that TVM": (b"\x7fELF" + bytes(900) + b"__tvm_module_ctx", TO_THE_SOURCE),
    "machine code": (b"\x7fELF" + bytes(900), "compiled from"),
    "a package that TVM": (tarred("w", "mod.so", "mod.json", "mod.params"), TO_THE_SOURCE),
    "package that TVM has": (tarred("w:gz", "./lib0.o", "./devc.o"), TO_THE_SOURCE),
    "file of parameters": (bytes.fromhex("b79c04054f8de5f7") + bytes(24), TO_THE_SOURCE),
    "text of a TVM IRModule": (b'#[version = "0.0.5"]\ndef @main(', TO_THE_SOURCE),
    "the graph of a model": (b'{\n  "nodes": [{"op": "tvm_op"}]}', TO_THE_SOURCE),
}


@pytest.mark.parametrize("what", FILES)
@pytest.mark.parametrize("name", ["it's.onnx", "model.tflite"])
def test_a_file_is_named_whatever_its_suffix(tmp_path, what, name):
    content, remedy = FILES[what]
    (tmp_path / name).write_bytes(content)
    message = refusal(tmp_path / name)
    assert what in message and remedy in message


@pytest.mark.parametrize(
    ("names", "what"),
    [
        (["saved_model.pb"], FROM_SAVED),
        (["config.json", "model.weights.h5"], FROM_KERAS),
        (["mod.so", "mod.json"], "TVM has compiled"),
        (["notes.txt"], "Check the path"),
    ],
)
def test_a_folder_is_named_by_each_command(tmp_path, names, what):
    (folder := tmp_path / "model").mkdir()
    for name in names:
        (folder / name).touch()
    for command in ("compile", "run", "verify", "inspect", "tune"):
        assert what in refusal(folder, lambda path, command=command: cli(command, path))


@pytest.mark.parametrize(
    "content", [tarred("w:gz", "a.txt"), tarred("w:gz", "mod.so")[:30]], ids=["whole", "cut"]
)
def test_another_archive_is_not_taken_for_tvms(tmp_path, content):
    (tmp_path / "model.tar").write_bytes(content)
    assert "TVM" not in refusal(tmp_path / "model.tar").replace(str(tmp_path), "")


def test_an_object_is_named_by_where_its_class_is_from():
    def kind(home, name, *bases):
        return type(name, bases, {"__module__": home})

    subclassed = kind("mine", "Net", kind("keras.src.models.model", "Model"))()
    assert "This Net is a Keras model" in refusal(subclassed, clmlc.verify)
    assert FROM_SAVED in refusal(kind("tensorflow.python.module.module", "Module")())
    assert "TVM's Function" in refusal(kind("tvm.relay.function", "Function")())
    imported = kind("tvm.ir.module", "IRModule")(), {}
    assert "TVM's IRModule" in refusal(imported, clmlc.partition_for_clml)
