"""`--device adb`, against a stand-in for Windows' adb, and `--device ssh://`, against sshd."""

import contextlib
import getpass
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import clmlc
from clmlc import ir
from clmlc.errors import UnreachableError
from clmlc.files import cache_directory
from clmlc.runtime.clml.build import choose_shim
from clmlc.runtime.devices import choose_device, opencl_environment
from clmlc.runtime.inputs import seeded_inputs
from clmlc.runtime.remote import building
from clmlc.runtime.remote import session as sessions
from tests.native import assert_identical, calls, layer, with_clml
from tests.support import Model, residual_block, run_cli

pytestmark = pytest.mark.needs("cc")
AWKWARD = "a b'; touch pwned; \"$(touch pwned)`touch pwned`"
# What the NDK does by default before r28. GNU's linker for aarch64 would take 64 KB.
SMALL_PAGES = "-Wl,-z,max-page-size=4096"
AS_ON_WINDOWS = (sys.executable, "-IS", str(Path(__file__).with_name("text_mode.py")))
ADB_STAND_IN = (sys.executable, "-S", str(Path(__file__).with_name("adb_stand_in.py")))


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    # Another test's process may be running it.
    draft = path.with_name(f"draft{os.getpid()}")
    draft.write_text(f"#!/bin/sh\n{body}\n")
    draft.chmod(0o755)
    draft.replace(path)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def drivers(**more):
    """What a runner that inherits nothing needs, to use the tests' own device."""
    names = ("CLMLC_DEVICE", "OCL_ICD_FILENAMES", "OCL_ICD_VENDORS")
    return {**opencl_environment(), **{n: os.environ[n] for n in names if n in os.environ}, **more}


def share_programs(cache):
    cache.mkdir(parents=True)
    (cache_directory() / "programs").mkdir(parents=True, exist_ok=True)
    (cache / "programs").symlink_to(cache_directory() / "programs")


def forget_sessions():
    for key in [key for key in sessions._sessions if not key.startswith("native")]:
        sessions._sessions.pop(key)[1].close()


@pytest.fixture(autouse=True)
def no_session_outlives_its_test():
    yield
    forget_sessions()


def heavy():
    """A model with 260 KB of weights, and its inputs."""
    m = Model()
    return m.check(m.conv(m.input(1, 64, 12, 12), 64, 112)), m.feeds


def on(device, module):
    return clmlc.Module(module._plan, device)


def tanh_module():
    x = ir.var("x", (4,))
    return clmlc.compile(ir.Function([x], ir.tanh(x)))


def check_every_byte_crosses(device):
    """Each pair of bytes, and runs of those that a text link treats specially, there and back."""
    pairs = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)
    runs = np.random.default_rng(0).choice(np.uint8(list(b"\n\r\x1a\x1bJMZ[")), 200_001)
    sent = np.concatenate([pairs, runs, np.uint8([13])])
    x = ir.var("x", sent.shape, "uint8")
    module = clmlc.compile(ir.Function([x], ir.reshape(x, (2, -1))), device=device)
    np.testing.assert_array_equal(module(sent).ravel(), sent)


class Desk:
    """Phones, the stand-in for adb, and an NDK whose clang is this machine's compiler."""

    def __init__(self, folder, monkeypatch):
        self.phones = folder / "phones"
        self.phones.mkdir()
        self._adb = folder / "bin" / "adb"
        self.use_adb(*AS_ON_WINDOWS, *ADB_STAND_IN)
        # In one place for all tests, so that the runner is built once.
        self.ndk = cache_directory() / "tests" / "sdk" / "ndk" / "27.0.2"
        clang = self.ndk / "toolchains/llvm/prebuilt/linux-x86_64/bin/clang"
        if not clang.exists():
            wanted = '[ "$1" = --target=aarch64-linux-android24 ] && shift'
            script(clang, f'{wanted} && exec cc -D__ANDROID__ {SMALL_PAGES} "$@"')
        monkeypatch.setenv("PATH", f"{folder / 'bin'}:{os.environ['PATH']}")
        monkeypatch.setenv("PHONES", str(self.phones))
        monkeypatch.setenv("ANDROID_NDK_HOME", str(self.ndk))
        for name in ("ANDROID_SERIAL", "ANDROID_HOME", "ANDROID_NDK_ROOT"):
            monkeypatch.delenv(name, raising=False)

    def use_adb(self, *command):
        script(self._adb, f'exec {shlex.join(command)} "$@"')

    def plug(self, serial="R5CT", state="device", **environment):
        phone = self.phones / serial
        if not phone.exists():
            script(phone / "bin" / "getprop", '[ "$1" = ro.product.cpu.abi ] && echo arm64-v8a')
            share_programs(phone / "tmp" / "clmlc")
        settings = drivers(**environment).items()
        (phone / "environment").write_text("\n".join(f"{k}={v}" for k, v in settings))
        (phone / "state").write_text(state)
        return phone


