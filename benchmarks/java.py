"""What a run costs through the Java library, beyond the same run through C. It needs a JDK.

python -m benchmarks.java
"""

import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import clmlc
from benchmarks.goals import Row, print_rows
from benchmarks.programs import built
from clmlc import ir, preprocess
from clmlc.files import c_sources
from clmlc.graph import Function
from clmlc.runtime.drivers import opencl_environment

MOST_MICROSECONDS, TURNS = 20, 7
HEIGHT, WIDTH = 480, 640


def cases() -> Iterator[tuple[str, Function, dict[str, np.ndarray]]]:
    """Their kernels are short, since a long one's jitter would hide the cost of a call."""
    x, image = ir.var("x", (16,)), ir.var("x", (1, 3, 224, 224))
    yield "16 floats", ir.Function([x], x + 1), {"x": np.ones(16, np.float32)}
    scores = ir.strided_slice(ir.reshape(image, (-1,)), [0], [1000]) + 1
    yield "An image", ir.Function([image], scores), {"x": np.ones((1, 3, 224, 224), np.float32)}
    pipeline = preprocess.Pipeline(frame=(HEIGHT, WIDTH), format="yuv_420_888", size=16, warp=True)
    chroma = np.ones(HEIGHT * WIDTH // 2 - 1, np.uint8)
    planes = {"y": np.ones(HEIGHT * WIDTH, np.uint8), "u": chroma, "v": chroma}
    planes["strides"] = np.int32([WIDTH, WIDTH, 2])
    planes["matrix"] = preprocess.frame_matrix((HEIGHT, WIDTH), 16)
    yield "Camera planes", pipeline.function(), planes


def java_command(folder: Path) -> list[str]:
    main = c_sources() / "android" / "src" / "main"
    sources = [*main.rglob("*.java"), Path(__file__).with_name("RunTimes.java")]
    for command in (
        ["cmake", "-S", main / "cpp", "-B", folder, "-DCMAKE_BUILD_TYPE=Release"],
        ["cmake", "--build", folder],
        ["javac", "-d", folder, *sources],
    ):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return ["java", f"-Djava.library.path={folder}", "-cp", str(folder), "RunTimes"]


def rows(folder: Path) -> Iterator[Row]:
    c = str(built("run_times", folder))
    commands = {"Java": java_command(folder), "C": [c, "spans"], "C with copies": [c, "copies"]}
    environment = opencl_environment() | os.environ | {"CLMLC_CACHE_DIR": str(folder)}
    # On several cores, a CPU driver's copies take twice as long in some processes, of C's too.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for title, function, inputs in cases():
        module = clmlc.compile(function, "opencl")
        module.save(folder / "m.clmlc")
        files = [folder / x.name for x in module.inputs]
        for file in files:
            inputs[file.name].tofile(file)
        # They take turns, so that a drift of the machine meets them all.
        turns = [
            [
                float(subprocess.check_output([*x, folder / "m.clmlc", *files], env=environment))
                for x in commands.values()
            ]
            for _ in range(TURNS)
        ]
        times = dict(zip(commands, map(statistics.median, zip(*turns, strict=True)), strict=True))
        figures = ", ".join(f"{name} {time:.1f}" for name, time in times.items())
        extra = times.pop("Java") - min(times.values())
        yield f"{title}, in µs: {figures}. Java adds {extra:.1f}", extra <= MOST_MICROSECONDS


if __name__ == "__main__":
    print(clmlc.workspace().device.name)
    with tempfile.TemporaryDirectory() as scratch:
        print_rows(rows(Path(scratch)))
