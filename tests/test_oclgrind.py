"""Every template runs clean in Oclgrind. Each test is a process, since it needs another driver."""

import random
import sys
from pathlib import Path

import pytest
from attrs import evolve

import clmlc
from tests.fuzz import oclgrind
from tests.fuzz.checking import check
from tests.fuzz.generator import draw_case
from tests.support import BUFFERS, TEXTURES, Model, run_python
from tests.test_templates import LAYERS, SETTINGS, check_random_knobs

pytestmark = pytest.mark.needs("oclgrind")
FAULTS = {
    "Invalid read": (BUFFERS, "tensor0[", "tensor0[9999 + "),
    "Invalid write": (TEXTURES, "zero_border, ", ""),
    "data race": (BUFFERS, "barrier(CLK_LOCAL_MEM_FENCE);", ""),
    "divergence": (BUFFERS, "barrier(", "if (get_local_id(0) + get_local_id(1)) barrier("),
}


def grind(folder, *arguments):
    settings = oclgrind.environment(folder)
    root = Path(__file__).parent.parent
    return run_python("-m", "tests.test_oclgrind", *arguments, cwd=root, **settings)


def template(name, seed):
    for target, precision in SETTINGS if int(seed) else [SETTINGS[0], SETTINGS[-1]]:
        check_random_knobs(name, target, precision, [seed])


def graphs(first, last):
    for number in range(int(first), int(last)):
        check(draw_case(random.Random(f"oclgrind/{number}")))


def faulty(fault):
    target, old, new = FAULTS[fault]
    m = Model()
    plan = clmlc.compile(
        m.proto(m.GlobalAveragePool(m.conv(m.input(1, 3, 9, 9), 3, 4))), target
    )._plan

    def broken(step):
        launches = (evolve(x, source=x.source.replace(old, new)) for x in step.launches)
        return evolve(step, launches=tuple(launches))

    clmlc.Module(evolve(plan, steps=tuple(map(broken, plan.steps)))).run(m.feeds)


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


if __name__ == "__main__":
    assert_clean = oclgrind.instrument()
    try:
        {"template": template, "graphs": graphs, "faulty": faulty}[sys.argv[1]](*sys.argv[2:])
    finally:
        assert_clean()
