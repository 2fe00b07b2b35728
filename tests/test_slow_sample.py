"""`pytest --sample`, with which CI runs some of the slow tests."""

import re

import pytest

from tests.support.paths import ROOT
from tests.support.processes import run_python
from tests.support.sampling import draw

SUITE = """
import pytest

def test_quick(): pass

@pytest.mark.slow
@pytest.mark.parametrize("n", range(20))
def test_sweep(n): pass

@pytest.mark.slow
@pytest.mark.heavy
def test_download(): pass
"""
SWEEP = [f"test_it.py::test_sweep[{n}]" for n in range(20)]


@pytest.fixture
def run(tmp_path):
    """Runs SUITE with the project's own settings. Gives the result, and the tests that passed."""
    (tmp_path / "test_it.py").write_text(SUITE)
    words = ["-m", "pytest", "-q", "-rp", "-c", ROOT / "pyproject.toml", "--rootdir", tmp_path]
    words += ["-p", "xdist", "-p", "tests.support.sampling", "test_it.py"]
    settings = {"PYTHONPATH": ROOT, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_ADDOPTS": ""}

    def run(*options):
        result = run_python(*words, *options, cwd=tmp_path, **settings)
        return result, set(re.findall(r"^PASSED (\S+)", result.stdout, re.MULTILINE))

    return run


def test_workers_agree_on_the_sample_and_its_seed_is_printed(run):
    result, passed = run("--sample", 5, "--sample-seed", "8221a37", "-n", 2)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("--sample 5 --sample-seed 8221a37") == 1
    assert len(passed) == 5
    assert passed == draw(SWEEP, 5, "8221a37")


def test_only_slow_tests_that_are_not_heavy_are_drawn(run):
    assert run("--sample", 99)[1] == set(SWEEP)
    assert run()[1] == {"test_it.py::test_quick"}


def test_an_empty_sample_is_refused(run):
    assert "at least 1" in run("--sample", 0)[0].stderr


def test_the_seed_decides_and_the_order_does_not():
    assert draw(SWEEP, 5, "a") == draw(SWEEP[::-1], 5, "a") != draw(SWEEP, 5, "b")
    assert set().union(*(draw(SWEEP, 5, seed) for seed in range(30))) == set(SWEEP)


def test_a_long_sweep_does_not_crowd_out_a_single_test():
    names = ["single", *(f"sweep[{n}]" for n in range(100))]
    # One in 11 by weight, where an even draw would give one in 101.
    assert 10 < sum(draw(names, 1, seed) == {"single"} for seed in range(220)) < 30
