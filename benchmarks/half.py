"""What guarding the half precisions costs, against another checkout of clmlc.

python -m benchmarks.half CHECKOUT [--networks resnet18 ...] [--bytes-only]
"""

import argparse
import copy
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import clmlc
from benchmarks.names import NETWORKS
from benchmarks.networks import inputs_of, model_file
from clmlc.plan import Role

_PRECISIONS = ("float16_acc32", "float16")
_TARGETS = ("opencl -device=adreno", "opencl")
_LEAST_BYTES, _MOST_TIME = 0.95, 1.02
_COPIES, _ROUNDS, _ROUND_MS = 5, 5, 30
_HERE = Path(__file__).parents[1]


def _clmlc(checkout: Path, *words: object) -> None:
    command = [sys.executable, "-m", "clmlc", *map(str, words)]
    subprocess.run(command, cwd=checkout, check=True, stdout=subprocess.DEVNULL)


def _half_bytes(module: clmlc.Module, are_weights: bool) -> int:
    halves = (tensor for tensor in module.tensors if tensor.storage == "float16")
    return sum(t.nbytes for t in halves if (t.role is Role.CONSTANT) == are_weights)


def _milliseconds(modules: list[clmlc.Module], name: str) -> list[float]:
    """In turns, for the clocks drift; on several copies, for where memory lies changes the time."""
    inputs, copies = inputs_of(name), [copy.copy(m) for _ in range(_COPIES) for m in modules]
    runs = max(round(_ROUND_MS / modules[0].benchmark(inputs, 3).median_ms), 3)
    rounds = [[m.benchmark(inputs, runs).median_ms for m in copies] for _ in range(_ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return [statistics.mean(medians[side::2]) for side in (0, 1)]


def _row(name: str, files: list[Path], is_timed: bool) -> tuple[str, bool]:
    before, after = modules = list(map(clmlc.load, files))
    shares = [_half_bytes(after, kind) / _half_bytes(before, kind) for kind in (True, False)]
    text = f"half weights {shares[0]:.1%}, half activations {shares[1]:.1%}"
    if not is_timed:
        return text, min(shares) >= _LEAST_BYTES
    old, new = _milliseconds(modules, name)
    text += f", {old:.4f} ms to {new:.4f}, {new / old - 1:+.1%}"
    return text, min(shares) >= _LEAST_BYTES and new <= _MOST_TIME * old


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--precisions", nargs="+", choices=_PRECISIONS, default=list(_PRECISIONS))
    parser.add_argument("--targets", nargs="+", default=list(_TARGETS))
    parser.add_argument("--bytes-only", action="store_true", help="time nothing")
    arguments = parser.parse_args()
    if not (arguments.checkout / "clmlc").is_dir():
        parser.error(f"{arguments.checkout} is no checkout of clmlc")
    models = {name: model_file(name) for name in arguments.networks}
    cases = list(itertools.product(models, arguments.precisions, arguments.targets))
    print(f"On {clmlc.workspace().device}, from host to host")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def both(number: int) -> list[Path]:
            name, precision, target = cases[number]
            files = [Path(folder, f"{number}{side}.clmlc") for side in ("before", "after")]
            for checkout, file in zip((arguments.checkout, _HERE), files, strict=True):
                options = ("--precision", precision, "--target", target, "-o", file)
                _clmlc(checkout, "compile", models[name], *options)
                if not arguments.bytes_only:
                    # Fills the program cache while the other cores do the same.
                    _clmlc(_HERE, "run", file)
            return files

        missed = 0
        for case, files in zip(cases, list(pool.map(both, range(len(cases)))), strict=True):
            text, is_met = _row(case[0], files, not arguments.bytes_only)
            print(f"{', '.join(case)}: {text}{'' if is_met else '  MISSED'}", flush=True)
            missed += not is_met
    if missed:
        sys.exit(f"{missed} miss {_LEAST_BYTES:.0%} of the bytes or {_MOST_TIME:.0%} of the time.")


if __name__ == "__main__":
    main()
