import os
import shutil

import numpy as np
import pytest

# Memory that no kernel wrote reads as NaN, in every test.
os.environ["CLMLC_POISON"] = "1"
os.environ.pop("CLML_PROFILING", None)

pytest.register_assert_rewrite("tests.support")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "needs(*programs): skipped without them, or failed with --all-tools"
    )


def pytest_addoption(parser):
    parser.addoption("--all-tools", action="store_true", help="Fail where a tool is missing.")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
    wanted = [program for mark in item.iter_markers("needs") for program in mark.args]
    if missing := [program for program in wanted if not shutil.which(program, path=path)]:
        stop = pytest.fail if item.config.getoption("--all-tools") else pytest.skip
        stop(f"needs {', '.join(missing)}")


@pytest.fixture(scope="session", autouse=True)
def device():
    """Fails every test, instead of skipping it, where there is no OpenCL device."""
    from clmlc.runtime.devices import choose_device

    return choose_device()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def simulator(monkeypatch, tmp_path):
    """Stands in for CLML. Call it with more settings; the result gives the lines traced since."""
    monkeypatch.setenv("CLMLC_CLML", "simulator")
    traces = []

    def pose(*settings):
        traces.append(trace := tmp_path / f"trace{len(traces)}")
        monkeypatch.setenv("CLMLC_SIMULATOR", ",".join([*settings, f"trace={trace}"]))
        return lambda *starts: [
            line for line in trace.read_text().splitlines() if line.startswith(starts or "")
        ]

    return pose


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """Takes phones for `--device adb`."""
    from tests.support.remote import Desk, forget_sessions

    yield Desk(tmp_path, monkeypatch)
    forget_sessions()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """An sshd for `--device ssh://`."""
    from tests.support.remote import forget_sessions, ssh_server

    with ssh_server(tmp_path, monkeypatch) as sshd:
        yield sshd
    forget_sessions()
