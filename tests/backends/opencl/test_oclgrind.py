"""Every template runs clean in Oclgrind. Each test is a process, since it needs another driver."""

import itertools

import pytest

from tests.fuzz import oclgrind
from tests.support.oclgrind_cases import FAULTS
from tests.support.paths import ROOT
from tests.support.processes import run_forked
from tests.support.product_layers import STAGED
from tests.support.sweeps import HEAVY, covering, mostly_slow
from tests.support.targets import BUFFERS, TEXTURES
from tests.support.template_layers import LAYERS, SETTINGS

pytestmark = pytest.mark.needs("oclgrind")


def grind(folder, *arguments):
    settings = oclgrind.environment(folder)
    return run_forked("-m", "tests.support.oclgrind_cases", *arguments, cwd=ROOT, **settings)


@covering(("name", LAYERS), ("target, precision", [SETTINGS[0], SETTINGS[-1]]))
def test_templates(tmp_path, name, target, precision):
    result = grind(tmp_path, "template", name, target, precision, 0)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("target", "precision"), SETTINGS)
@pytest.mark.parametrize("name", LAYERS)
def test_templates_at_other_knobs(tmp_path, name, target, precision):
    result = grind(tmp_path, "template", name, target, precision, 1)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("numbers", [(0, 10), pytest.param((10, 100), marks=HEAVY)])
def test_random_graphs(tmp_path, numbers):
    result = grind(tmp_path, "graphs", *numbers)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.heavy
def test_random_layers(tmp_path):
    result = grind(tmp_path, "layers", 0, 40)
    assert result.returncode == 0, result.stderr


@mostly_slow(
    "name, target, team",
    itertools.product(["reduction", "attention"], [BUFFERS, TEXTURES], [8, 4, 64]),
    quick=[0],
)
def test_teams_and_parts(tmp_path, name, target, team):
    result = grind(tmp_path, "teams", name, target, team)
    assert result.returncode == 0, result.stdout + result.stderr


@mostly_slow(
    "case",
    [
        ("few_queries", BUFFERS, 16, 4, 2),
        ("few_queries", TEXTURES, 32, 2, 4),
        ("gated_layer", BUFFERS, 128),
        ("gated_layer", TEXTURES, 64),
    ],
    quick=[0],
)
def test_kernels_of_decoding(tmp_path, case):
    result = grind(tmp_path, *case)
    assert result.returncode == 0, result.stdout + result.stderr


@mostly_slow(
    "layer, settings",
    itertools.product(STAGED, [(BUFFERS, "float32", 2, 2), (TEXTURES, "float16", 4, 1)]),
    quick=[2],
)
def test_staged_products(tmp_path, layer, settings):
    result = grind(tmp_path, "check_staged", layer, *settings)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(tmp_path, fault):
    result = grind(tmp_path, "faulty", fault)
    assert fault in result.stderr.partition("AssertionError: Oclgrind:")[2], result.stderr
