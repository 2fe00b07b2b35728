"""Compile time, launches, memory and untuned latency of the built-in networks.

python benchmarks/budgets.py
"""

import time

import clmlc
from clmlc.passes.memory import live_bytes
from clmlc.runtime.inputs import seeded_inputs
from clmlc.tools import zoo
from clmlc.tools.timing import time_calls


def measure(name: str) -> str:
    model = zoo.build_model(name)
    start = time.perf_counter()
    module = clmlc.compile(model, target="opencl -device=adreno")
    seconds = time.perf_counter() - start
    plan, inputs = module._plan, seeded_inputs(module.inputs)
    live = max(live_bytes(plan))
    arena, pool = (plan.activation_bytes(arena) / live for arena in (True, False))
    latency = time_calls(lambda: module.run(inputs)).median_ms
    return (
        f"| {name} | {seconds:.2f} | {len(module.steps)} | {live / 1e6:.1f} | {arena:.2f} "
        f"| {pool:.2f} | {latency:.2f} |"
    )


if __name__ == "__main__":
    print(f"Device: {clmlc.workspace().device}")
    print("| model | compile, s | launches | live set, MB | arena / live | pool / live | ms |")
    for model_name in ("resnet18", "resnet50", "mobilenet_v2"):
        print(measure(model_name), flush=True)
