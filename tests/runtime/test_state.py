"""State as users meet it, in both runtimes."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import clmlc
from clmlc import ir
from tests.support.c_programs import calls, layered
from tests.support.comparing import assert_identical, assert_same
from tests.support.forking import fork, join
from tests.support.paths import ROOT
from tests.support.processes import run_forked
from tests.support.runtimes import in_both_runtimes
from tests.support.streams import check_stream, frames, onnxruntime_stream, recurrent

MODEL, FEEDS, STATE = recurrent()
FRAMES = frames(FEEDS, STATE, 6)
FAILING = {**FRAMES[0], "x3": np.int64(4)}


def compiled(device=None, **options):
    return clmlc.compile(MODEL, state=STATE, device=device, **options)


def check_goes_on(module, done):
    expected = list(onnxruntime_stream(MODEL, FEEDS, STATE, FRAMES))
    for frame, (outputs, _) in zip(FRAMES[done:], expected[done:], strict=True):
        assert_same(module.run(frame), outputs, 1e-5)


def started(device=None, count=2):
    module = compiled(device)
    for frame in FRAMES[:count]:
        module.run(frame)
    return module


@pytest.mark.portable
@in_both_runtimes
def test_a_stream_and_another_after_a_reset(device):
    module = compiled(device)
    assert [tensor.name for tensor in module.inputs] == ["x0", "x3"]
    assert [(t.name, t.shape, t.dtype) for t in module.state] == [
        ("x1", (3, 7), "float32"),
        ("x2", (), "int64"),
    ]
    for _ in range(2):
        check_stream(module, MODEL, FEEDS, STATE, FRAMES)
        module.reset()


@pytest.mark.parametrize("precision", ["float16_acc32", "float16"])
def test_state_keeps_its_type_in_half(precision):
    check_stream(compiled(precision=precision), MODEL, FEEDS, STATE, FRAMES)


@in_both_runtimes
def test_a_stream_is_paused_and_goes_on_in_another_module(device, tmp_path):
    first = started(device)
    paused = first.get_state()
    first.run(FRAMES[5])
    first.save(tmp_path / "m.clmlc")
    second = clmlc.load(tmp_path / "m.clmlc", device)
    assert not any(array.any() for array in second.get_state().values())
    second.set_state(paused)
    check_goes_on(second, 2)


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_goes_on_from_the_same_place_on_its_own(twin):
    module = started()
    check_goes_on(twin(module), 2)
    check_goes_on(module, 2)


@in_both_runtimes
def test_timing_leaves_the_stream_where_it_was(device):
    module = started(device)
    assert module.profile(FRAMES[0]).milliseconds > 0
    assert module.benchmark(FRAMES[0], 3).runs == 3
    assert clmlc.profile(module, runs=5).steps
    with pytest.raises(clmlc.RunError):
        module.benchmark(FAILING, 3)
    check_goes_on(module, 2)


def test_a_profiled_run_is_a_run(monkeypatch):
    monkeypatch.setenv("CLML_PROFILING", "1")
    check_goes_on(compiled(), 0)


@in_both_runtimes
def test_a_failed_run_says_that_the_state_is_lost(device):
    module = started(device)
    paused = module.get_state()
    with pytest.raises(clmlc.RunError, match=r"(?s)out of range.*state.* lost"):
        module.run(FAILING)
    for use in (module.get_state, lambda: module.run(FRAMES[2]), lambda: copy.copy(module)):
        with pytest.raises(clmlc.StateError, match=r"'x1' and 1 more was lost when a run failed"):
            use()
    module.set_state({"x1": paused["x1"]})
    with pytest.raises(clmlc.StateError, match="'x2' was lost"):
        module.run(FRAMES[2])
    module.set_state(paused)
    check_goes_on(module, 2)


@in_both_runtimes
def test_what_is_refused_loses_nothing(device):
    module = started(device)
    refusals = {
        "is state": lambda: module.run({**FRAMES[0], "x1": FEEDS["x1"]}),
        "missing": lambda: module.run({}),
        "Did you mean 'x1'": lambda: module.set_state({"x11": FEEDS["x1"]}),
        "shape": lambda: module.set_state({"x2": 7, "x1": np.ones(3)}),
        "must be a dict": lambda: module.set_state([1]),
    }
    for words, use in refusals.items():
        with pytest.raises(clmlc.InputError, match=words):
            use()
    check_goes_on(module, 2)


def test_started_runs_follow_each_other():
    module = compiled()
    pending = [module.start(frame) for frame in FRAMES]
    for run, (outputs, _) in zip(
        pending, onnxruntime_stream(MODEL, FEEDS, STATE, FRAMES), strict=True
    ):
        assert_same(run.result(), outputs, 1e-5)


def test_a_failure_that_nobody_waits_for_is_not_lost():
    module = started()
    failed = module.start(FAILING)
    with pytest.raises(clmlc.StateError):
        module.start(FRAMES[0])
    module.reset()
    with pytest.raises(clmlc.RunError):
        failed.result()
    check_goes_on(module, 0)


@in_both_runtimes
def test_threads_share_one_stream_and_each_run_is_whole(device):
    x, total = ir.var("x", (5,), "int32"), ir.var("total", (5,), "int32")
    function = ir.Function([x, total], {"before": total, "after": total + x})
    module = clmlc.compile(function, state={"total": "after"}, device=device)
    with ThreadPoolExecutor(3) as pool:
        seen = list(pool.map(lambda _: module(np.ones(5)).tolist(), range(40)))
    assert sorted(seen) == [[n] * 5 for n in range(40)]


def child_loses_the_stream():
    module = started()

    def in_child():
        with pytest.raises(clmlc.StateError, match="forked"):
            module.run(FRAMES[2])
        module.reset()
        check_goes_on(module, 0)

    join(fork(in_child))
    check_goes_on(module, 2)


@pytest.mark.needs("cc")
def test_a_forked_child_is_told_that_it_has_no_state():
    done = run_forked("-c", f"import {__name__} as t; t.child_loses_the_stream()", cwd=ROOT)
    assert done.returncode == 0, done.stderr


def replays_a_stream():
    module = compiled()
    assert module.record()
    check_goes_on(module, 0)
    module.reset()
    module.set_state(started().get_state())
    check_goes_on(module, 2)


@pytest.mark.needs("cc")
def test_recordings_stay_valid(tmp_path):
    call, log = f"import {__name__} as t; t.replays_a_stream()", tmp_path / "log"
    done = run_forked("-c", call, cwd=ROOT, **layered(log))
    assert done.returncode == 0, done.stderr
    assert len(calls(log, "replay")) >= 10


@in_both_runtimes
def test_one_entry_fills_what_another_reads(device):
    x, memory = ir.var("x", (3, 5)), ir.var("memory", (5,))
    functions = {
        "write": ir.Function([x], {"sums": ir.sum(x, 0)}),
        "read": ir.Function([x, memory], x * memory),
    }
    module = clmlc.compile(functions, state={"memory": "sums"}, device=device)
    first, second = np.arange(30, dtype="f").reshape(2, 3, 5)
    assert module.entry("write").run({"x": first}) == {}
    assert_identical(module.entry("read").run({"x": second}), {"output": second * first.sum(0)})
    module.entry("read").reset()
    assert not module.entry("read")(second).any()


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"x9": STATE["x1"]}, "Unknown input in state 'x9'"),
        ({"x1": "nowhere"}, "Unknown output in state 'nowhere'"),
        ({"x0": STATE["x1"]}, r"\(3, 5\).*\(3, 7\).*must agree"),
        ({"x2": STATE["x2"], "x3": STATE["x2"]}, "feeds two states"),
        (np.zeros(3), "must be a dict"),
        (["x1"], "must be a dict"),
        ({"x1": 1}, "must be a dict"),
    ],
)
def test_bad_state_is_refused(state, words):
    with pytest.raises(clmlc.OptionError, match=words):
        clmlc.compile(MODEL, state=state)


def test_entries_must_agree_on_a_state():
    def adding(size):
        x, total = ir.var("x", (size,)), ir.var("total", (size,))
        return ir.Function([x, total], total + x)

    with pytest.raises(
        clmlc.ModelError, match=r"'a' and 'b' share the state 'total'.*\(3\).*\(4\)"
    ):
        clmlc.compile({"a": adding(3), "b": adding(4)}, state={"total": "output"})


def writer_and_reader():
    x, memory, row = ir.var("x", (4, 64)), ir.var("memory", (4, 64)), ir.var("row", (4, 64))
    first, second = map(ir.const, np.random.default_rng(0).standard_normal((2, 64, 64)))
    read = ir.nn.dense(ir.nn.relu(ir.nn.dense(row + memory, first)), second)
    return {"write": ir.Function([x], {"fed": x + x}), "read": ir.Function([row, memory], read)}


def test_state_that_nothing_would_write_is_refused():
    with pytest.raises(clmlc.OptionError, match="Nothing would write the state 'memory'"):
        clmlc.compile(writer_and_reader(), state={"read": {"memory": "fed"}})


def test_samples_of_one_entry_reach_the_next(rng):
    x, row = rng.standard_normal((2, 4, 64), "f") * np.float32([[[1e4]], [[1]]])
    options = {"state": {"memory": "fed"}, "samples": [{"x": x}, {"row": row}]}
    with pytest.warns(clmlc.ClmlcWarning, match="kept in float32"):
        module = clmlc.compile(writer_and_reader(), precision="float16_acc32", **options)
    module.run({"x": x})
    expected = ir.interpret(writer_and_reader()["read"], {"row": row, "memory": 2 * x})
    assert_same(module.run({"row": row}), expected, 2e-2)


def test_a_pipeline_feeds_an_input_and_never_a_state():
    def adding(channels):
        x, total = ir.var("x", (1, channels, 6, 5)), ir.var("total", (1, 3, 6, 5))
        function = ir.Function([total, x], total + x)
        return clmlc.compile(function, state={"total": "output"}, preprocess="scale=1")

    with pytest.raises(clmlc.OptionError, match="one input of 3 channels"):
        adding(1)
    module = adding(3)
    for _ in range(2):
        module(np.full((1, 6, 5, 3), 7, np.uint8))
    assert (module.get_state()["total"] == 14).all()
