"""`--device adb` through a real adb, its server and two adbds, all in a network of their own."""

import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import clmlc
from clmlc.errors import UnreachableError
from clmlc.runtime.remote import building, links
from clmlc.runtime.remote import session as sessions
from clmlc.runtime.selection import choose_device
from tests.support.c_programs import call, calls, compiled, layer, succeed
from tests.support.comparing import assert_identical
from tests.support.lookups import Lookup
from tests.support.paths import C_TESTS
from tests.support.processes import script, wait_until
from tests.support.remote import (
    AS_ON_WINDOWS,
    check_entries_and_state,
    check_every_byte_crosses,
    drivers,
    forget_sessions,
    share_programs,
)
from tests.support.runtimes import on
from tests.support.small_models import heavy, tanh_module

pytestmark = pytest.mark.needs("cc", "adb", "adbd", "unshare", "nsenter", "ip", "ss")
# adbd gives a shell to whoever connects, on every interface. All of it ends with the first process.
UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child")
FIRST, SECOND = "127.0.0.1:5555", "127.0.0.1:5557"


class Network:
    """A shell inside the namespaces, which starts the daemons. `adb` is a command that enters."""

    def __init__(self, shell, folder, path):
        self._shell, self.log = shell, folder / "log"
        enter = ["nsenter", f"--target={shell.pid}", "--user", "--net", "--preserve-credentials"]
        # Neither the user's own server nor their keys or phones are touched.
        settings = [f"HOME={folder}", f"TMPDIR={folder}", "ADB_USB=0", "ADB_MDNS=0", "ADB_EMU=0"]
        client = ["env", "-i", *settings, shutil.which("adb")]
        self.adb = [*enter, *client]
        self.do("ip link set lo up")
        self.do(f"{shlex.join(client)} start-server")
        for name, serial in (("first", FIRST), ("second", SECOND)):
            adbd = shlex.quote(shutil.which("adbd", path=path))
            self.do(f"ADBD_PORT={serial.partition(':')[2]} {adbd} & {name}=$!")
            self.connect(serial)

    def do(self, command):
        self._shell.stdin.write(f"{{ {command}; }} </dev/null >&2; echo $?\n")
        self._shell.stdin.flush()
        assert self._shell.stdout.readline() == "0\n", command

    def connect(self, serial):
        wait_until(lambda: "connected to" in call(*self.adb, "connect", serial).stdout)
        succeed(*self.adb, "-s", serial, "wait-for-device")

    def shell(self, command):
        return call(*self.adb, "-s", FIRST, "shell", "-n", command)


@pytest.fixture(scope="module")
def network(tmp_path_factory, pytestconfig):
    if not shutil.which("unshare") or call(*UNSHARE, "true").returncode:
        stop = pytest.fail if pytestconfig.getoption("--all-tools") else pytest.skip
        stop("this user cannot make a network namespace")
    folder = tmp_path_factory.mktemp("network")
    script(folder / "bin" / "getprop", "echo arm64-v8a")
    path = f"{folder / 'bin'}:{os.environ['PATH']}:/usr/sbin"
    settings = drivers(
        PATH=path, OPENCL_LAYERS=layer(), LAYER_FAULT="hang", LAYER_LOG=folder / "log"
    )
    command, pipe = [compiled(C_TESTS / "no_vsock.c"), *UNSHARE, "sh"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=settings) as shell:
        yield Network(shell, folder, path)


@pytest.fixture
def phone(network, desk, tmp_path, monkeypatch):
    """The folder that stands for /data/local/tmp."""
    desk.use_adb(*network.adb)
    share_programs(tmp_path / "tmp" / "clmlc")
    monkeypatch.setattr(links, "_PHONE_FOLDER", str(tmp_path / "tmp"))
    monkeypatch.setenv("ANDROID_SERIAL", FIRST)
    return tmp_path / "tmp"


