"""The comparison of two commits notices each kind of change."""

import shutil

import onnx
import pytest

from benchmarks.compare import ROOT, compile_in, differences
from tests.support.small_models import residual_block
from tests.support.sweeps import one_in


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    m, y = residual_block()
    onnx.save(m.proto(y), path := tmp_path_factory.mktemp("compare") / "m.onnx")
    return {"block": (str(path), {})}


@pytest.fixture(scope="module")
def unchanged(cases):
    return compile_in(ROOT, cases)["block"]


@one_in(
    3,
    "old, new, sign",
    [
        ("__kernel ", "kernel ", "+kernel "),
        ("A comment's words", "Other words", ""),
        ("is a plain buffer", "is a buffer", "artifact's bytes"),
    ],
)
def test_a_change_shows_in_what_it_touches(cases, unchanged, tmp_path, old, new, sign):
    shutil.copytree(ROOT / "clmlc", tmp_path / "clmlc")
    for path in (tmp_path / "clmlc" / "backends").rglob("*.py"):
        text = path.read_text("utf-8") + "# A comment's words\n"
        path.write_text(text.replace(old, new), "utf-8")
    found = "\n".join(differences(unchanged, compile_in(tmp_path, cases)["block"]))
    assert sign in found if sign else found == ""
