"""Both runtimes on drivers with other limits and faults, which fussy_layer.c imitates."""

import functools
import gc
import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest

import clmlc
from clmlc.runtime.module import internals
from clmlc.runtime.remote.session import session
from clmlc.runtime.selection import choose_device
from clmlc.testing import assert_close
from tests.support.c_programs import call, calls, layer, sanitized
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.paths import C_TESTS
from tests.support.processes import run_cli
from tests.support.small_models import residual_block
from tests.support.sweeps import one_in
from tests.support.targets import BUFFERS, TEXTURES

pytestmark = pytest.mark.needs("cc")
QUERIES = {
    "platform": 0x0902,
    "type": 0x1000,
    "max_allocation": 0x1010,
    "base_bits": 0x1019,
    "memory": 0x101F,
    "name": 0x102B,
    "driver": 0x102D,
    "pitch": 0x104A,
    "image_base": 0x104B,
}
GPU = cl.device_type.GPU


def settings_of(**facts):
    return {
        f"LAYER_INFO_{QUERIES[name]:04X}" if name in QUERIES else name: str(value)
        for name, value in facts.items()
    }


def load_in_python(model, given, output, threads, settings):
    """What loads.c does."""

    def load_and_run(workspace):
        module = clmlc.load(model, workspace)
        foretold = module.peak_memory
        x = np.fromfile(given, np.float32).reshape(module.inputs[0].shape)
        next(iter(module.run({"x0": x}).values())).tofile(output)
        return foretold, module.peak_memory

    handle = choose_device().handle
    with mock.patch.dict(os.environ, settings), ThreadPoolExecutor(threads) as pool:
        contexts = [cl.Context([handle]) for _ in range(threads)]
        # An adopted queue's device is described afresh.
        workspaces = [clmlc.workspace(queue=cl.CommandQueue(context)) for context in contexts]
        memories = list(pool.map(load_and_run, workspaces))
        gc.collect()
    return memories[0]


def load_in_c(model, given, output, threads, settings):
    program = sanitized(C_TESTS / "loads.c")
    result = call(program, model, given, output, threads, OPENCL_LAYERS=layer("fussy"), **settings)
    if result.returncode:
        raise clmlc.Error(result.stderr)
    return tuple(map(int, result.stdout.split()[:2]))


@pytest.fixture(scope="module", autouse=True)
def capable_driver(device):
    if "cl_khr_image2d_from_buffer" not in device.extensions:
        pytest.skip("needs a driver that can put images on buffers")


@pytest.fixture(scope="module", params=["python", "c"])
def runtime(request):
    if request.param == "c":
        yield load_in_c
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, OPENCL_LAYERS=str(layer("fussy"))):
            pool.submit(gc.collect).result()
        yield lambda *arguments: pool.submit(load_in_python, *arguments).result()


@functools.cache
def narrow_layers(target, more_outputs):
    """Its images are narrow, so that its arena is larger than its pool."""
    m = Model()
    first = y = m.input(1, 5, 9, 7)
    for _ in range(4):
        y = m.conv(y, 5, 5)
    proto = m.proto(y, *[m.Neg(first)] * more_outputs)
    module = clmlc.compile(proto, target, precision="float32")
    return module, m.feeds["x0"], onnxruntime_outputs(proto, m.feeds)[y]


