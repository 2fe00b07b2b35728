"""The Python runtime inside an application that has OpenCL work of its own."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

import clmlc
from clmlc import ir
from clmlc.runtime.module import internals
from tests.support.c_programs import calls, layered, save_case
from tests.support.processes import run_forked
from tests.support.small_models import pooled_classifier, residual_block

pytestmark = pytest.mark.portable
READ_WRITE = cl.mem_flags.READ_WRITE


class App:
    def __init__(self, device):
        m, self.y = residual_block()
        self.x = m.feeds["x0"]
        self.reference = m.check(self.y)
        self.context = cl.Context([device.handle])
        self.queue = cl.CommandQueue(self.context)
        self.workspace = clmlc.workspace(queue=self.queue)
        self.module = clmlc.compile(m.proto(self.y), device=self.workspace)

    def buffer(self, flags=READ_WRITE, size=None):
        return cl.Buffer(self.context, flags, size or self.x.nbytes)

    def read(self, buffer):
        array = np.empty_like(self.x)
        cl.enqueue_copy(self.queue, array, buffer)
        return array


@pytest.fixture
def app(device):
    return App(device)


def test_an_adopted_queue_is_used_and_comes_back_after_profiling(app):
    assert app.module.workspace is app.workspace is not clmlc.workspace()
    assert (app.workspace.context, app.workspace.queue) == (app.context, app.queue)
    assert app.module.profile({"x0": app.x}).milliseconds > 0
    assert app.workspace.queue == app.queue
    np.testing.assert_array_equal(app.module(app.x), app.reference(app.x))
    m, y = residual_block()
    assert m.check(y, target="opencl", device=app.workspace).workspace is app.workspace


def test_wrong_workspaces(app):
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    for options, message in [
        ({"queue": cl.CommandQueue(app.context, properties=unordered)}, "out of order"),
        ({"queue": 7}, "takes a pyopencl.CommandQueue"),
        ({"queue": app.queue, "priority": "low"}, "fixed when"),
        ({"performance": "fast"}, "Known: high, normal, low"),
    ]:
        with pytest.raises(clmlc.OptionError, match=message):
            clmlc.workspace(**options)


def test_bound_buffers_take_the_place_of_arrays(app):
    module = app.module
    for x in (app.x, -app.x):
        source, sink = app.buffer(cl.mem_flags.READ_ONLY), app.buffer(cl.mem_flags.WRITE_ONLY)
        module.bind({"x0": source}, {app.y: sink})
        cl.enqueue_copy(app.queue, source, x)
        pending = module.start({})
        np.testing.assert_array_equal(app.read(sink), app.reference(x))
        assert pending.result() == module.run({}) == {}
        assert len(module.profile({})) == len(module.steps)
    module.bind(outputs={app.y: None})
    np.testing.assert_array_equal(module(), app.reference(-app.x))
    module.bind({"x0": None})
    np.testing.assert_array_equal(module(app.x), app.reference(app.x))
    np.testing.assert_array_equal(app.read(source), -app.x)
    np.testing.assert_array_equal(app.read(sink), app.reference(-app.x))


@pytest.mark.parametrize("method", ["run", "start", "profile", "benchmark"])
def test_another_thread_may_bind_during_a_run(method):
    x, y = ir.var("x", (3,)), ir.var("y", (3,))
    module = clmlc.compile(ir.Function([x, y], x - y), "opencl")
    flags = READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    ones = cl.Buffer(module.workspace.context, flags, hostbuf=np.ones(3, np.float32))
    module.bind({"y": ones})

    class Late:
        def __array__(self, dtype=None, copy=None):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(module.bind, {"x": ones, "y": None}).result()
            return np.full(3, 5, np.float32)

    # It must not take the array for `y`, which is now the only one that it needs.
    with pytest.raises(clmlc.InputError, match="'x'"):
        getattr(module, method)({"x": Late()})
    assert module([5, 6, 7]).tolist() == [-4, -5, -6]


def test_wrong_buffers_change_nothing(app):
    good, foreign = app.buffer(), cl.Buffer(clmlc.workspace().context, READ_WRITE, app.x.nbytes)
    for inputs, outputs, message in [
        ({"x": good}, {}, "Unknown input 'x'"),
        ([good], {}, "must be a dict"),
        ({"x0": app.x}, {}, "not a buffer"),
        ({"x0": foreign}, {}, "another context"),
        ({"x0": good}, {app.y: app.buffer(size=8)}, "too small"),
        ({"x0": app.buffer(cl.mem_flags.WRITE_ONLY)}, {}, "write-only"),
        ({}, {app.y: app.buffer(cl.mem_flags.READ_ONLY)}, "read-only"),
        ({"x0": good}, {app.y: good}, "both an output"),
        ({"x0": good.get_sub_region(0, good.size)}, {app.y: good}, "both an output"),
    ]:
        with pytest.raises(clmlc.InputError, match=message):
            app.module.bind(inputs, outputs)
    np.testing.assert_array_equal(app.module(app.x), app.reference(app.x))


def test_start_returns_while_the_queue_is_held_up(app):
    app.module(app.x)
    gate, x = cl.UserEvent(app.context), app.x.copy()
    cl.enqueue_barrier(app.queue, wait_for=[gate])
    first = app.module.start({"x0": x})
    x *= -1
    second = app.module.start({"x0": x})
    were_done = first.done(), second.done()
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert were_done == (False, False)
    np.testing.assert_array_equal(second.result()[app.y], app.reference(-app.x))
    assert first.done()
    np.testing.assert_array_equal(first.result()[app.y], app.reference(app.x))


def test_start_is_profiled_like_a_run(app, monkeypatch, capsys):
    with app.workspace.timer() as timer:
        pending = app.module.start({"x0": app.x})
    assert timer.milliseconds > 0
    np.testing.assert_array_equal(pending.result()[app.y], app.reference(app.x))
    monkeypatch.setenv("CLML_PROFILING", "1")
    assert app.module.start({"x0": app.x}).done()
    assert "Device time on" in capsys.readouterr().err


@pytest.mark.parametrize("arena", ["1", "0"])
def test_peak_memory_is_what_loading_allocates(monkeypatch, arena):
    monkeypatch.setenv("CLMLC_ARENA", arena)
    m, y = pooled_classifier()
    module = clmlc.compile(m.proto(y))
    foretold = module.peak_memory
    assert internals(module).loaded is None
    memory = internals(module).executor.memory
    pairs = zip(internals(module).plan.tensors, memory.objects, strict=True)
    owners = {
        o for t, o in pairs if not (internals(module).shared.loaded.uses_arena and t.is_temporary)
    }

    def size(o):
        return o.width * o.height * o.element_size if isinstance(o, cl.Image) else o.size

    assert foretold == sum(
        map(size, [*owners, *internals(module).shared.loaded.memory._owners[:1]])
    )


def test_qualcomm_features_are_harmless_elsewhere(app, device):
    if device.kind == "adreno":
        pytest.skip("This device has them.")
    assert not app.module.record()
    np.testing.assert_array_equal(app.module(app.x), app.reference(app.x))
    assert clmlc.workspace(performance="high", priority="low").device == device
    with pytest.raises(clmlc.OptionError, match="flush_interval"):
        app.module.flush_interval = -1


ON_QUALCOMM = """
import os, sys, clmlc, numpy as np, pyopencl as cl
os.chdir(sys.argv[1])
workspace = clmlc.workspace(performance="high", priority="low")
clmlc.workspace(queue=workspace.queue, performance="normal")
module = clmlc.load("m.clmlc", workspace)
x0, y0, x1, y1 = (np.fromfile(f"{n}.bin", "f4") for n in ("in0", "out0", "in1", "out1"))
module.flush_interval = 2
assert (module(x0.reshape(module.inputs[0].shape)).ravel() == y0).all()
print(module.record())
module.flush_interval = 0
for x, y in ((x1, y1), (x0, y0)):
    module.bind({"x0": cl.Buffer(workspace.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x)})
    assert (module().ravel() == y).all()
"""


@pytest.mark.needs("cc")
@pytest.mark.parametrize("fault", ["", "refuse"])
def test_hints_flushes_and_recordings(tmp_path, fault):
    steps, log = len(save_case(tmp_path).steps), tmp_path / "log"
    result = run_forked("-c", ON_QUALCOMM, tmp_path, **layered(log, LAYER_FAULT=fault))
    assert result.stdout == f"{not fault}\n", result.stderr
    lines = calls(log, "")
    assert lines[:3] == ["performance 40C3", "priority 40CC", "performance 40C4"]
    kinds = [line.split()[0] for line in lines]
    assert (kinds.count("flush"), kinds.count("write")) == (steps // 2, 1)
    replayed = sum(int(line.split()[1]) for line in lines if line.startswith("replay"))
    assert (kinds.count("launch"), replayed) == ((3 * steps, 0) if fault else (steps, 2 * steps))
