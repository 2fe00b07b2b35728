"""Starts Python, the command line and scripts, and waits for them."""

import os
import subprocess
import sys
import time


def run_python(*arguments, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        cwd=cwd,
        capture_output=True,
        text=True,
        check=False,
    )


def run_cli(*arguments, **options):
    return run_python("-m", "clmlc", *arguments, **options)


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