class Case:
    def __init__(self, runtime, folder, target=TEXTURES, more_outputs=False):
        self.runtime, self.folder, self.cache = runtime, folder, folder.parent / "quirks"
        module, x, self.expected = narrow_layers(target, more_outputs)
        module.save(folder / "m.clmlc")
        x.tofile(folder / "x")
        self.plan = internals(module).plan

    def run(self, threads=1, **facts):
        """Checks the result, and that nothing leaks. Keeps what the driver saw."""
        log, files = self.folder / "log", [self.folder / name for name in ("m.clmlc", "x", "y")]
        # The layer may rename the device.
        wanted = {"CLMLC_DEVICE": facts.get("platform", choose_device().platform)}
        settings = settings_of(LAYER_LOG=log, CLMLC_CACHE_DIR=self.cache, **wanted, **facts)
        self.foretold, self.reported = self.runtime(*files, threads, settings)
        assert_close(np.fromfile(files[2], np.float32).reshape(self.expected.shape), self.expected)
        files[2].unlink()
        lines = [line.split() for line in calls(log, "")]
        self.refusals = lines.count(["refuse"])
        self.crowds = [int(line[1]) for line in lines if line[0] == "build"]
        references, live = Counter(), {}
        for verb, address, *made in (line for line in lines if line[0] not in ("refuse", "build")):
            references[address] += -1 if verb == "release" else 1
            if made:
                live[address] = made
                self.held = list(live.values())
            elif not references[address]:
                del live[address]
        assert not live

    def check_memory(self, on_arena):
        assert any(kind == "sub-buffer" for kind, _ in self.held) == on_arena
        assert self.reported == sum(int(size) for _, size in self.held)
        assert self.reported == self.plan.device_bytes(on_arena)


@pytest.fixture
def case(runtime, tmp_path):
    return Case(runtime, tmp_path)


@one_in(
    3,
    "facts, on_arena",
    [
        ({}, True),
        ({"pitch": 32, "image_base": 16, "base_bits": 8192}, True),
        *(({"pitch": value}, False) for value in (256, 48, 0, "fail")),
        *(({"image_base": value}, False) for value in (256, 0, "fail")),
        *(({"base_bits": value}, False) for value in (32768, 0, "fail")),
        *(({"name": f"Mali-{gpu}"}, False) for gpu in ("T880", "G31", "G52 MC2", "G76 r0p0")),
        *(({"name": f"Mali-{gpu}"}, True) for gpu in ("G57", "G310", "G710 r0p0")),
        ({"name": "PowerVR B-Series BXM-8-256", "driver": "1.15@6133110"}, False),
        ({"name": "PowerVR B-Series BXM-8-256", "driver": "23.3@6512818"}, False),
        ({"name": "PowerVR Rogue GE8320", "driver": "unknown"}, False),
        ({"name": "PowerVR DXT-48-1536", "driver": "24.2@6603887"}, True),
        ({"name": "QUALCOMM Adreno(TM) 640"}, True),
    ],
    ids=str,
)
def test_the_arena_is_tried_only_where_it_is_sound(case, facts, on_arena):
    case.run(**facts)
    case.check_memory(on_arena)
    assert case.foretold == case.reported


def test_buffers_need_none_of_what_images_do(runtime, tmp_path):
    case = Case(runtime, tmp_path, BUFFERS)
    case.run(name="Mali-G72", pitch=256, image_base="fail")
    case.check_memory(on_arena=True)


@pytest.mark.parametrize("spare", [0, -1])
@pytest.mark.parametrize("limit", ["max_allocation", "memory"])
def test_the_pool_takes_over_from_an_arena_that_is_too_large(case, limit, spare):
    needs = {"max_allocation": case.plan.arena_bytes, "memory": case.plan.device_bytes(True)}
    case.run(**{limit: needs[limit] + spare})
    case.check_memory(on_arena=spare == 0)
    assert case.foretold == case.reported


@pytest.mark.parametrize(
    ("kind", "number"), [("BUFFER", None), ("SUB_BUFFER", 1), ("SUB_BUFFER", 3), ("VIEW", 3)]
)
def test_the_pool_takes_over_from_an_arena_that_is_refused(case, kind, number):
    case.run(**{f"LAYER_REFUSE_{kind}": number or case.plan.arena_bytes})
    assert case.refusals
    case.check_memory(on_arena=False)
    assert case.foretold == case.plan.device_bytes(True) != case.reported


def test_a_model_tries_the_arena_again_at_its_next_load(tmp_path):
    case = Case(load_in_c, tmp_path)
    case.run(LAYER_REFUSE_VIEW=1, FIRST_LOAD_ONLY="LAYER_REFUSE_VIEW")
    assert case.refusals
    case.check_memory(on_arena=True)


