"""Measures how a process grows over many runs or loads."""

import contextlib
import gc
import os
from pathlib import Path

import numpy as np

import clmlc
from tests.support.onnx_builder import Model
from tests.support.targets import BUFFERS


def resident_bytes():
    """Without mapped files, which the kernel may drop at any time."""
    gc.collect()
    _, resident, mapped, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - mapped) * os.sysconf("SC_PAGE_SIZE")


def growth(action, times):
    """In bytes, once caches and the driver's pools have filled."""
    for _ in range(times // 5):
        action()
    before = resident_bytes()
    for _ in range(times):
        action()
    return resident_bytes() - before


def growth_over_runs(mode, times):
    m = Model()
    module = clmlc.compile(m.proto(m.Relu(m.conv(m.input(1, 4, 8, 8), 4, 4))), BUFFERS)
    os.environ["CLML_PROFILING"] = str(int(mode == "printed"))
    run = module.profile if mode == "profiled" else module.run
    timer = module.workspace.timer() if mode == "timed" else contextlib.nullcontext()
    with open(os.devnull, "w") as sink, contextlib.redirect_stderr(sink), timer:
        return growth(lambda: run(m.feeds), times)


def growth_over_loads(path):
    feeds = {"x0": np.ones((1, 64, 8, 8), np.float32)}
    return growth(lambda: clmlc.load(path).run(feeds), 200)
