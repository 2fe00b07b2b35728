"""What the CLML tests share. All of them run the real shim, on the simulator."""

import pytest

import clmlc
from clmlc import ir
from clmlc.runtime.inputs import seeded_inputs
from tests.support.comparing import TIGHT, assert_same
from tests.support.targets import CLML

# A silent fallback would make every comparison pass.
ON_SIMULATOR = [
    pytest.mark.usefixtures("simulator"),
    pytest.mark.filterwarnings("error::clmlc.ClmlcWarning"),
]


def regions(module):
    return [step for step in module.steps if step.backend == "clml"]


def offload_and_compare(function, precision="float32", inputs=None, **options):
    module = clmlc.compile(function, CLML, precision=precision, keep_small_regions=True, **options)
    inputs = inputs or seeded_inputs(module.inputs)
    assert_same(module.run(inputs), ir.interpret(function, inputs), TIGHT[precision])
    return module