@pytest.mark.parametrize("facts", [{"base_bits": 0}, {"pitch": 0, "LAYER_REFUSE_SUB_BUFFER": 2}])
def test_a_gpu_gives_several_outputs_without_sub_buffers(runtime, tmp_path, facts):
    case = Case(runtime, tmp_path, more_outputs=True)
    case.run(type=GPU, **facts)
    case.check_memory(on_arena=False)


@pytest.mark.parametrize(
    ("facts", "note"),
    [
        ({}, None),
        ({"pitch": 256}, "it aligns the rows of images to 256 texels, and an arena to 64"),
        ({"LAYER_REFUSE_VIEW": 1}, "its driver refused one"),
    ],
)
@one_in(3, "where", [(), ("--device", "native")], ids=["python", "c"])
def test_doctor_says_why_images_are_pooled(where, facts, note):
    settings = settings_of(OPENCL_LAYERS=layer("fussy"), **facts)
    result = run_cli("doctor", "--json", *where, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    assert note in result.stdout if note else "pooled" not in result.stdout


@pytest.mark.parametrize("refuses", [False, True])
def test_inspect_says_what_a_loaded_module_holds(monkeypatch, refuses):
    monkeypatch.setenv("OPENCL_LAYERS", str(layer("fussy")))
    monkeypatch.setenv("LAYER_REFUSE_VIEW", "1" if refuses else "99")
    session("native").close()
    m, y = residual_block()
    module = clmlc.compile(m.proto(y), TEXTURES, device="native")
    assert "Loaded" not in str(clmlc.inspect(module))
    module.run(m.feeds)
    found = clmlc.inspect(module)
    assert found.memory["loaded_bytes"] == internals(module).plan.device_bytes(arena=not refuses)
    assert "Loaded" in str(found)


@one_in(
    3,
    "facts, most",
    [
        ({"platform": "Intel(R) OpenCL"}, 1),
        ({"platform": "Oclgrind"}, 1),
        ({"platform": "ARM Platform", "name": "Mali-G78", "type": GPU}, 1),
        *(({"name": f"QUALCOMM Adreno(TM) {gpu}"}, 1) for gpu in ("660", "642L", "")),
        *(({"name": f"QUALCOMM Adreno(TM) {gpu}"}, 4) for gpu in ("740", "X1-85")),
        ({"platform": "Intel(R) OpenCL Graphics", "type": GPU}, 16),
        ({"platform": "NVIDIA CUDA", "type": GPU}, 16),
        ({"platform": "Portable Computing Language"}, 16),
    ],
    ids=str,
)
def test_only_drivers_that_bear_it_build_in_parallel(case, facts, most):
    case.run(LAYER_BUILDS="slow", **facts)
    most = min(most, os.cpu_count())
    assert min(most, 2) <= max(case.crowds) <= most
    assert len(case.crowds) == len({step.source for step in case.plan.steps})


@pytest.mark.parametrize("most", [1, 3])
def test_loads_on_several_threads_share_the_limit(case, most):
    case.run(threads=3, LAYER_BUILDS="slow", CLMLC_BUILD_THREADS=most)
    assert min(most, 2) <= max(case.crowds) <= most


@one_in(2, "fault, most, threads", [("crowded", 4, 3), ("once", 1, 1)])
def test_a_failed_build_is_tried_again_alone(case, tmp_path, fault, most, threads):
    case.cache = tmp_path
    case.run(threads, LAYER_BUILDS=fault, CLMLC_BUILD_THREADS=most)
    assert case.refusals


def test_a_build_that_always_fails_is_reported(case):
    with pytest.raises(clmlc.Error, match=r"could not build a kernel.*(-6|\s.*OUT_OF_HOST_MEMORY)"):
        case.run(LAYER_BUILDS="never", CLMLC_BUILD_THREADS=2)


@pytest.mark.parametrize("value", ["0", "17", "2x", "-1"])
def test_a_wrong_number_of_threads_is_refused(case, value):
    with pytest.raises(clmlc.Error, match=f"from 1 to 16, not '{value}'"):
        case.run(CLMLC_BUILD_THREADS=value)
