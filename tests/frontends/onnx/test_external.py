"""ONNX models that keep their weights in other files, laid out as a Hugging Face cache has them."""

import hashlib
import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from typer.testing import CliRunner

import clmlc
from clmlc.cli import app
from clmlc.frontends.onnx.registry import CONVERTERS
from clmlc.output_files import FileKind, protect
from clmlc.testing import assert_close
from tests.support import photos
from tests.support.onnx_builder import Model, onnxruntime_outputs


def store(tensor, folder, location):
    with (folder / location).open("ab") as stream:
        onnx.external_data_helper.set_external_data(
            tensor, location, stream.tell(), stream.write(tensor.raw_data)
        )
    tensor.ClearField("raw_data")


def as_cache(folder, link=os.symlink):
    """Moves the files of a snapshot's subfolder into `blobs`, and leaves links."""
    blobs = folder.parents[2] / "blobs"
    blobs.mkdir(exist_ok=True)
    for path in list(folder.iterdir()):
        blob = path.rename(blobs / hashlib.sha256(path.read_bytes()).hexdigest())
        link(os.path.relpath(blob, folder) if link is os.symlink else blob, path)


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "models--a--b/snapshots/0123/onnx").mkdir(parents=True)
    return path


@pytest.fixture
def saved(folder):
    """A model with weights in every place, in two files. Gives its path, inputs and outputs."""
    m = Model()

    def tensor(name=""):
        return numpy_helper.from_array(m.rng.uniform(-1, 1, 37).astype(np.float32), name)

    def branch(name):
        graph = m.branch(lambda: m.Mul(product, name))
        graph.initializer.append(tensor(name))
        return graph

    product = m.MatMul(m.Reshape(m.input(93), m.ints(3, 31)), m.weight(31, 37))
    chosen = m.If(m.input(value=True), then_branch=branch("a"), else_branch=branch("b"))
    model = m.proto(m.Shift(m.Add(chosen, m.Constant(value=tensor())), domain="own"))
    body = [
        helper.make_node("Constant", [], ["c"], value=tensor()),
        helper.make_node("Sub", ["x", "c"], ["y"]),
    ]
    model.functions.append(
        helper.make_function("own", "Shift", ["x"], ["y"], body, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("own", 1))
    expected = onnxruntime_outputs(model, m.feeds)
    for number, each in enumerate(onnx.external_data_helper._get_all_tensors(model)):
        store(each, folder, f"model.onnx_data{number % 2}")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx", m.feeds, expected


@pytest.mark.parametrize("link", [os.symlink, os.link, None])
def test_weights_in_a_cache(saved, link):
    path, feeds, expected = saved
    if link:
        as_cache(path.parent, link)
    for name, actual in clmlc.compile(path).run(feeds).items():
        assert_close(actual, expected[name], 1e-5)
    result = clmlc.verify(path, feeds)
    assert (result.ok, result.reference) == (True, "onnxruntime")


@pytest.mark.parametrize("shares_model", [False, True])
def test_weights_in_the_store_that_repositories_share(saved, tmp_path, shares_model):
    path, feeds, _ = saved
    as_cache(path.parent)
    for link in path.parent.glob("model.onnx*" if shares_model else "model.onnx_data*"):
        blob = link.resolve()
        (shelf := tmp_path / "blobs" / blob.name[:2]).mkdir(parents=True, exist_ok=True)
        blob.symlink_to(os.path.relpath(blob.rename(shelf / blob.name), blob.parent))
    with pytest.raises(clmlc.ModelError, match="leads outside"):
        clmlc.compile(path)
    (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1")
    assert clmlc.verify(path, feeds).ok


def test_a_link_to_the_model_alone(saved, tmp_path):
    path, feeds, expected = saved
    (tmp_path / "latest.onnx").symlink_to(path)
    for name, actual in clmlc.compile(tmp_path / "latest.onnx").run(feeds).items():
        assert_close(actual, expected[name], 1e-5)


def test_verify_names_a_misread_node_in_a_cache(saved, monkeypatch):
    path, feeds, _ = saved
    as_cache(path.parent)
    monkeypatch.setitem(CONVERTERS, "Add", lambda node: node[0] - node[1])
    assert clmlc.verify(path, feeds).misread_node.startswith("add")


@pytest.mark.filterwarnings("ignore::clmlc.ClmlcWarning")
def test_commands_in_a_cache(folder, tmp_path):
    path, ranks = folder / "model.onnx", photos.write_photos(tmp_path / "photos", 5)
    onnx.save(photos.classifier("n"), path, save_as_external_data=True, location="model.onnx_data")
    as_cache(folder)
    assert (
        photos.totals(ranks.values()).items() <= photos.evaluate(path, tmp_path / "photos").items()
    )
    # The shape needs no name in any of them.
    shape = ["--shape", "2,3,14,14"]
    for command in ("compile", "run", "bench --runs 1", "inspect", "profile", "tune --seconds 0.1"):
        result = CliRunner().invoke(app, [*command.split(), str(path), *shape])
        assert result.exit_code == 0, (command, result.exception)
    assert (folder / "model.clmlc").is_file()
    data = folder / "model.onnx_data"
    for output in (data, data.resolve(), path.resolve()):
        result = CliRunner().invoke(app, ["compile", str(path), *shape, "-o", str(output)])
        assert "which is an input" in str(result.exception)


def test_a_missing_file_leaves_the_other_protected(saved):
    path, *_ = saved
    path.with_name("model.onnx_data0").unlink()
    with pytest.raises(clmlc.OptionError, match="which is an input"):
        protect(path.with_name("model.onnx_data1"), FileKind.MODULE, [path])


@pytest.mark.parametrize(
    ("location", "reason"),
    [
        ("../../../secret", "leads outside"),
        ("link", "leads outside"),
        ("../../../blobs/link", "leads outside"),
        ("../../../blobs-other/secret", "leads outside"),
        ("{folder}/../../../blobs/whole", "is absolute"),
        ("absent", "no such file"),
        ("loop", "no such file"),
        ("pipe", "no such file"),
        ("nul\0", "no file's name"),
    ],
)
def test_data_outside_the_resolved_folder_is_refused(folder, location, reason):
    m, repository = Model(), folder.parents[2]
    model = m.proto(m.Add(m.input(3), m.weight(3)))
    (weight,) = model.graph.initializer
    onnx.external_data_helper.set_external_data(weight, location.format(folder=folder))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    as_cache(folder)
    (repository / "blobs-other").mkdir()
    for name in ("secret", "blobs-other/secret", "blobs/whole"):
        (repository / name).write_bytes(weight.raw_data)
    for link in (folder / "link", repository / "blobs/link"):
        link.symlink_to(repository / "secret")
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    with pytest.raises(clmlc.ModelError, match=f"{reason}.*own folder"):
        clmlc.compile(folder / "model.onnx")
