"""Remote devices on this machine: phones behind a stand-in for adb, and an sshd on loopback."""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import clmlc
from clmlc import ir
from clmlc.files import cache_directory
from clmlc.runtime.drivers import opencl_environment
from clmlc.runtime.module import internals
from clmlc.runtime.remote import session as sessions
from tests.support.onnx_builder import Model
from tests.support.processes import script, wait_until

AWKWARD = "a b'; touch pwned; \"$(touch pwned)`touch pwned`"
# What the NDK does by default before r28. GNU's linker for aarch64 would take 64 KB.
SMALL_PAGES = "-Wl,-z,max-page-size=4096"
AS_ON_WINDOWS = (sys.executable, "-IS", str(Path(__file__).with_name("text_mode.py")))
ADB_STAND_IN = (sys.executable, "-S", str(Path(__file__).with_name("adb_stand_in.py")))


def drivers(**more):
    """What a runner that inherits nothing needs, to use the tests' own device."""
    names = ("CLMLC_DEVICE", "OCL_ICD_FILENAMES", "OCL_ICD_VENDORS", "CL_CONFIG_USE_VECTORIZER")
    return {**opencl_environment(), **{n: os.environ[n] for n in names if n in os.environ}, **more}


def share_programs(cache):
    cache.mkdir(parents=True)
    (cache_directory() / "programs").mkdir(parents=True, exist_ok=True)
    (cache / "programs").symlink_to(cache_directory() / "programs")


def forget_sessions():
    for key in [key for key in sessions._sessions if not key.startswith("native")]:
        sessions._sessions.pop(key)[1].close()


def check_every_byte_crosses(device):
    """Each pair of bytes, and runs of those that a text link treats specially, there and back."""
    pairs = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)
    runs = np.random.default_rng(0).choice(np.uint8(list(b"\n\r\x1a\x1bJMZ[")), 200_001)
    sent = np.concatenate([pairs, runs, np.uint8([13])])
    x = ir.var("x", sent.shape, "uint8")
    module = clmlc.compile(ir.Function([x], ir.reshape(x, (2, -1))), device=device)
    np.testing.assert_array_equal(module(sent).ravel(), sent)


def two_functions(**options):
    """`add` takes a matrix into the state `x1`, which `read` weighs. Gives the weights too."""
    weights = np.random.default_rng(0).uniform(-1, 1, (5, 7)).astype(np.float32)
    add, read = Model(), Model()
    total = add.Add(add.MatMul(add.input(3, 5), add.const(weights)), add.input(3, 7))
    weighed = read.Mul(read.input(7), held := read.input(3, 7))
    same = read.Identity(held)
    models = {"add": add.proto(add.Relu(total), total), "read": read.proto(weighed, same)}
    state = {"add": {held: total}, "read": {held: same}}
    return clmlc.compile(models, state=state, **options), weights


def check_entries_and_state(device):
    """Each use of each entry, on one load, against NumPy."""
    module, weights = two_functions(device=device)
    add, read, random = module.entry("add"), module.entry("read"), np.random.default_rng(1)
    total = np.zeros((3, 7))
    for _ in range(3):
        x, scale = (random.uniform(-1, 1, shape).astype(np.float32) for shape in [(3, 5), 7])
        total += x @ weights
        np.testing.assert_allclose(add(x), np.maximum(total, 0), atol=2e-6)
        for entry, array in ((add, x), (read, scale)):
            rows = entry.profile({"x0": array})
            assert [row.name for row in rows] == [step.name for step in entry.steps]
            assert entry.benchmark({"x0": array}, 2).runs == 2
            assert len(internals(entry).executor.timelines([array], 2, with_events=True)) == 2
        np.testing.assert_allclose(read(scale), total * scale, atol=2e-6)
    paused = module.get_state()
    np.testing.assert_allclose(paused["x1"], total, atol=2e-6)
    module.reset()
    assert not read(scale).any()
    module.set_state(paused)
    np.testing.assert_allclose(module(x), np.maximum(total + x @ weights, 0), atol=2e-6)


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
            script(clang, f'{wanted} && exec cc -D__ANDROID__ {SMALL_PAGES} "$@" -O0')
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


@contextlib.contextmanager
def ssh_server(tmp_path, monkeypatch):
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
