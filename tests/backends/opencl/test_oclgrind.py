"""Every template runs clean in Oclgrind. Each test is a process, since it needs another driver."""

import pytest

from tests.fuzz import oclgrind
from tests.support.grinding import FAULTS
from tests.support.paths import ROOT
from tests.support.processes import run_python
from tests.support.template_layers import LAYERS

pytestmark = pytest.mark.needs("oclgrind")


def grind(folder, *arguments):
    settings = oclgrind.environment(folder)
    return run_python("-m", "tests.support.grinding", *arguments, cwd=ROOT, **settings)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LAYERS)
def test_templates(tmp_path, name, seed):
    result = grind(tmp_path, "template", name, seed)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("numbers", [(0, 10), pytest.param((10, 100), marks=pytest.mark.slow)])
def test_random_graphs(tmp_path, numbers):
    result = grind(tmp_path, "graphs", *numbers)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(tmp_path, fault):
    result = grind(tmp_path, "faulty", fault)
    assert fault in result.stderr.partition("AssertionError: Oclgrind:")[2], result.stderr
