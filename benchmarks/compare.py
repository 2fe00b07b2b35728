"""Do two commits compile to the same kernels and the same artifacts, byte for byte?

python -m benchmarks.compare OLD [NEW] [--only TEXT]

NEW is the working tree by default. The exit status is 1 if anything differs. It needs no device.
"""

import argparse
import difflib
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from benchmarks.names import NETWORKS

ROOT = Path(__file__).parents[1]
_MOST_DIFF_LINES = 40
_ADRENO, _HALF = "opencl -device=adreno", {"precision": "float16_acc32"}
# Name: (network, arguments of `clmlc.compile`).
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in NETWORKS},
    **{f"{name} in half": (name, _HALF) for name in NETWORKS},
    "buffers": ("resnet18", {"target": f"{_ADRENO} -textures=0", "precision": "float16"}),
    "clml": ("inception_v3", {"target": f"{_ADRENO} -libs=clml", **_HALF}),
    "sparse": ("mobilenet_v2", {"sparse": True}),
    "preprocessing": ("resnet18", {"preprocess": "imagenet frame=480x640 format=nv21"}),
    "pinned": ("resnet18", {**_HALF, "keep_float32": ["/conv1/Conv"], "opt_level": 0}),
}
# It uses public names only, so that it runs on any commit.
_COMPILE = """
import hashlib, json, pathlib, sys, tempfile
import clmlc

assert pathlib.Path(clmlc.__file__).parents[1].samefile("."), "another clmlc was imported"
results = {}
for name, (model, options) in json.load(sys.stdin).items():
    module = clmlc.compile(model, **options)
    with tempfile.TemporaryDirectory() as folder:
        module.save(path := pathlib.Path(folder, "model.clmlc"))
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
    kernels = (step for step in module.steps if step.backend == "opencl")
    results[name] = digest, "".join(f"// {step.name}\\n{step.source}" for step in kernels)
json.dump(results, sys.stdout)
"""


class Compiled(NamedTuple):
    artifact_digest: str
    sources: str


def compile_in(tree: Path, cases: Mapping[str, tuple[str, dict[str, Any]]]) -> dict[str, Compiled]:
    """`cases` hold a model's path and its options. `tree` holds the package that compiles them."""
    printed = subprocess.check_output(
        [sys.executable, "-c", _COMPILE], input=json.dumps(cases), text=True, cwd=tree
    )
    return {name: Compiled(*result) for name, result in json.loads(printed).items()}


def differences(old: Compiled, new: Compiled) -> Iterator[str]:
    if old.sources != new.sources:
        lines = (compiled.sources.splitlines() for compiled in (old, new))
        diff = difflib.unified_diff(*lines, "old kernels", "new kernels", n=1, lineterm="")
        yield from itertools.islice(diff, _MOST_DIFF_LINES)
    elif old.artifact_digest != new.artifact_digest:
        yield "The kernels are the same, but the artifact's bytes are not."


def check_out(commit: str, folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "clmlc"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def pruned(source: Path, destination: Path) -> Path:
    """The network with the smaller 80% of each 1x1 convolution's weights set to zero."""
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        if tensor.dims[2:] == [1, 1]:
            values = onnx.numpy_helper.to_array(tensor)
            kept = np.abs(values) > np.quantile(np.abs(values), 0.8)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values * kept, tensor.name))
    onnx.save(model, destination)
    return destination


def main() -> None:
    from benchmarks.networks import model_file

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--only", default="", help="The cases whose names hold this text.")
    arguments = parser.parse_args()
    if not (names := [name for name in CASES if arguments.only in name]):
        parser.error(f"--only matches none of: {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        trees = [
            check_out(commit, Path(scratch, side)) if commit else ROOT
            for side, commit in (("old", arguments.old), ("new", arguments.new))
        ]
        cases = {}
        for name in names:
            network, options = CASES[name]
            path = model_file(network)
            if options.get("sparse"):
                path = pruned(path, Path(scratch, path.name))
            cases[name] = str(path), options
        old, new = pool.map(compile_in, trees, [cases] * 2)
    for name in names:
        print(f"{name}:", "\n  ".join(differences(old[name], new[name])) or "identical")
    sys.exit(old != new)


if __name__ == "__main__":
    main()
