"""What a run costs through the Java library, beyond the same run through C. It needs a JDK.

python -m benchmarks.java
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import clmlc
from benchmarks.goals import Row, print_rows
from clmlc import ir, preprocess
from clmlc.files import c_sources
from clmlc.graph import Function
from clmlc.runtime.drivers import opencl_environment

MOST_MICROSECONDS = 20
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


def build(folder: Path) -> None:
    main, here = c_sources() / "android" / "src" / "main", Path(__file__).parent
    jdk = Path(shutil.which("javac") or sys.exit("There is no javac.")).resolve().parents[1]
    headers = [c_sources() / "include", *(path.parent for path in jdk.glob("include/**/jni*.h"))]
    timer = [*(f"-I{path}" for path in headers), here / "run_times.c", folder / "libclmlc_jni.so"]
    timer.append(f"-Wl,-rpath,{folder}")
    for command in (
        ["cmake", "-S", main / "cpp", "-B", folder, "-DCMAKE_BUILD_TYPE=Release"],
        ["cmake", "--build", folder],
        ["cc", "-O2", "-shared", "-fPIC", *timer, "-o", folder / "librun_times.so"],
        ["javac", "-d", folder, *main.rglob("*.java"), here / "RunTimes.java"],
    ):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def rows(folder: Path) -> Iterator[Row]:
    build(folder)
    command = ["java", f"-Djava.library.path={folder}", "-cp", folder, "RunTimes", folder]
    environment = opencl_environment() | os.environ
    for title, function, inputs in cases():
        clmlc.compile(function, "opencl").save(folder / "m.clmlc")
        for name, array in inputs.items():
            array.tofile(folder / name)
        java, c, copying = map(float, subprocess.check_output(command, env=environment).split())
        extra = java - min(c, copying)
        figures = f"Java {java:.1f}, C {c:.1f}, C with copies {copying:.1f}. Java adds {extra:.1f}"
        yield f"{title}, in µs: {figures}", extra <= MOST_MICROSECONDS


if __name__ == "__main__":
    print(clmlc.workspace().device.name)
    with tempfile.TemporaryDirectory() as scratch:
        print_rows(rows(Path(scratch)))
