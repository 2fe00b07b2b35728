"""Host memory and time to compile and to load models of 200 MB to 2 GB. It runs on Linux.

python -m benchmarks.large [--sources onnx pt2] [--megabytes 200 2000] [--target opencl]

It needs three times the largest size in TMPDIR. The exit status is 1 while a goal is missed.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import clmlc
from benchmarks.large_models import SOURCES, Stack, torch_module
from benchmarks.programs import built
from clmlc.runtime.drivers import opencl_environment
from clmlc.testing import assert_close

_WIDTH, _ONE_LAYER = 4096, Stack(7904, 1, "float32")
_TOLERANCES = {"float32": 1e-5, "float16": 1e-2}
_MOST_COMPILING, _FROM_BYTES = 1.3, 1e9
"""Times the model's size, for the whole process. Python and PyTorch alone outweigh a small one."""
_MOST_LOADING = 300e6
_MOST_GROWTH = 1.5
"""Of the processor time for each byte, from the smallest model to the largest."""


class Cost(NamedTuple):
    before: float
    peak: float
    """Resident bytes."""
    wall: float
    cpu: float


def _status_bytes(name: str) -> int:
    found = re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def _measured(work: Callable[[], Any]) -> tuple[Cost, Any]:
    before, wall, cpu = _status_bytes("VmRSS"), time.perf_counter(), time.process_time()
    result = work()
    times = time.perf_counter() - wall, time.process_time() - cpu
    return Cost(before, _status_bytes("VmHWM"), *times), result


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _write(source: str, stack: Stack, path: Path) -> np.ndarray:
    if write := SOURCES[source].write:
        write(stack, path)
    return stack.answer()


def _compile(source: str, stack: Stack, path: Path, target: str) -> Cost:
    importlib.import_module(SOURCES[source].needs)
    model, inputs = (path, None) if SOURCES[source].write else torch_module(stack)
    compile, output = clmlc.compile, path.with_suffix(".clmlc")
    return _measured(lambda: compile(model, target, example_inputs=inputs).save(output))[0]


def _load(stack: Stack, path: Path) -> tuple[Cost, np.ndarray, bool]:
    """Also says whether the device's copy is in the process."""
    device = clmlc.workspace().device

    def load() -> clmlc.Module:
        module = clmlc.load(path)
        module.workspace.queue.finish()
        return module

    cost, module = _measured(load)
    result = module(stack.input())
    return cost._replace(peak=_status_bytes("VmHWM")), result, device.kind == "cpu"


def _load_in_c(program: Path, stack: Stack, path: Path) -> tuple[Cost, np.ndarray]:
    stack.input().tofile(path.with_suffix(".in"))
    command = [program, path, path.with_suffix(".in"), path.with_suffix(".out")]
    printed = subprocess.check_output(command, env={**opencl_environment(), **os.environ})
    result = np.fromfile(path.with_suffix(".out"), stack.dtype).reshape(-1, stack.width)
    return Cost(*json.loads(printed)), result


def _build_loader(folder: Path) -> Path | None:
    try:
        return built("large_load", folder)
    except clmlc.Error:
        return None


def measure(source: str, stack: Stack, target: str, loader: Path | None) -> dict[str, Cost]:
    """Prints a row. A load's `before` includes the device's copy, if that is in the process."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model{SOURCES[source].suffix}")
        expected = _in_new_process(_write, source, stack, path)
        costs = {"compiling": _in_new_process(_compile, source, stack, path, target)}
        size = (path := path.with_suffix(".clmlc")).stat().st_size
        *loaded, is_on_host = _in_new_process(_load, stack, path)
        loads = {"loading": loaded} | (
            {"loading in C": _load_in_c(loader, stack, path)} if loader else {}
        )
    for name, (cost, result) in loads.items():
        assert_close(result.astype(np.float32), expected, _TOLERANCES[stack.dtype])
        costs[name] = cost._replace(before=cost.before + size * is_on_host)
    cells = [
        source,
        stack.depth,
        *(f"{n / 1e6:.0f}" for n in (stack.nbytes, size, costs["compiling"].peak)),
    ]
    for cost in costs.values():
        cells += [f"{(cost.peak - cost.before) / 1e6:.0f}", f"{cost.wall:.1f} ({cost.cpu:.1f})"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return costs


def missed_goals(source: str, costs: dict[Stack, dict[str, Cost]]) -> Iterator[str]:
    for stack, own in costs.items():
        where, compiling = f"{source}, {stack.nbytes / 1e6:.0f} MB", own["compiling"]
        taken = compiling.peak - (0 if SOURCES[source].write else stack.nbytes)
        if stack.nbytes >= _FROM_BYTES and taken > _MOST_COMPILING * stack.nbytes:
            yield f"{where}: compiling takes {taken / stack.nbytes:.2f} times its size"
        for name, cost in own.items():
            if name != "compiling" and cost.peak - cost.before > _MOST_LOADING:
                yield f"{where}: {name} takes {(cost.peak - cost.before) / 1e6:.0f} MB"
    small, large = min(costs), max(costs)
    for name in costs[small]:
        growth = costs[large][name].cpu / costs[small][name].cpu * small.nbytes / large.nbytes
        if growth > _MOST_GROWTH:
            yield f"{source}: {name} takes {growth:.1f} times as long for each byte of the largest"


def main() -> None:
    installed = [name for name, source in SOURCES.items() if importlib.util.find_spec(source.needs)]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sources", nargs="+", choices=list(SOURCES), default=installed)
    parser.add_argument("--megabytes", nargs="+", type=int, default=[200, 1000, 2000])
    parser.add_argument("--target", default="opencl -device=adreno")
    arguments, missed = parser.parse_args(), list[str]()
    print(f"Device: {clmlc.workspace().device}. Memory is in MB; seconds are wall (processor).")
    print(
        "| source | layers | model | file | compiling: peak | added | s "
        "| loading: added | s | loading in C: added | s |"
    )
    with tempfile.TemporaryDirectory() as folder:
        loader = _build_loader(Path(folder))
        missed += missed_goals(
            "onnx", {_ONE_LAYER: measure("onnx", _ONE_LAYER, arguments.target, loader)}
        )
        for source in arguments.sources:
            layer = Stack(_WIDTH, 1, SOURCES[source].dtype)
            depths = (max(round(size * 1e6 / layer.nbytes), 1) for size in arguments.megabytes)
            stacks = [layer._replace(depth=depth) for depth in depths]
            missed += missed_goals(
                source, {s: measure(source, s, arguments.target, loader) for s in stacks}
            )
    print("\n".join(f"Missed: {goal}." for goal in missed) or "Every goal is met.")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
