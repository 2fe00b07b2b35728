"""Starts Python, the command line and scripts, and waits for them."""

import atexit
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def _environment_with(settings):
    return {**os.environ, **{name: str(value) for name, value in settings.items()}}


def run_python(*arguments, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=_environment_with(environment),
        cwd=cwd,
        capture_output=True,
        text=True,
        check=False,
    )


@functools.cache
def _fork_server():
    command, pipe = (
        [sys.executable, "-P", Path(__file__).with_name("fork_server.py")],
        subprocess.PIPE,
    )
    server = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
    atexit.register(server.communicate)
    return server


def run_forked(*arguments, cwd=None, **environment):
    """A quicker `run_python` for `-m` and `-c`, where ONNX and NumPy may be imported already."""
    assert arguments[0] in ("-m", "-c")
    assert not any(name.startswith(("PYTHON", "LD_")) for name in environment), "Use run_python."
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as errors:
        request = {
            "arguments": list(map(str, arguments)),
            "cwd": os.path.abspath(cwd or "."),
            "environment": _environment_with(environment),
            "streams": [os.devnull, out.name, errors.name],
        }
        print(json.dumps(request), file=_fork_server().stdin, flush=True)
        status = int(_fork_server().stdout.readline())
        return subprocess.CompletedProcess(arguments, status, out.read(), errors.read())


def run_cli(*arguments, **options):
    return run_forked("-m", "clmlc", *arguments, **options)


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
