"""Forks a process for each line of JSON that it reads, and answers with the exit status.

The process runs `-m MODULE` or `-c CODE` and exits as a new Python would, but is spared the second
that it takes to import ONNX. Nothing of clmlc or OpenCL is loaded before the fork.
"""

import gc
import importlib
import json
import os
import runpy
import sys

PRELOADED = ("numpy", "onnx", "networkx", "typer", "rich.console")


def serve():
    """Returns only in a forked process, with its request."""
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def become(arguments, cwd, environment, streams):
    for number, path in enumerate(streams):
        with open(path, "ab" if number else "rb") as stream:
            os.dup2(stream.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.path.insert(0, cwd)
    flag, program, *rest = arguments
    sys.argv = [flag, *rest]
    if flag == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})


if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    become(**serve())
