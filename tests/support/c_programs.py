"""Builds and runs C programs for the tests of the C runtime."""

import fcntl
import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path

import numpy as np
from attrs import evolve

import clmlc
from clmlc.files import c_sources, cache_directory
from clmlc.plan import Artifact
from clmlc.plan.blobs import Blob
from clmlc.runtime.cache import private_folder
from clmlc.runtime.drivers import opencl_environment
from clmlc.runtime.module import artifact_of
from clmlc.runtime.remote import building
from tests.support.onnx_builder import Model
from tests.support.paths import C_TESTS
from tests.support.small_models import pooled_classifier
from tests.support.targets import TEXTURES

SANITIZERS = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
# Drivers keep memory until they exit, and install signal stacks of their own.
ASAN_WITH_A_DRIVER = "detect_leaks=0:use_sigaltstack=0"
FRAME_SHAPES = (1, 5, 9, 4), (1, 5, 4, 9)
FIRST_H = np.float32([0.5, -0.25, 1, 0.125, -2]).reshape(1, 5, 1, 1)


def runner():
    return building.build_runner(building.host_compiler())


def built_once(recipe, files, build):
    """The file or folder that `build(path)` makes, cached until one of the files changes."""
    digest = hashlib.sha256(repr(recipe).encode() + b"".join(map(Path.read_bytes, sorted(files))))
    output = private_folder(cache_directory() / "tests") / digest.hexdigest()[:32]
    with output.with_suffix(".lock").open("w") as lock:
        # Another worker may be building the same.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            build(built := output.with_suffix(f".{os.getpid()}"))
            built.replace(output)
    return output


def compiled(*words):
    """The output of `cc`."""
    command = "cc", f"-I{c_sources() / 'include'}", *words, "-pthread", "-ldl", "-o"
    files = [*c_sources().rglob("*.[ch]"), *C_TESTS.glob("*.[ch]")]
    return built_once(words, files, lambda output: succeed(*command, output))


def sanitized(*sources):
    library = compiled(*SANITIZERS, "-r", "-nostdlib", *sorted(c_sources().glob("src/*.c")))
    return compiled(*SANITIZERS, library, *sources)


@functools.cache
def layer(name="qualcomm"):
    return compiled("-shared", "-fPIC", C_TESTS / f"{name}_layer.c")


def call(*command, **environment):
    """Runs a program that sees the devices that the tests do."""
    settings = {"ASAN_OPTIONS": ASAN_WITH_A_DRIVER, **environment}
    return subprocess.run(
        list(map(str, command)),
        env={**opencl_environment(), **os.environ, **{k: str(v) for k, v in settings.items()}},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
    )


def succeed(*command, **environment):
    result = call(*command, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def page_size(binary):
    """The largest with which it loads."""
    loads = re.findall(r"^ *LOAD .* (0x\w+)$", succeed("readelf", "-lW", binary).stdout, re.M)
    return min(int(alignment, 16) for alignment in loads)


def layered(log, **environment):
    return {"OPENCL_LAYERS": layer(), "LAYER_LOG": log, "CLMLC_POISON": "0", **environment}


def calls(log, *kinds):
    """Takes the lines of these kinds from the layer's log."""
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return [line for line in lines if line.startswith(kinds)]


def save_case(folder):
    """Writes m.clmlc, and in0.bin, out0.bin, in1.bin and out1.bin from the Python runtime."""
    m, y = pooled_classifier()
    m.check(y).save(folder / "m.clmlc")
    module = clmlc.load(folder / "m.clmlc")
    for index, x in enumerate([m.feeds["x0"], np.float32(2) * m.feeds["x0"][:, ::-1]]):
        x.tofile(folder / f"in{index}.bin")
        module(x).tofile(folder / f"out{index}.bin")
    return module


def _with_inputs(*names):
    m = Model()
    m.feeds = dict.fromkeys(names, FIRST_H)
    return m


def feeder(shape):
    """Takes a frame into `h`, and gives the element `x1` of that, which can be out of range."""
    m = Model()
    x, index = m.input(*shape), m.input(value=np.int64([0]))
    m.feeds["h"] = FIRST_H
    pooled = m.GlobalAveragePool(m.conv(m.Erf(m.Relu(m.conv(x, 5, 8))), 8, 5))
    h = m.Tanh(m.Add(pooled, m.Mul("h", m.weight(5, 1, 1))), name="h")
    return m.proto(m.Gather(h, index, axis=1, name="pick"), h)


def starting_at(plan, name, value):
    """The plan, with this initial value for a state."""
    state, initial = plan.state.get(name), Blob.of(value.tobytes())
    tensors = tuple(evolve(t, data=initial) if t is state else t for t in plan.tensors)
    fallback = plan.fallback and starting_at(plan.fallback, name, value)
    return evolve(plan, tensors=tensors, fallback=fallback)


def stateful_artifact(target=TEXTURES, **options):
    """Five entries, three states and two attachments, as programs/entries.c describes them."""
    feed, read, add, count = feeder(FRAME_SHAPES[0]), *map(_with_inputs, "hhn")
    for axis in feed.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_param = f"side{axis.dim_value}"
    add.feeds["total"] = FIRST_H
    models = {
        "feed": feed,
        "read": read.proto(read.Neg("h")),
        "add": add.proto(add.Add("total", "h", name="total")),
        "count": count.proto(count.Neg("n"), count.Add("n", count.const(1, np.float32), name="n")),
    }
    shapes = {"feed": [{"x0": shape} for shape in FRAME_SHAPES]}
    state = {name: f"{name}_0" for name in ("h", "total", "n")}
    compiled = artifact_of(clmlc.compile(models, target, shapes=shapes, state=state, **options))
    attachments = {"labels": Blob.of(b"cat\0dog"), "nought": Blob.of(b"")}
    entries = {name: starting_at(plan, "h", FIRST_H) for name, plan in compiled.entries.items()}
    return Artifact(entries, attachments)
