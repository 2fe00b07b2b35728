"""Damaged and hostile files get a clear error. The other formats' tests have their own."""

import numpy as np
import onnx
import pytest
from onnx import external_data_helper

import clmlc
from tests.support.onnx_builder import Model
from tests.support.paths import ROOT
from tests.support.processes import run_python
from tests.support.small_models import residual_block
from tests.support.sweeps import HEAVY


@pytest.fixture
def model():
    m, y = residual_block()
    return m.proto(y)


@pytest.mark.parametrize(
    "seeds",
    [(0, 8), pytest.param((8, 25), marks=pytest.mark.slow), pytest.param((25, 400), marks=HEAVY)],
)
def test_damaged_models_compile_or_are_refused_in_5_seconds_and_2_gigabytes(seeds):
    result = run_python("-m", "tests.fuzz.damage", *seeds, cwd=ROOT, OPENBLAS_NUM_THREADS=1)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_truncation_is_refused(model, tmp_path):
    content = model.SerializeToString()
    # The opsets come last, and a file without them is still well formed.
    for size in [*range(0, len(content), 13), *range(len(content) - 12, len(content))]:
        (tmp_path / "m.onnx").write_bytes(content[:size])
        with pytest.raises(clmlc.ModelError):
            clmlc.compile(tmp_path / "m.onnx")


@pytest.mark.parametrize("name", [b"x0", b"c1", b"conv2", b"relu4_0"])
def test_a_name_that_is_not_text(model, name):
    damaged = onnx.load_from_string(model.SerializeToString().replace(name, b"\xff" + name[1:]))
    with pytest.raises(clmlc.ModelError, match="not UTF-8"):
        clmlc.compile(damaged)


def test_a_cycle(model):
    model.graph.node[0].input[0] = model.graph.output[0].name
    with pytest.raises(clmlc.ModelError, match=r"cycle through .*conv0"):
        clmlc.compile(model)


@pytest.mark.parametrize(
    "entries",
    [
        {"location": "../outside"},
        {"location": "inner/../../outside"},
        {"location": "{root}/outside"},
        {"location": "link"},
        {"location": "inner"},
        {"location": ""},
        {"location": "short"},
        {"location": "whole", "offset": "-4"},
        {"location": "whole", "offset": "4"},
        {"location": "whole", "offset": "x"},
        {"location": "whole", "length": str(2**62)},
    ],
    ids=str,
)
def test_external_data_must_be_whole_and_in_the_models_folder(tmp_path, entries):
    folder, content = tmp_path / "model", np.arange(3, dtype=np.float32).tobytes()
    (folder / "inner").mkdir(parents=True)
    (tmp_path / "outside").write_bytes(content)
    (folder / "whole").write_bytes(content)
    (folder / "short").write_bytes(content[:8])
    (folder / "link").symlink_to(tmp_path / "outside")

    def compile_with(entries):
        m = Model()
        model = m.proto(m.Add(m.input(3), m.weight(3)))
        (weight,) = model.graph.initializer
        weight.ClearField("raw_data")
        weight.data_location = onnx.TensorProto.EXTERNAL
        for key, value in entries.items():
            weight.external_data.add(key=key, value=value.format(root=tmp_path))
        assert external_data_helper.uses_external_data(weight)
        (folder / "m.onnx").write_bytes(model.SerializeToString())
        return clmlc.compile(folder / "m.onnx")

    assert compile_with({"location": "whole"})(np.ones(3)).tolist() == [1, 2, 3]
    with pytest.raises(clmlc.ModelError, match=r"own folder|damaged"):
        compile_with(entries)


@pytest.mark.parametrize("read", [clmlc.compile, clmlc.load])
def test_a_folder(tmp_path, read):
    with pytest.raises(clmlc.Error, match="Cannot read"):
        read(tmp_path)
