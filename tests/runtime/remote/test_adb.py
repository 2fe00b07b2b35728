"""`--device adb`, against a stand-in for Windows' adb."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import clmlc
from clmlc.errors import UnreachableError
from clmlc.runtime.clml_shim import choose_shim
from clmlc.runtime.remote import building
from clmlc.runtime.remote import session as sessions
from clmlc.runtime.selection import choose_device
from tests.support.c_programs import calls, layer
from tests.support.comparing import assert_identical
from tests.support.onnx_builder import Model
from tests.support.processes import run_cli, script, wait_until
from tests.support.remote import AWKWARD, check_every_byte_crosses, forget_sessions
from tests.support.runtimes import on
from tests.support.small_models import heavy, residual_block, tanh_module, with_clml

pytestmark = pytest.mark.needs("cc")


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
        # As a tuner does: another module, with the same weights and inputs.
        commands, before = (phone / "commands").read_text(), sessions.session("adb").sent_bytes
        on("adb", module).profile(feeds)
        assert sessions.session("adb").sent_bytes - before < feeds["x0"].nbytes
        assert (phone / "commands").read_text() == commands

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
