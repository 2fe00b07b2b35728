"""Compile time, load time, launches and activation memory of the built-in networks.

python -m benchmarks.compile_time
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import clmlc
from clmlc.demo import zoo
from clmlc.plan.memory import live_bytes
from clmlc.runtime.module import internals

_LOAD = """
import sys, time, clmlc, clmlc.runtime.local.executor, clmlc.runtime.module
clmlc.workspace()
start = time.perf_counter()
clmlc.load(sys.argv[1]).workspace.queue.finish()
print(time.perf_counter() - start)
"""


def seconds_to_load(module: clmlc.Module) -> float:
    """In a new process with the device open. The first of the two loads warms the cache."""
    with tempfile.TemporaryDirectory() as folder:
        module.save(path := Path(folder, "model.clmlc"))
        command = [sys.executable, "-c", _LOAD, str(path)]
        return [float(subprocess.check_output(command)) for _ in range(2)][1]


def measure(name: str) -> str:
    model = zoo.build_model(name)
    start = time.perf_counter()
    module = clmlc.compile(model, target="opencl -device=adreno")
    seconds = time.perf_counter() - start
    live = max(live_bytes(internals(module).plan))
    arena, pool = (internals(module).plan.activation_bytes(arena) / live for arena in (True, False))
    return (
        f"| {name} | {seconds:.2f} | {seconds_to_load(module):.2f} | {len(module.steps)} "
        f"| {live / 1e6:.1f} | {arena:.2f} | {pool:.2f} |"
    )


if __name__ == "__main__":
    print(f"Device: {clmlc.workspace().device}")
    print("| model | compile, s | load, s | launches | live, MB | arena / live | pool / live |")
    for model_name in ("resnet18", "resnet50", "mobilenet_v2"):
        print(measure(model_name), flush=True)
