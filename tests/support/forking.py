"""Programs that fork, for runtime/test_processes.py. Each runs in a process of its own."""

import contextlib
import gc
import importlib.util
import os
import signal
import sys
import threading
import traceback

import numpy as np
import pytest

import clmlc
from clmlc import ir

_PATIENCE_SECONDS = 120


def affine(device=None):
    x = ir.var("x", (3, 5))
    return clmlc.compile(ir.Function([x], x * x + x), device=device)


def check(module, value):
    np.testing.assert_array_equal(module(np.full((3, 5), value)), value * value + value)


def fork(work):
    """The child exits as a program does, through its finalizers and atexit handlers."""
    if child := os.fork():
        return child
    signal.alarm(_PATIENCE_SECONDS)
    try:
        work()
    except (Exception, pytest.fail.Exception):
        traceback.print_exc()
        os._exit(1)
    sys.exit()


def join(child):
    assert os.waitpid(child, 0)[1] == 0


def refused(use, words="forked .*'spawn'"):
    with pytest.raises(clmlc.DeviceError, match=words):
        use()


def child_and_parent_take_turns(device=None):
    modules = [affine(device)]
    join(fork(lambda: check(modules[0], 3)))
    check(modules[0], 1)
    name = modules[0].device.name

    def in_child():
        check(modules[0], 7)
        assert modules[0].profile({"x": np.ones((3, 5))}).milliseconds > 0
        assert modules[0].device.name == name
        join(fork(lambda: check(modules[0], 8)))
        check(modules.pop(), 7)
        gc.collect()
        check(affine(device), 9)

    for work in (in_child, modules.clear):
        join(fork(work))
        check(modules[0], 1)


def forks_while_a_thread_runs(device=None):
    module, is_over, failures = affine(device), threading.Event(), []
    check(module, 1)

    def keep_running():
        try:
            while not is_over.is_set():
                check(module, 1)
                module.profile({"x": np.ones((3, 5))})
        except BaseException as error:
            failures.append(error)

    thread = threading.Thread(target=keep_running, daemon=True)
    thread.start()
    for work in (lambda: check(module, 7), lambda: None) * 2:
        join(fork(work))
    is_over.set()
    thread.join()
    assert failures == []


def forks_while_a_thread_opens_the_device():
    module, has_begun, may_go_on = affine(), threading.Event(), threading.Event()

    class HoldsUpTheImport:
        def find_spec(self, name, *_):
            is_held = name == "clmlc.runtime.local.executor"
            return importlib.util.spec_from_loader(name, self) if is_held else None

        def create_module(self, spec):
            has_begun.set()
            may_go_on.wait()
            raise ImportError

        exec_module = None

    def run():
        with contextlib.suppress(ImportError):
            check(module, 1)

    sys.meta_path.insert(0, HoldsUpTheImport())
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    has_begun.wait()
    join(fork(lambda: refused(lambda: check(module, 7))))
    may_go_on.set()
    thread.join()
    del sys.meta_path[0]
    check(module, 1)


def what_belongs_to_the_parent_is_refused():
    import pyopencl as cl

    workspace = clmlc.workspace(performance="high")
    module, bound, feeds = affine(workspace), affine(workspace), {"x": np.ones((3, 5))}
    check(module, 1)
    bound.bind({"x": cl.Buffer(workspace.context, cl.mem_flags.READ_WRITE, 60)})
    # The child must not wait for a run that only the parent can let go.
    gate = cl.UserEvent(workspace.context)
    cl.enqueue_barrier(workspace.queue, wait_for=[gate])
    runs = [module.start(feeds)]

    def in_child():
        refused(runs[0].done)
        for use in (clmlc.workspace, workspace.timer().start, runs.pop().result, bound):
            refused(use)
        refused(lambda: module.start(feeds))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", "")
            patch.delenv("CC", raising=False)
            refused(lambda: check(module, 7), "'spawn'.*No C compiler")
        check(module, 7)

    join(fork(in_child))
    gate.set_status(cl.command_execution_status.COMPLETE)
    np.testing.assert_array_equal(*runs[0].result().values(), 2)


def a_child_does_not_keep_the_runner_alive():
    from clmlc.runtime.remote.session import session

    runner, (reader, writer) = session("native"), os.pipe()
    child = fork(lambda: os.read(reader, 1))
    runner.close()
    os.write(writer, b".")
    join(child)
    assert runner._process.returncode == 0
