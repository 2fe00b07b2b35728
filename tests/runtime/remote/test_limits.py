"""Each wait for a runner ends, and work that goes on is waited for."""

import shlex
import signal

import numpy as np
import pytest

import clmlc
from clmlc import ir
from clmlc.errors import UnreachableError
from clmlc.runtime.remote import limits
from clmlc.runtime.remote import session as sessions
from clmlc.runtime.remote.links import Link
from clmlc.runtime.remote.session import Command, Session
from clmlc.runtime.selection import choose_device
from tests.support.c_programs import call, compiled, layer, runner
from tests.support.processes import script
from tests.support.remote import ADB_STAND_IN
from tests.support.runtimes import on
from tests.support.small_models import tanh_module
from tests.support.sweeps import one_in

pytestmark = pytest.mark.needs("cc")
GREET = "echo 'clmlc-runner is ready'"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("CLMLC_LINK_TIMEOUT", "0.5")
    monkeypatch.setenv("CLMLC_WORK_TIMEOUT", "1")


@one_in(
    3,
    "far_side, message",
    [
        ("echo stuck >&2; cat >/dev/null", r"(?s)did not answer for 0.5 s.*LINK_TIMEOUT.*stuck"),
        ("while echo Welcome; do sleep 0.05; done", "did not answer"),
        # Killing the shell leaves the pipes open in its child.
        (f"{GREET}; sleep 20; true", "did not answer"),
        (rf"{GREET}; printf '=\011\0\0\0\0\0\0\0half'; cat >/dev/null", "did not answer"),
        (f"{GREET}; echo You have mail; cat >/dev/null", "wrote into the runner's replies"),
    ],
    ids=["no greeting", "endless banner", "no reply", "half a reply", "noise"],
)
def test_a_far_side_that_does_not_answer(impatient, far_side, message):
    with pytest.raises(UnreachableError, match=message):
        Session(Link("far", ()), ["sh", "-c", far_side])


def test_a_runner_that_stops_reading_or_does_not_exit(own_runner, monkeypatch):
    stopped = sessions.session("native")
    stopped._process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setenv("CLMLC_LINK_TIMEOUT", "0.5")
        with pytest.raises(UnreachableError, match="native did not answer"):
            stopped.request(Command.LOAD, bytes(1 << 22))
    assert stopped._process.returncode == -signal.SIGKILL
    stopped = sessions.session("native")
    stopped._process.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(sessions, "_EXIT_SECONDS", 0.5)
    stopped.close()
    assert stopped._process.wait(60) == -signal.SIGKILL


def test_a_hung_driver_is_not_a_lost_link(own_runner, monkeypatch):
    monkeypatch.setenv("OPENCL_LAYERS", str(layer()))
    monkeypatch.setenv("LAYER_FAULT", "hang")
    module = on("native", tanh_module())
    assert module.device.link == "native"  # This loads it, with no haste.
    monkeypatch.setenv("CLMLC_LINK_TIMEOUT", "2")
    monkeypatch.setenv("CLMLC_WORK_TIMEOUT", "1.5")
    # Its one kernel doubles the limit, and the runner's signs of life must bridge that.
    monkeypatch.setattr(limits, "KERNELS_PER_WORK_LIMIT", 1)
    with pytest.raises(clmlc.DeviceError, match=r"nothing in 3 s.*CLMLC_WORK_TIMEOUT") as error:
        module(np.ones(4))
    assert not isinstance(error.value, UnreachableError)


@pytest.mark.slow
def test_many_runs_may_outlast_both_limits(monkeypatch):
    x = ir.var("x", (1 << 16,))
    module, feeds = on("native", clmlc.compile(ir.Function([x], x + x))), {"x": np.ones(1 << 16)}
    runs = module.benchmark(feeds).runs
    monkeypatch.setenv("CLMLC_LINK_TIMEOUT", "2")
    monkeypatch.setenv("CLMLC_WORK_TIMEOUT", "2")
    assert module.benchmark(feeds, 4 * runs).runs == 4 * runs


@one_in(
    3,
    "stage, message",
    [
        ("devices", "could not list the phones: it did not answer in 2 s"),
        ("base64", "Cannot write to adb:R5CT: it did not answer in 2 s"),
        ("serve", "runner on adb:R5CT did not answer for 2 s"),
    ],
)
def test_an_adb_that_hangs(desk, tmp_path, monkeypatch, stage, message):
    desk.plug()
    hang = f"echo >>{tmp_path}/hangs; exec sleep 60"
    adb = f'case "$*" in *{stage}*) {hang};; esac; exec {shlex.join(ADB_STAND_IN)} "$@"'
    script(tmp_path / "bin" / "adb", adb)
    monkeypatch.setenv("CLMLC_LINK_TIMEOUT", "2")
    with pytest.raises(UnreachableError, match=message):
        choose_device("adb")
    assert (tmp_path / "hangs").read_text() == "\n"


@pytest.mark.needs("ssh", "sshd", "ssh-keygen")
def test_an_ssh_server_that_hangs(server, impatient):
    server.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(UnreachableError, match=r"did not answer in 0.5 s.*CLMLC_LINK_TIMEOUT"):
            choose_device(server.address)
    finally:
        server.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_a_runner_that_hangs_as_it_exits_ends_itself(tmp_path):
    source = tmp_path / "hang.c"
    source.write_text("int pause(void); __attribute__((destructor)) void hang(void) { pause(); }")
    preload = f"LD_PRELOAD={compiled('-shared', '-fPIC', source)}"
    assert call("sh", "-c", f': | {preload} "$0" serve', runner()).returncode == 1


@pytest.mark.parametrize("variable", ["CLMLC_LINK_TIMEOUT", "CLMLC_WORK_TIMEOUT"])
@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf"])
def test_a_limit_is_a_number_above_zero(monkeypatch, variable, text):
    native = sessions.session("native")
    monkeypatch.setenv(variable, text)
    with pytest.raises(clmlc.OptionError, match=f"{variable} is '{text}'"):
        native.request(Command.DESCRIBE)
    assert native.is_open


def test_each_way_to_start_gives_its_reason():
    commands = tuple(("sh", "-c", f"echo {reason} >&2") for reason in ("namespace", "dependency"))
    with pytest.raises(clmlc.DeviceError, match=r"(?s)namespace.*library path.*dependency"):
        sessions._connect(Link("the phone", commands))
