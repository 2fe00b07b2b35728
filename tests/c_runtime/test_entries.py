"""Entries and state in the C runtime, under the sanitizers."""

import numpy as np
import pytest

import clmlc
from clmlc.plan import artifact
from clmlc.runtime.clml_shim import choose_shim
from tests.support.c_programs import (
    FIRST_H,
    FRAME_SHAPES,
    calls,
    feeder,
    layer,
    layered,
    sanitized,
    stateful_artifact,
    succeed,
)
from tests.support.onnx_builder import onnxruntime_outputs
from tests.support.paths import C_TESTS
from tests.support.targets import CLML

pytestmark = pytest.mark.needs("cc")


def run_entries(compiled, folder, rng, **settings):
    artifact.save(compiled, folder / "m.clmlc")
    h = FIRST_H
    with (folder / "frames.bin").open("wb") as frames:
        for shape in FRAME_SHAPES * 3:
            x = rng.uniform(-3, 3, shape).astype(np.float32)
            h = onnxruntime_outputs(feeder(shape), {"x0": x, "x1": np.int64([0]), "h": h})["h_0"]
            frames.write(x.tobytes() + h.tobytes())
    command = sanitized(C_TESTS / "entries.c"), folder / "m.clmlc", folder / "frames.bin"
    return succeed(*command, **layered(folder / "log", CLMLC_POISON="1", **settings))


@pytest.mark.portable
@pytest.mark.parametrize("arena", ["0", "1"])
def test_entries_share_state_and_never_lose_it_silently(tmp_path, rng, arena):
    assert not run_entries(stateful_artifact(), tmp_path, rng, CLMLC_ARENA=arena).stderr
    assert calls(tmp_path / "log", "replay")


@pytest.mark.parametrize("has_shim", [False, True])
def test_all_entries_use_clml_or_all_fall_back(tmp_path, rng, monkeypatch, has_shim):
    monkeypatch.setenv("CLMLC_CLML", "simulator")
    compiled = stateful_artifact(CLML, keep_small_regions=True)
    shim = choose_shim() if has_shim else tmp_path / "absent.so"
    result = run_entries(compiled, tmp_path, rng, CLMLC_CLML_SHIM=shim)
    peak = clmlc.Module(compiled).peak_memory
    assert result.stdout == f"{peak} {'CLML' if has_shim else 'kernels'}\n"
    # One warning for each of its two loads.
    assert result.stderr.count("CLML is not used") == (0 if has_shim else 2)


@pytest.mark.parametrize("memory", ["arena", "pool", "refused"])
def test_what_entries_share_is_made_once(tmp_path, memory):
    compiled, log = stateful_artifact(), tmp_path / "log"
    artifact.save(compiled, tmp_path / "m.clmlc")
    settings = {"OPENCL_LAYERS": layer("fussy"), "LAYER_LOG": log, "CLMLC_CACHE_DIR": tmp_path}
    if memory == "refused":
        # In the second entry, when the first has its views.
        settings["LAYER_REFUSE_SUB_BUFFER"] = 1 + sum(
            t.is_temporary for t in compiled.first.tensors
        )
    settings["CLMLC_ARENA"] = int(memory != "pool")
    printed = succeed(sanitized(C_TESTS / "entries.c"), tmp_path / "m.clmlc", **settings).stdout
    lines = [line.split() for line in calls(log, "make", "build")]
    made = sum(int(words[-1]) for words in lines if words[0] == "make")
    made -= compiled.arena_bytes * (memory == "refused")
    assert made == int(printed.split()[0]) == compiled.device_bytes(memory == "arena")
    assert made < sum(plan.device_bytes(memory == "arena") for plan in compiled.entries.values())
    sources = [s.launches[0].source for plan in compiled.entries.values() for s in plan.steps]
    assert sum(words[0] == "build" for words in lines) == len(set(sources)) < len(sources)
