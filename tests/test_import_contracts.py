"""The contracts in pyproject.toml, which `lint-imports` checks, notice each kind of breach."""

import re
import shutil

import pytest

from tests.support.paths import ROOT
from tests.support.processes import run_python

pytest.importorskip("importlinter")

LATE = "def late():\n    {}"
FOR_TYPES = "if TYPE_CHECKING:\n    {}"
# A file, the line that it gains, and what the report then says.
BREACHES = [
    ("expr/core.py", LATE.format("import clmlc.expr.index"), "clmlc.expr.core, clmlc.expr.index"),
    ("graph/types.py", FOR_TYPES.format("import clmlc.graph.core"), "No cycles .* in clmlc.graph"),
    ("ir/image.py", "from clmlc.ir import var", "each other: clmlc.ir, clmlc.ir.image"),
    (
        "ops/matmul.py",
        "from clmlc.graph.elementwise_formulas import FORMULAS\nFORMULAS.update()",
        "fills FORM",
    ),
    ("ops/einsum.py", "from clmlc.graph import core\ncore.HOOK = print", "einsum fills core"),
    ("cli/demo.py", "import clmlc", "clmlc.cli.demo imports clmlc's __init__"),
    ("ir/values.py", "import clmlc.runtime.inputs", "clmlc.ir is not allowed to import clmlc.runt"),
    ("target.py", LATE.format("import clmlc.runtime.forks"), "clmlc.target is not allowed"),
    ("runtime/remote/links.py", "import clmlc.runtime.local.devices", "remote is not allowed"),
    ("runtime/cache.py", "import pyopencl", "clmlc.runtime.cache -> pyopencl"),
]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    tree = tmp_path_factory.mktemp("layers")
    shutil.copytree(ROOT / "clmlc", tree / "clmlc")
    shutil.copy(ROOT / "pyproject.toml", tree)
    for file, line, _ in BREACHES:
        with (tree / "clmlc" / file).open("a") as stream:
            stream.write(f"{line}\n")
    program = "from importlinter.cli import lint_imports_command as lint; lint(['--no-cache'])"
    result = run_python("-c", program, cwd=tree, PYTHONPATH=ROOT, COLUMNS=1000)
    assert result.returncode == 1
    return result.stdout


@pytest.mark.parametrize("expected", [expected for _, _, expected in BREACHES])
def test_a_breach_is_reported(report, expected):
    assert re.search(expected, report)
