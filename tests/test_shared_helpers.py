"""What test files share is in tests/support/."""

import ast

import pytest

from tests.support.paths import ROOT


def imported_test_files(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = "tests." * bool(node.level) + (node.module or "")
            names += [f"{package}.{alias.name}" for alias in node.names]
    return [name for name in names if name.startswith("tests.") and ".test_" in name]


def test_nothing_imports_a_test_file():
    paths = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    assert ROOT / "tests" / "conftest.py" in paths
    found = {path: imported_test_files(path.read_bytes()) for path in paths}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from tests.ops.test_sparse import matrix",
        "from tests.ops import test_sparse",
        "import tests.test_target",
        "from . import test_sparse",
        "def f():\n    from ..test_target import parse",
    ],
)
def test_each_way_to_import_one_is_found(source):
    assert imported_test_files(source)
