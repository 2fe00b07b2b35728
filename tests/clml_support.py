"""What the CLML tests share. All of them run the real shim, on the simulator."""

import pytest

import clmlc
from clmlc import ir
from clmlc.runtime.inputs import seeded_inputs
from tests.support import TEXTURES, TIGHT, Model, assert_same

CLML = f"{TEXTURES} -libs=clml"
# A silent fallback would make every comparison pass.
ON_SIMULATOR = [
    pytest.mark.usefixtures("simulator"),
    pytest.mark.filterwarnings("error::clmlc.ClmlcWarning"),
]


@pytest.fixture
def simulator(monkeypatch, tmp_path):
    """Call it with more settings. The result gives the lines that were traced since."""
    monkeypatch.setenv("CLMLC_CLML", "simulator")
    traces = []

    def pose(*settings):
        traces.append(trace := tmp_path / f"trace{len(traces)}")
        monkeypatch.setenv("CLMLC_SIMULATOR", ",".join([*settings, f"trace={trace}"]))
        return lambda *starts: [
            line for line in trace.read_text().splitlines() if line.startswith(starts or "")
        ]

    return pose


def function_of(*results):
    return ir.Function(ir.free_vars(ir.Tuple(results)), list(results))


def regions(module):
    return [step for step in module.steps if step.backend == "clml"]


def offload_and_compare(function, precision="float32", inputs=None, **options):
    module = clmlc.compile(function, CLML, precision=precision, keep_small_regions=True, **options)
    inputs = inputs or seeded_inputs(module.inputs)
    assert_same(module.run(inputs), ir.interpret(function, inputs), TIGHT[precision])
    return module


def three_regions():
    """A model and its output. The second region also reads the first, past an OpenCL op."""
    m = Model()
    first = m.Relu(m.conv(m.Tanh(m.input(1, 5, 9, 7)), 5, 6))
    second = m.Add(m.Relu(m.conv(m.conv(m.Sigmoid(first), 6, 7), 7, 6)), first)
    dilated = m.conv(second, 6, 6, dilations=[2, 2], pads=[2] * 4)
    pooled = m.MaxPool(m.conv(dilated, 6, 10), kernel_shape=[3, 2])
    return m, m.Tanh(m.conv(pooled, 10, 3))
