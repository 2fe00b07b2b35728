"""The first answer on an empty cache, and the time of a run, against another checkout of clmlc.

python -m benchmarks.against CHECKOUT [--networks resnet18 ...]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.names import CNNS, NETWORKS, TITLES
from benchmarks.networks import inputs_of, model_file

_MOST_OF_A_FIRST_ANSWER, _MOST_OF_A_RUN = 0.5, 1.03
_PASSES = 5
_CHILD = """
import json, sys, time, numpy, onnx, clmlc
clmlc.workspace()
inputs, start = dict(numpy.load(sys.argv[2])), time.perf_counter()
module = clmlc.compile(sys.argv[1], "opencl")
compiled = time.perf_counter()
module.run(inputs)
print(json.dumps([time.perf_counter() - start, compiled - start]), flush=True)
for _ in sys.stdin:
    runs = max(int(50 / module.benchmark(inputs, 3).median_ms), 3)
    print(module.benchmark(inputs, runs).median_ms, flush=True)
"""


class Child:
    """A new process with empty caches, ours and NVIDIA's, that has given its first answer."""

    def __init__(self, checkout: Path, name: str, folder: str) -> None:
        cache = tempfile.mkdtemp(dir=folder)
        np.savez(inputs := Path(folder, f"{Path(cache).name}.npz"), **inputs_of(name))
        self._process = subprocess.Popen(
            [sys.executable, "-c", _CHILD, model_file(name), inputs],
            cwd=checkout,
            env={**os.environ, "CLMLC_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.seconds, self.compiling = json.loads(self._process.stdout.readline())

    def milliseconds(self) -> float:
        print(file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    arguments = parser.parse_args()
    if not (arguments.checkout / "clmlc").is_dir():
        parser.error(f"{arguments.checkout} is no checkout of clmlc")
    names, checkouts = arguments.networks, (arguments.checkout, Path(__file__).parents[1])
    list(map(model_file, names))
    workers = max((os.cpu_count() or 1) // 3, 1)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(workers) as pool:
        jobs = {
            n: [pool.submit(Child, checkout, n, folder) for checkout in checkouts] for n in names
        }
        pairs = {name: [job.result() for job in own] for name, own in jobs.items()}
    print(
        "| Network | First answer, s: before | Now | Of that, compiling | A run, ms: before | Now |"
    )
    slower = []
    for name, (old, new) in pairs.items():
        passes = [(old.milliseconds(), new.milliseconds()) for _ in range(_PASSES)]
        before, now = map(statistics.median, zip(*passes, strict=True))
        slower += [TITLES[name]] * (name in CNNS and now > _MOST_OF_A_RUN * before)
        seconds = f"{old.seconds:.1f} | {new.seconds:.1f} | {new.compiling:.1f}"
        print(f"| {TITLES[name]} | {seconds} | {before:.3f} | {now:.3f} |", flush=True)
    share = statistics.geometric_mean(new.seconds / old.seconds for old, new in pairs.values())
    print(f"The first answer takes {share:.2f} of the time, in the geometric mean.")
    if share > _MOST_OF_A_FIRST_ANSWER or slower:
        sys.exit(f"The goal is {_MOST_OF_A_FIRST_ANSWER}, and no run slower. Slower: {slower}")


if __name__ == "__main__":
    main()