@pytest.mark.parametrize("host", [(), AS_ON_WINDOWS], ids=["linux", "windows"])
def test_runs_with_nothing_listening(network, phone, desk, host):
    desk.use_adb(*host, *network.adb)
    listeners = "ss --listening --numeric --tcp --udp --unix | sort"
    before = network.shell(listeners).stdout
    module, feeds = heavy()
    remote = on("adb", module)
    assert_identical(remote.run(feeds), module.run(feeds))
    check_every_byte_crosses("adb")
    assert ":5555" in before and network.shell(listeners).stdout == before
    runner = sessions.session("adb")
    runner.close()
    assert runner._process.returncode == 0


def test_entries_and_state_and_a_model_that_is_sent_once(phone):
    check_entries_and_state("adb")
    model = Lookup(9)
    assert model.sent() > 8 << 20
    forget_sessions()
    assert model.sent() < 2000


def test_clients_share_a_phone_and_choose_among_phones(phone, monkeypatch):
    monkeypatch.delenv("ANDROID_SERIAL")
    with pytest.raises(UnreachableError, match=f"2 phones.*adb:{FIRST}, adb:{SECOND}"):
        choose_device("adb")

    def connect(serial):
        return sessions._connect(links.open_link(f"adb:{serial}"))

    building.build_runner(building.android_compiler("arm64-v8a"))
    with ThreadPoolExecutor(3) as pool:
        runners = list(pool.map(connect, [FIRST, FIRST, SECOND]))
    assert [r.device.link for r in runners] == [f"adb:{FIRST}", f"adb:{FIRST}", f"adb:{SECOND}"]
    assert len(list((phone / "clmlc" / "bin").iterdir())) == 1
    for runner in runners:
        runner.close()


@pytest.mark.slow
def test_a_phone_that_freezes_or_is_unplugged_is_given_up_and_found_again(network, phone):
    module, feeds = heavy()
    remote = on("adb", module)
    remote.run(feeds)
    network.do("kill -STOP $first")
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CLMLC_LINK_TIMEOUT", "1")
            for message in ("runner on .* did not answer for 1 s", "did not answer in 1 s"):
                with pytest.raises(UnreachableError, match=f"{message}.*CLMLC_LINK_TIMEOUT"):
                    remote.run(feeds)
    finally:
        network.do("kill -CONT $first")
    assert_identical(remote.run(feeds), module.run(feeds))
    succeed(*network.adb, "disconnect", FIRST)
    try:
        with pytest.raises(UnreachableError, match="was lost"):
            remote.run(feeds)
    finally:
        network.connect(FIRST)
    assert_identical(remote.run(feeds), module.run(feeds))


def test_a_hung_runner_leaves_the_phone(network, phone, monkeypatch):
    remote = on("adb", tanh_module())
    assert remote.device.link == f"adb:{FIRST}"  # This loads it, with no haste.
    monkeypatch.setenv("CLMLC_WORK_TIMEOUT", "1")
    with pytest.raises(clmlc.DeviceError, match="finished nothing"):
        remote(np.ones(4))
    wait_until(lambda: "hang" in network.log.read_text())
    (hang,) = calls(network.log, "hang")
    # The orphan passes to the namespace's first process, which reaps as it waits for `sleep`.
    network.do(f"while kill -0 {hang.split()[1]}; do sleep 0.05; done")
    assert calls(network.log, "launch") == []


def test_a_push_that_is_cut_leaves_nothing(network, phone, tmp_path):
    programs, adb = phone / "clmlc" / "bin", shlex.join(network.adb)
    # The client dies once the phone has begun to write. With `exec`, adbd's hang-up reaches the
    # script, as under a shell that does not fork for its last command.
    script(
        tmp_path / "bin" / "adb",
        f"""case "$*" in *base64*) ;; *) exec {adb} "$@";; esac
        mkfifo {tmp_path}/part; {adb} "$1" "$2" "$3" "$4" exec "$5" <{tmp_path}/part &
        exec >{tmp_path}/part; head -c 20000
        until [ -n "$(ls {programs})" ]; do sleep 0.02; done; kill -KILL $!; wait; exit 1""",
    )
    with pytest.raises(UnreachableError, match="Cannot write to adb"):
        choose_device("adb")
    wait_until(lambda: not any(programs.iterdir()))
