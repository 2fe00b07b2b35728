"""Files and arrays that are fine, but not as the manual writes them."""

import io

import numpy as np
import onnx
import pytest

import clmlc
from clmlc import ir
from clmlc.testing import assert_close
from tests.support.comparing import assert_same
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.processes import run_cli
from tests.support.small_models import residual_block
from tests.support.targets import TEXTURES

NAMES = ("entrée 1:0", '*/ "x" \\ %s\n', "../出力", "file")


def with_odd_names():
    m = Model()
    x = m.input(1, 3, 4, 5)
    y = m.conv(x, 3, 5, name=NAMES[1])
    model = m.proto(m.Relu(y, name="é"), m.Neg(y, name="n"))
    renamed = {x: NAMES[0], "c0": NAMES[1], "é_0": NAMES[2], "n_0": NAMES[3]}
    graph = model.graph
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = renamed.get(value.name, value.name)
    for names in (side for node in graph.node for side in (node.input, node.output)):
        names[:] = [renamed.get(name, name) for name in names]
    return model, {NAMES[0]: m.feeds[x]}


@pytest.mark.parametrize(
    "name", ["M.ONNX", "modèle final.bin", "model", "m.tflite", "m.json", "m.clmlc"]
)
def test_the_content_decides_the_format(tmp_path, name):
    m, y = residual_block()
    (tmp_path / name).write_bytes(m.proto(y).SerializeToString())
    assert clmlc.compile(str(tmp_path / name)).steps == clmlc.compile(m.proto(y)).steps


@pytest.mark.parametrize("target", [TEXTURES, f"{TEXTURES} -libs=clml"])
def test_any_text_is_a_name(tmp_path, monkeypatch, target):
    monkeypatch.setenv("CLMLC_CLML", "simulator")
    model, feeds = with_odd_names()
    clmlc.compile(model, target, keep_small_regions=True).save(tmp_path / "é é.BIN")
    module = clmlc.load(tmp_path / "é é.BIN")
    assert_same(module.run(feeds), onnxruntime_outputs(model, feeds), 1e-5)
    assert NAMES[1] in [node for row in module.profile(feeds) for node in row.nodes]


def test_the_command_line_takes_odd_paths_names_and_arrays(tmp_path):
    model, feeds = with_odd_names()
    expected, folder = onnxruntime_outputs(model, feeds), tmp_path / "mes modèles"
    folder.mkdir()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    onnx.save(model, folder / "MODÈLE.ONNX", save_as_external_data=True, size_threshold=0)
    np.save(folder / "entrée.npy", np.asfortranarray(feeds[NAMES[0]], ">f8"))
    files = [folder / "MODÈLE.ONNX", "-i", folder / "entrée.npy", "--output", folder / "é.NPZ"]
    result = run_cli("run", *files, "--shape", f"{NAMES[0]}=1x3x4x5")
    assert (result.returncode, result.stderr) == (0, "")
    assert_same(dict(np.load(folder / "é.NPZ")), expected, 1e-5)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    x = ir.var("x", (3, 4))
    module, values = clmlc.compile(ir.Function([x], -x)), torch.arange(12.0).reshape(4, 3).T
    kinds = (values, values.double(), values.half(), values.bfloat16(), values.long())
    for given in (*kinds, values.clone().requires_grad_(), torch.nn.Parameter(values)):
        assert_close(module(given), -values.numpy(), 0)


@pytest.mark.parametrize(
    "options",
    [
        {"tuning": 3},
        {"keep_float32": 3},
        {"disabled_templates": [3]},
        {"params": [np.ones(3)]},
        {"sparse": "no"},
        {"keep_small_regions": "no"},
        {"opt_level": "3"},
    ],
    ids=str,
)
def test_an_option_of_the_wrong_type_is_refused(options):
    m, y = residual_block()
    with pytest.raises(clmlc.OptionError, match=r"must be|Give"):
        clmlc.compile(m.proto(y), **options)


def test_what_is_no_path_is_refused():
    m, y = residual_block()
    report = clmlc.inspect(model := m.proto(y))
    calls = (clmlc.load, clmlc.compile(model).save, report.save_html, report.save_kernels)
    for call in (*calls, lambda path: clmlc.tune(model, path)):
        with pytest.raises(clmlc.OptionError, match="not as BytesIO"):
            call(io.BytesIO())


def test_the_suggested_shape_can_be_pasted():
    m = Model()
    model = m.proto(m.conv(m.input(1, 3, 9, 9), 3, 2, pads=[0] * 4))
    for axis in (0, 2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"open{axis}"
    with pytest.raises(clmlc.OptionError, match="--shape x0=1,3,224,224"):
        clmlc.compile(model)
