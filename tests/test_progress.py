"""The bars of builds and transfers, as a real terminal gets them, and the C callback of builds."""

import contextlib
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import clmlc
from clmlc import ir
from clmlc.runtime.module import internals
from tests.support.c_programs import layer, sanitized, succeed
from tests.support.paths import C_TESTS
from tests.support.processes import run_python
from tests.support.runtimes import in_both_runtimes
from tests.support.small_models import pooled_classifier
from tests.support.targets import BUFFERS

pty = pytest.importorskip("pty")
BAR = "Building OpenCL programs"
PRELUDE = """
import os, sys, threading, time, clmlc, clmlc.progress as progress
progress._QUIET_SECONDS = 0

def load(device):
    module = clmlc.load("m.clmlc", device)
    import numpy
    module(numpy.zeros(module.inputs[0].shape, "float32"))

def await_rows(count):
    while len(progress._display.rows) < count:
        time.sleep(0.01)
"""
NO_RICH = "assert 'rich' not in sys.modules"


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Saves a model in a folder with an empty cache, and gives its number of programs."""
    m, y = pooled_classifier()
    module = clmlc.compile(m.proto(y), precision="float32")
    module.save(tmp_path / "m.clmlc")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLMLC_CACHE_DIR", str(tmp_path / "cache"))
    return len({step.source for step in internals(module).plan.steps})


def on_terminal(script, stdout=""):
    """What the script draws on its stderr, without colours."""
    ours, theirs = pty.openpty()
    command, drawn = [sys.executable, "-c", PRELUDE + script], b""
    settings = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=settings) as process:
        os.close(theirs)
        with open(ours, "rb", 0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                drawn += chunk
        printed = process.stdout.read().decode()
    assert process.returncode == 0, drawn.decode()
    assert re.fullmatch(stdout, printed, re.S), printed
    return re.sub(r"\x1b\[[\d;]*m", "", drawn.decode())


def left_on_screen(drawn):
    assert drawn.rfind("\x1b[?25l") <= drawn.rfind("\x1b[?25h"), "The cursor is still hidden."
    lines, row = {}, 0
    for token in re.findall(r"\x1b\[[?\d]*\w|.", drawn, re.S):
        row += {"\n": 1, "\x1b[1A": -1}.get(token, 0)
        if token == "\x1b[2K":
            lines[row] = ""
        elif token.isprintable():
            lines[row] = lines.get(row, "") + token
    return [line for _, line in sorted(lines.items()) if line]


def counts(drawn):
    return re.findall(rf"{BAR}\D*(\d+/\d+)", drawn)


@in_both_runtimes
def test_the_bar_counts_only_what_the_cache_lacks(programs, tmp_path, device):
    script = f"load({device!r})\n"
    cold = on_terminal(script)
    assert counts(cold)[-1] == f"{programs}/{programs}"
    assert left_on_screen(cold) == []
    assert on_terminal(script + NO_RICH) == ""
    next((tmp_path / "cache" / "programs").iterdir()).write_bytes(b"damaged")
    assert counts(on_terminal(script))[-1] == "1/1"


@in_both_runtimes
def test_a_command_draws_it_below_its_spinner(programs, device):
    words = ["clmlc", "run", "m.clmlc", *(["--device", device] if device else [])]
    drawn = on_terminal(f"from clmlc.cli import main; sys.argv = {words}; main()", "Ran on.*")
    assert re.search(rf"Running *\r\n{BAR}\D*{programs}/{programs}", drawn)
    assert left_on_screen(drawn) == []


@pytest.mark.needs("cc")
def test_a_transfer_shows_its_bytes_and_rate_once(desk, tmp_path, monkeypatch):
    desk.plug()
    x = ir.var("x", (2_250_000,))
    weights = np.arange(2_250_000, dtype=np.float32)
    clmlc.compile(ir.Function([x], x + ir.const(weights)), BUFFERS).save(tmp_path / "m.clmlc")
    monkeypatch.chdir(tmp_path)
    drawn = on_terminal("load('adb')")
    amounts = re.findall(r"Sending the model\D*([\d.]+)/9.0 MB, ([\d.,]+) MB/s", drawn)
    assert amounts[-1][0] == "9.0" and amounts[-1][1] != "0.0"
    assert left_on_screen(drawn) == []
    assert on_terminal("load('adb')") == ""


def test_quick_builds_and_pipes_get_nothing(programs, monkeypatch):
    monkeypatch.setenv("CLMLC_PROGRAM_CACHE", "0")
    assert on_terminal(f"progress._QUIET_SECONDS = 1e6; load(None); {NO_RICH}") == ""
    piped = run_python("-c", f"{PRELUDE}load(None); {NO_RICH}")
    assert (piped.returncode, piped.stderr) == (0, "")


def test_workers_draw_nothing(programs):
    script = """
import multiprocessing
worker = multiprocessing.get_context("fork").Process(target=load, args=[None])
worker.start()
worker.join()
"""
    assert on_terminal(script) == ""


def test_an_applications_own_display_is_left_alone(programs):
    script = """
from rich.console import Console
with Console(stderr=True).status("Mine"):
    load(None)
"""
    assert BAR not in on_terminal(script)


def test_threads_share_the_display_with_the_tuner_and_may_fail():
    script = """
all_shown = threading.Barrier(2)
threading.excepthook = lambda failure: None

def build(total):
    with progress.BuildBar() as show:
        show(1, total)
        await_rows(3)
        all_shown.wait()
        raise RuntimeError

with progress.budget_bar(10, None) as tell:
    threads = [threading.Thread(target=build, args=[total]) for total in (5, 7)]
    for thread in threads:
        thread.start()
    print("result")
    print("warning", file=sys.stderr)
    for thread in threads:
        thread.join()
    tell(10, "Tuned")
assert sys.stderr is sys.__stderr__
"""
    drawn = on_terminal(script, stdout="result\n")
    assert re.search(rf"Starting.*\n{BAR}.*1/[57] *\r\n{BAR}.*1/[57]", drawn)
    assert [line.split()[0] for line in left_on_screen(drawn)] == ["warning", "Tuned"]


def test_a_forked_child_does_not_draw_its_parents_rows():
    script = """
with progress.spinner("Parent"):
    if not os.fork():
        os._exit(bool(progress._display.rows) or sys.stderr is not sys.__stderr__)
    assert os.wait()[1] == 0
"""
    assert left_on_screen(on_terminal(script)) == []


@pytest.mark.needs("cc")
@pytest.mark.parametrize("threads", [1, 3])
def test_an_app_hears_of_each_build(programs, threads):
    def heard(*words, **settings):
        app = sanitized(C_TESTS / "progress.c")
        driver = {"OPENCL_LAYERS": layer("fussy"), "LAYER_LOG": "log"}
        result = succeed(app, "m.clmlc", *words, CLMLC_BUILD_THREADS=threads, **driver, **settings)
        return result.stdout.split()

    assert heard("earlier", CLMLC_PROGRAM_CACHE=0) == []
    assert heard() == [f"{built}/{programs}" for built in range(programs + 1)]
    assert heard() == []


def test_packing_shows_its_bytes():
    script = """
import numpy
from clmlc import ir
from clmlc.backends.weight_store import WeightStore

packed = WeightStore.packed
WeightStore.packed = lambda *args: await_rows(1) or packed(*args)
x = ir.var("x", (500_000,))
clmlc.compile(ir.Function([x], x + ir.const(numpy.arange(500_000, dtype="f"))), precision="float32")
"""
    drawn = on_terminal(script)
    assert re.search(r"Packing the weights\D*\d/2 MB", drawn) and left_on_screen(drawn) == []
