"""The package works once it is installed, away from the checkout."""

import json
import os
import subprocess
import venv

import onnx
import pytest

from clmlc.android_library import write_module
from clmlc.runtime.drivers import opencl_environment
from tests.support.chat_models import write_model
from tests.support.paths import ROOT
from tests.support.processes import run_python
from tests.support.small_models import residual_block


def install(tmp_path, source):
    """Returns how to run it from there."""
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        built = run_python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT)
        assert built.returncode == 0, built.stderr
        (requirement,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    installed = run_python("-m", "pip", "install", "--no-deps", "--target", site, requirement)
    assert installed.returncode == 0, installed.stderr
    m, y = residual_block()
    onnx.save(m.proto(y), tmp_path / "m.onnx")
    away = {"cwd": tmp_path, "PYTHONPATH": site}
    assert str(site) in run_python("-c", "import clmlc; print(clmlc.__file__)", **away).stdout
    command = [site / "bin" / "clmlc", "compile", "m.onnx"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)}, check=True)
    return away


@pytest.mark.needs("cc")
def test_a_wheel_has_the_c_runtime_and_the_android_library(tmp_path):
    away = install(tmp_path, "wheel")
    sources = tmp_path / "site" / "clmlc" / "c_sources"
    written = run_python("-m", "clmlc", "android-library", "from_wheel", **away)
    assert written.returncode == 0, written.stderr
    write_module(tmp_path / "from_checkout")
    subprocess.run(["diff", "-r", "from_wheel", "from_checkout"], cwd=tmp_path, check=True)
    # Otherwise the runner that the checkout built would be found in the cache.
    with open(sources / "runner" / "main.c", "a") as source:
        source.write(f"/* {tmp_path} */\n")
    outputs = [
        run_python("-m", "clmlc", "run", "m.clmlc", "--json", *device, **away).stdout
        for device in ([], ["--device", "native"])
    ]
    in_python, in_c = map(json.loads, outputs)
    assert "C runtime" in in_c["device"]
    assert in_c["outputs"] == in_python["outputs"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_and_runs_elsewhere(tmp_path, source):
    away = install(tmp_path, source)
    assert "(2, 5, 9, 7)" in run_python("-m", "clmlc", "run", "m.clmlc", **away).stdout
    assert "Egyptian cat" in run_python("-m", "clmlc", "demo", **away).stdout


@pytest.mark.slow
@pytest.mark.heavy
def test_the_llm_extra_alone_can_chat(tmp_path):
    """Beside the tests' own packages, pip chooses other versions than a user gets."""
    venv.create(tmp_path / "venv", with_pip=True)
    programs, model = tmp_path / "venv" / "bin", write_model(tmp_path / "model")
    subprocess.run([programs / "pip", "install", "-q", f"{ROOT}[llm]"], check=True)
    flags = ["--prompt", "Hello", "--max-tokens", "5", "--temperature", "0"]
    environment = opencl_environment() | os.environ
    answer = subprocess.check_output([programs / "clmlc", "chat", model, *flags], env=environment)
    assert answer.decode() == run_python("-m", "clmlc", "chat", model, *flags).stdout != "\n"
