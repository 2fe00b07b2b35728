"""How much of a network CLML takes, from each format: `python -m benchmarks.clml_share`.

It runs on the simulator, and exits with 1 if a row misses the goal.
"""

import argparse
import math
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import skimage

import clmlc
from clmlc.demo import zoo
from clmlc.testing import relative_error
from tests.support import translations
from tests.support.downloads import from_wheel
from tests.support.onnx_builder import onnxruntime_outputs
from tests.support.tflite_builder import litert_outputs
from tests.support.tflite_quantisers import dynamic_range

LEAST_SHARE, LARGEST_FLOAT32_ERROR, MOST_GROWTH = 0.9, 1e-4, 1.15
PRECISIONS = ("float32", "float16_acc32", "float16")
FORMATS = {
    "resnet18": ("onnx", "pytorch", "tflite", "tflite-int8", "tflite-int4"),
    "mobilenet_v2": ("onnx", "pytorch", "tflite", "tflite-int8", "tflite-int4"),
    "hand_landmark_lite": ("tflite",),
    "hand_landmark_full": ("tflite",),
}
_PLAIN = "opencl -device=adreno"
_SIDE = 224


@dataclass
class Source:
    model: Any
    image: np.ndarray
    expected: list[np.ndarray]
    """From the format's own engine."""
    is_quantised: bool = False


@dataclass
class Row:
    precision: str
    regions: int
    share: float
    error: float
    growth: float
    """The size of the saved file, over that of the plain one."""
    is_quantised: bool
    """Its file then holds CLML's floats beside the packed weights, so its size has no goal."""

    @property
    def meets_goal(self) -> bool:
        is_close = self.precision != "float32" or self.error <= LARGEST_FLOAT32_ERROR
        is_small = self.is_quantised or self.growth <= MOST_GROWTH
        return self.share >= LEAST_SHARE and is_close and is_small


def source_of(network: str, format: str, folder: Path) -> Source:
    """MediaPipe's own files. The others have seeded weights, and are translated from ONNX."""
    photo = skimage.transform.resize(skimage.data.astronaut(), (_SIDE, _SIDE))
    image = photo.astype(np.float32)[None]
    if network.startswith("hand_landmark"):
        path = from_wheel("mediapipe==0.10.14", f"{network}.tflite")
        return Source(path, image, [*litert_outputs(path, {"input_1": image}).values()])
    model, image = zoo.build_model(network, side=_SIDE), (image - 0.5) * 4
    if format.startswith("tflite"):
        path = translations.as_tflite(model, folder / f"{network}.tflite")
        if weights := format.partition("-")[2]:
            path.write_bytes(dynamic_range(path, weights, is_explicit=True))
        return Source(path, image, [*litert_outputs(path, {"t0": image}).values()], bool(weights))
    image = np.ascontiguousarray(image.transpose(translations.TO_FIRST))
    if format == "onnx":
        return Source(model, image, [*onnxruntime_outputs(model, {"input": image}).values()])
    import torch

    module, example = translations.as_torch(model), torch.from_numpy(image)
    program = torch.export.export(module, (example,))
    return Source(program, image, [y.numpy() for y in module(example)])


def multiply_adds(function: Any) -> int:
    """Of the convolutions and matrix products, without those in regions."""
    total = 0
    for node in function.nodes():
        if node.op.name == "matmul":
            total += node.type.size * node.args[0].shape[-1]
        elif node.op.name.startswith("conv"):
            data, weight = node.args
            pixels = data if node.op.name.endswith("transpose") else node
            total += pixels.type.size // pixels.shape[1] * math.prod(weight.shape)
    return total


def rows_of(source: Source, folder: Path) -> Iterator[Row]:
    for precision in PRECISIONS:
        function = clmlc.partition_for_clml(source.model, precision=precision)
        regions = {node.op.region for node in function.nodes() if hasattr(node.op, "region")}
        offloaded = sum(multiply_adds(region.body) for region in regions)
        module = clmlc.compile(source.model, f"{_PLAIN} -libs=clml", precision=precision)
        with warnings.catch_warnings():
            # A fallback would be measured in the place of CLML.
            warnings.simplefilter("error", clmlc.ClmlcWarning)
            outputs = module.run({module.inputs[0].name: source.image}).values()
        module.save(folder / "clml.clmlc")
        clmlc.compile(source.model, _PLAIN, precision=precision).save(folder / "plain.clmlc")
        yield Row(
            precision,
            sum(step.backend == "clml" for step in module.steps),
            offloaded / (offloaded + multiply_adds(function)),
            max(relative_error(*pair) for pair in zip(outputs, source.expected, strict=True)),
            (folder / "clml.clmlc").stat().st_size / (folder / "plain.clmlc").stat().st_size,
            source.is_quantised,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=FORMATS, default=list(FORMATS))
    networks = parser.parse_args().networks
    os.environ["CLMLC_CLML"] = "simulator"
    print("| Network | Source | Precision | Regions | Multiply-adds | Relative error | File size |")
    print("|---" * 7 + "|")
    missed = 0
    with tempfile.TemporaryDirectory() as name:
        for network, format in ((n, format) for n in networks for format in FORMATS[n]):
            for row in rows_of(source_of(network, format, Path(name)), Path(name)):
                missed += not row.meets_goal
                print(
                    f"| {network} | {format} | `{row.precision}` | {row.regions} "
                    f"| {row.share:.1%} | {row.error:.1e} | {row.growth:.2f} |",
                    flush=True,
                )
    print(f"\n{missed} rows miss the goal." if missed else "\nEvery row meets the goal.")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
