"""Forks, pickles and Ctrl-C."""

import copy
import itertools
import multiprocessing
import pickle
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

import clmlc
from clmlc.runtime.module import internals
from tests.support.comparing import assert_identical
from tests.support.forking import affine, check
from tests.support.paths import ROOT
from tests.support.processes import run_forked
from tests.support.small_models import residual_block, with_clml

FEEDS = {"x": np.ones((3, 5), np.float32)}


def run_forking(call):
    strict = "import warnings; warnings.simplefilter('error', ResourceWarning)"
    result = run_forked("-c", f"{strict}; from tests.support.forking import *; {call}", cwd=ROOT)
    assert (result.returncode, "Exception ignored" in result.stderr) == (0, False), result.stderr


@pytest.mark.needs("cc")
@pytest.mark.parametrize(
    "call",
    [
        pytest.param("child_and_parent_take_turns()", marks=pytest.mark.portable),
        "child_and_parent_take_turns('native')",
        "forks_while_a_thread_runs()",
        "forks_while_a_thread_runs('native')",
        "forks_while_a_thread_opens_the_device()",
        "what_belongs_to_the_parent_is_refused()",
        "a_child_does_not_keep_the_runner_alive()",
    ],
)
def test_forks(call):
    run_forking(call)


def test_a_spawned_worker_runs_pickled_modules(tmp_path):
    m, y = residual_block()
    has_run = m.check(y, device=clmlc.workspace(performance="high"))
    has_run.save(tmp_path / "m.clmlc")
    modules = [has_run, clmlc.compile(m.proto(y)), clmlc.load(tmp_path / "m.clmlc")]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for module in modules:
            assert_identical(pool.submit(module.run, m.feeds).result(), has_run.run(m.feeds))


@pytest.mark.needs("cc")
@pytest.mark.filterwarnings("error::clmlc.ClmlcWarning")
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_a_copy_keeps_the_model_and_the_device_but_no_buffer(duplicate, monkeypatch):
    monkeypatch.setenv("CLMLC_CLML", "simulator")
    module, feeds = with_clml()
    expected = module.run(feeds)
    module.bind({"x0": cl.Buffer(module.workspace.context, 0, feeds["x0"].nbytes)})
    twin = duplicate(module)
    assert_identical(twin.run(feeds), expected)
    assert (twin.ir, twin.device) == (module.ir, module.device)
    monkeypatch.delenv("CLMLC_CLML")
    assert duplicate(affine("native")).device.link == "native"


def interrupted_everywhere(work):
    """Raises as a signal would, at each entry to a function and each return from C in turn.

    Yields while the exception, and so all its frames, are alive.
    """
    for moment in itertools.count():
        moments = itertools.count()

        def interrupt(frame, event, _, moment=moment, moments=moments):
            if event in ("call", "c_return") and next(moments) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            work()
        except KeyboardInterrupt as error:
            yield error
        else:
            sys.setprofile(None)
            if next(moments) <= moment:
                assert moment > 20
                return


def is_free(lock):
    def attempt():
        return lock.acquire(blocking=False) and not lock.release()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).result()


# Destructors and finalizers swallow an interrupt.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
class TestCtrlC:
    @pytest.mark.parametrize("use", ["profile", "run", "start"])
    def test_ends_the_profiling(self, use, monkeypatch):
        workspace = clmlc.workspace(performance="high")
        module, queue = affine(workspace), workspace.queue
        check(module, 1)
        monkeypatch.setenv("CLML_PROFILING", "1")
        # Laying a table out takes thousands of calls, none of which touches the device.
        monkeypatch.setattr("clmlc.runtime.profile.text_table", lambda *_: "")
        for value, _ in enumerate(interrupted_everywhere(lambda: getattr(module, use)(FEEDS))):
            assert (workspace.is_profiling, workspace.queue, workspace.events) == (False, queue, [])
            assert is_free(workspace.lock)
            check(module, value)

    def test_ends_only_the_timer_that_it_strikes(self):
        workspace = clmlc.workspace(performance="high")
        module, inner = affine(workspace), workspace.timer()

        def timed():
            with inner:
                check(module, 1)

        with workspace.timer() as outer:
            timed()
            for error in interrupted_everywhere(timed):
                frame = list(traceback.walk_tb(error.__traceback__))[-2][0]
                if frame.f_code is type(inner).__exit__.__code__:
                    # Python gives no way to guard the entry of __exit__.
                    inner.stop()
                assert workspace._timers == {outer}
        assert outer.milliseconds > inner.milliseconds > 0
        assert not workspace.is_profiling

    def test_a_failing_device_ends_the_timer_and_hides_no_exception(self, monkeypatch):
        workspace = clmlc.workspace(performance="high")

        def fail():
            cl.Buffer(workspace.context, 0, 0)

        timer = workspace.timer().start()
        with pytest.raises(ZeroDivisionError), workspace.timer():
            monkeypatch.setattr(workspace, "count_events", fail)
            raise ZeroDivisionError
        with pytest.raises(clmlc.DeviceError, match="failed to read a timer"):
            timer.stop()
        assert not workspace.is_profiling

    @pytest.mark.needs("cc")
    def test_keeps_a_runner_in_step(self):
        module = affine("native")
        check(module, 1)
        for value, _ in enumerate(interrupted_everywhere(lambda: module.profile(FEEDS))):
            assert is_free(internals(module).shared.loaded._session.lock)
            check(module, 1)
            check(module, value)
