import os
import shutil

import numpy as np
import pytest

# Memory that no kernel wrote reads as NaN, in every test.
os.environ["CLMLC_POISON"] = "1"
os.environ.pop("CLML_PROFILING", None)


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
def m(tmp_path):
    """A TFLite model to build."""
    from tests.tflite_support import Model

    return Model(tmp_path / "m.tflite")
