"""`--device ssh://`, against an sshd on loopback."""

import json
import os
import signal

import pytest

import clmlc
from clmlc import ir
from clmlc.errors import UnreachableError
from clmlc.runtime.inputs import seeded_inputs
from clmlc.runtime.remote import building
from clmlc.runtime.remote import session as sessions
from clmlc.runtime.selection import choose_device
from tests.support.comparing import assert_identical
from tests.support.processes import run_cli, script
from tests.support.remote import AWKWARD
from tests.support.runtimes import on
from tests.support.small_models import heavy

pytestmark = pytest.mark.needs("cc")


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