@pytest.fixture
def desk(tmp_path, monkeypatch):
    return Desk(tmp_path, monkeypatch)


class TestAdb:
    def test_runs_profiles_and_times(self, desk):
        desk.plug()
        module, feeds = heavy()
        remote = on("adb", module)
        assert_identical(remote.run(feeds), module.run(feeds))
        assert "adb:R5CT" in str(remote.device)
        assert [row.name for row in remote.profile(feeds)] == [step.name for step in module.steps]
        before = sessions.session("adb").sent_bytes
        assert remote.benchmark(feeds, 20).runs == 20
        assert sessions.session("adb").sent_bytes - before < 100

    def test_every_byte_survives_windows_text_mode(self, desk):
        desk.plug()
        echoed = subprocess.run(
            ["adb", "shell", "-T", "tr x '\\r'"], input=b"a\r\nbx\n\x1ac", capture_output=True
        )
        assert echoed.stdout == b"a\r\nb\r\r\n"
        check_every_byte_crosses("adb")

    def test_a_file_that_arrives_damaged_is_not_kept(self, desk):
        phone = desk.plug()
        script(phone / "bin" / "base64", 'tr a b | /usr/bin/base64 "$@"')
        with pytest.raises(UnreachableError, match="did not arrive whole"):
            choose_device("adb")
        assert not any((phone / "tmp" / "clmlc" / "bin").iterdir())

    def test_pushes_only_what_changed(self, desk):
        phone, (module, feeds) = desk.plug(), heavy()

        def sent_by_a_new_process():
            forget_sessions()
            assert_identical(on("adb", module).run(feeds), module.run(feeds))
            return sessions.session("adb").sent_bytes

        first = sent_by_a_new_process()
        assert first - sent_by_a_new_process() > 200_000
        assert (phone / "commands").read_text().count("cat >") == 1
        (piece,) = (phone / "tmp" / "clmlc" / "pieces").iterdir()
        piece.write_bytes(b"x" + piece.read_bytes()[1:])
        assert sent_by_a_new_process() == first
        # As a tuner does: another module, with the same weights and inputs.
        commands = (phone / "commands").read_text()
        on("adb", module).profile(feeds)
        assert sessions.session("adb").sent_bytes - first < feeds["x0"].nbytes
        assert (phone / "commands").read_text() == commands

    def test_old_weights_make_room(self, desk):
        pieces = desk.plug() / "tmp" / "clmlc" / "pieces"
        pieces.mkdir()
        for age in range(3):
            with open(pieces / (str(age) * 64), "wb") as sparse:
                sparse.truncate(400 << 20)
            os.utime(sparse.name, (0, 1000 - age))
        module, feeds = heavy()
        on("adb", module).run(feeds)
        assert [(pieces / (str(age) * 64)).exists() for age in range(3)] == [True, True, False]

    @pytest.mark.filterwarnings("error::clmlc.ClmlcWarning")
    def test_pushes_the_shim_that_is_named(self, desk, monkeypatch, tmp_path):
        desk.plug()
        monkeypatch.setenv("CLMLC_CLML", "simulator")
        module, feeds = with_clml()
        expected, shim = module.run(feeds), shutil.copy(choose_shim(), tmp_path / AWKWARD)
        assert_identical(on("adb", module).run(feeds), expected)
        monkeypatch.delenv("CLMLC_CLML")
        with pytest.warns(clmlc.ClmlcWarning, match="CLML is not used"):
            on("adb", module).run(feeds)
        monkeypatch.setenv("CLMLC_CLML_SHIM", str(shim))
        assert_identical(on("adb", module).run(feeds), expected)

    def test_the_plain_target_describes_the_phone(self, desk):
        desk.plug(OPENCL_LAYERS=layer(), LAYER_NAME="QUALCOMM Adreno(TM) 830")
        m, y = residual_block()
        module = m.check(y, target="opencl", device="adb")
        assert (module.device.kind, module.device.adreno_model) == ("adreno", 830)
        assert "global.texture" in module.memory_scopes

    def test_says_what_is_wrong_with_the_phones(self, desk, monkeypatch):
        def refused(device, message):
            with pytest.raises(UnreachableError, match=message):
                choose_device(device)

        refused("adb", "No phone is connected.*USB debugging")
        desk.plug("one", "unauthorized")
        refused("adb", "'one' as 'unauthorized'.*Allow USB debugging")
        desk.plug("one", "no permissions (missing udev rules?); see [a page]")
        refused("adb", "'no permissions'. Add a udev rule")
        desk.plug("one", "offline")
        desk.plug("10.0.0.2:5555")
        refused("adb", r"2 phones are connected.*adb:10.0.0.2:5555, adb:one")
        refused("adb:one", "'offline'")
        refused(f"adb:{AWKWARD}", "is not connected")
        assert choose_device("adb:10.0.0.2:5555").link == "adb:10.0.0.2:5555"
        monkeypatch.setenv("ANDROID_SERIAL", "10.0.0.2:5555")
        assert choose_device("adb").link == "adb:10.0.0.2:5555"
        monkeypatch.setenv("PATH", "")
        refused("adb:one", "adb was not found")

    def test_says_where_the_ndk_is_missing(self, desk, monkeypatch, tmp_path):
        desk.plug()
        monkeypatch.setenv("ANDROID_NDK_HOME", str(tmp_path))
        with pytest.raises(UnreachableError, match="holds no Android NDK"):
            choose_device("adb")
        monkeypatch.delenv("ANDROID_NDK_HOME")
        with pytest.raises(UnreachableError, match=r"No Android NDK.*ANDROID_NDK_HOME"):
            choose_device("adb")
        monkeypatch.setenv("ANDROID_HOME", str(desk.ndk.parent.parent))
        assert building.android_compiler("arm64-v8a")[0].startswith(str(desk.ndk))

    def test_a_phone_without_opencl_is_tried_with_the_vendor_folder_too(self, desk):
        phone = desk.plug(CLMLC_OPENCL_LIBRARY="libnothing.so")
        with pytest.raises(clmlc.DeviceError, match="No OpenCL device was found"):
            choose_device("adb")
        assert "LD_LIBRARY_PATH=/vendor/lib64" in (phone / "commands").read_text().splitlines()[-1]

    def test_a_pulled_cable_is_told_from_a_crash_and_both_are_survived(self, desk):
        phone = desk.plug(OPENCL_LAYERS=layer(), LAYER_FAULT="crash")
        module, feeds = heavy()
        remote = on("adb", module)
        remote.run(feeds)
        with pytest.raises(clmlc.DeviceError, match=r"runner died.*SIGKILL") as crash:
            on("adb", tanh_module())(np.ones(4))
        assert not isinstance(crash.value, UnreachableError)
        assert_identical(remote.run(feeds), module.run(feeds))
        (phone / "state").unlink()
        wait_until((phone / "unplugged").exists)
        with pytest.raises(UnreachableError, match="connection to adb:R5CT was lost"):
            remote.run(feeds)
        with pytest.raises(UnreachableError, match="No phone"):
            remote.run(feeds)
        desk.plug()
        assert_identical(remote.run(feeds), module.run(feeds))

    def test_a_hung_runner_ends_with_its_client(self, desk, tmp_path):
        log = tmp_path / "log"
        desk.plug(OPENCL_LAYERS=layer(), LAYER_FAULT="hang", LAYER_LOG=log)
        tanh_module().save(tmp_path / "m.clmlc")
        command = [sys.executable, "-m", "clmlc", "run", tmp_path / "m.clmlc", "--device", "adb"]
        with subprocess.Popen(command) as client:
            wait_until(lambda: client.poll() or (log.exists() and "hang" in log.read_text()))
            client.kill()
        (hang,) = calls(log, "hang")
        wait_until(lambda: not Path("/proc", hang.split()[1]).exists())
        assert calls(log, "launch") == []

    @pytest.mark.slow
    def test_tunes_and_keeps_its_records_when_the_cable_is_pulled(self, desk, tmp_path):
        log, records, m = tmp_path / "log", tmp_path / "records.jsonl", Model()
        phone = desk.plug(OPENCL_LAYERS=layer(), LAYER_LOG=log)
        onnx.save(m.proto(m.conv(m.input(1, 8, 6, 6), 8, 8)), tmp_path / "m.onnx")
        words = ["tune", tmp_path / "m.onnx", "-o", records, "--target", "opencl"]
        words += ["--device", "adb", "--seconds"]

        def candidates():
            lines = log.read_text().splitlines() if log.exists() else []
            kinds = "".join(line[0] for line in lines if line.endswith(("compile", "event")))
            return kinds.count("lc")

        command = [sys.executable, "-m", "clmlc", *words, "600"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tuner:
            try:
                wait_until(lambda: tuner.poll() is not None or candidates() >= 3)
            finally:
                (phone / "state").unlink()
            errors = tuner.communicate()[1]
        assert errors.startswith(("error: The connection to adb:R5CT was lost", "error: No phone"))
        kept = records.read_text()
        assert json.loads(kept.splitlines()[0])["microseconds"] > 0
        desk.plug()
        assert "adb:R5CT" in run_cli(*words, 1).stdout
        assert records.read_text().startswith(kept)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """An sshd of our own, and an `ssh` on the PATH that reads our own configuration."""
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    home = tmp_path / "far away"
    share_programs(home / ".cache" / "clmlc")
    settings = " ".join(f'"{k}={v}"' for k, v in drivers(HOME=home).items())
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {tmp_path}/user.pub\nPasswordAuthentication no\nSetEnv {settings}\n"
        "KbdInteractiveAuthentication no\nPermitUserRC no\n"
        # Login scripts often print.
        "ForceCommand printf 'Welcome'; eval \"$SSH_ORIGINAL_COMMAND\"\n"
    )
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "config").write_text(
        f"IdentityFile {tmp_path}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {tmp_path}/known\n"
    )
    script(tmp_path / "bin" / "ssh", f'exec {shutil.which("ssh")} -F {tmp_path}/config "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}:/usr/sbin")
    if os.getuid() == 0:
        # The package's service makes this folder, and an sshd run by root needs it.
        os.makedirs("/run/sshd", exist_ok=True)
    with subprocess.Popen([shutil.which("sshd"), "-Def", tmp_path / "sshd_config"]) as sshd:

        def is_listening():
            assert sshd.poll() is None
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return True

        try:
            wait_until(is_listening)
            sshd.address, sshd.home = f"ssh://{getpass.getuser()}@127.0.0.1:{port}", home
            yield sshd
        finally:
            sshd.terminate()


@pytest.mark.needs("ssh", "sshd", "ssh-keygen")
class TestSsh:
    def test_runs_and_names_stay_text(self, server, tmp_path, monkeypatch):
        x = ir.var(AWKWARD, (3, 5))
        module, path = clmlc.compile(ir.Function([x], ir.tanh(x))), tmp_path / f"{AWKWARD}.clmlc"
        module.save(path)
        monkeypatch.setenv("CLML_TUNING_CACHE", AWKWARD.replace("pwned", str(tmp_path / "pwned")))
        feeds = seeded_inputs(module.inputs)
        assert_identical(clmlc.load(path, server.address).run(feeds), module.run(feeds))
        (installed,) = (server.home / ".cache" / "clmlc" / "bin").iterdir()
        pushed = installed.stat().st_mtime_ns
        result = run_cli("bench", path, "--device", server.address, "--runs", 3, "--json")
        assert server.address in json.loads(result.stdout)["device"]
        assert installed.stat().st_mtime_ns == pushed
        assert not (tmp_path / "pwned").exists()

    def test_a_dropped_connection_a_refused_key_and_no_server(self, server, tmp_path):
        module, feeds = heavy()
        remote = on(server.address, module)
        assert_identical(remote.run(feeds), module.run(feeds))
        (tmp_path / "user.pub").write_text("")
        os.kill(sessions.session(server.address)._process.pid, signal.SIGTERM)
        sessions.session(server.address)._process.wait()
        with pytest.raises(UnreachableError, match="was lost"):
            remote.run(feeds)
        with pytest.raises(UnreachableError, match=r"(?s)Permission denied.*ssh-copy-id"):
            remote.run(feeds)
        server.terminate()
        server.wait()
        with pytest.raises(UnreachableError, match=r"Cannot reach.*Connection refused"):
            remote.run(feeds)

    def test_a_runner_for_another_machine_is_explained(self, server, tmp_path, monkeypatch):
        script(tmp_path / "wrong-cc", 'while [ "$1" != -o ]; do shift; done; echo "exit 126" >"$2"')
        monkeypatch.setenv("CLMLC_CROSS_CC", str(tmp_path / "wrong-cc"))
        with pytest.raises(UnreachableError, match=r"did not start.*126.*compiler suits"):
            choose_device(server.address)


@pytest.mark.parametrize(
    "address",
    ["ssh", "ssh://", "ssh://-oProxyCommand=x", "ssh://a;b", "ssh://$(a)@b", "ssh://a:99999"],
)
def test_an_odd_address_never_reaches_ssh(address, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(clmlc.OptionError, match=r"Write ssh://\[USER@\]HOST"):
        choose_device(address)


@pytest.mark.needs("aarch64-linux-gnu-gcc")
def test_finds_a_cross_compiler_or_names_the_package():
    assert building.linux_compiler("aarch64")[0].endswith(("aarch64-linux-gnu-gcc", "/cc"))
    with pytest.raises(UnreachableError, match="apt install gcc-m68k-linux-gnu"):
        building.linux_compiler("m68k")
