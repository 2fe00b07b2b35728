"""Programs of several kernels, and what each runtime does where a driver refuses them."""

import pytest
from attrs import evolve

import clmlc
from clmlc.runtime.module import internals
from tests.support.c_programs import calls, layer
from tests.support.comparing import assert_identical
from tests.support.onnx_builder import Model
from tests.support.processes import run_cli
from tests.support.runtimes import in_both_runtimes, on
from tests.support.sweeps import one_in


@pytest.fixture(scope="module")
def bundled():
    m = Model()
    y = m.input(1, 3, 4, 5)
    for channels in range(3, 11):
        y = m.Relu(m.conv(y, channels, channels + 1, 1))
    return m, m.proto(y), m.check(y, precision="float16")


def bundles_of(module):
    return {step.launches[0].source for step in internals(module).plan.steps}


def with_first_launches(module, change):
    """Changes the bundles. A kernel that is left over has none."""
    plan = internals(module).plan
    steps = (
        s if s.launches == s.variants else evolve(s, launches=(change(s.launches[0]), *s.variants))
        for s in plan.steps
    )
    return clmlc.Module(evolve(plan, steps=tuple(steps)))


@in_both_runtimes
def test_bundles_survive_a_file(bundled, device, tmp_path):
    m, _, module = bundled
    module.save(tmp_path / "m.clmlc")
    loaded = clmlc.load(tmp_path / "m.clmlc", device)
    counts = [bundle.count("__kernel") for bundle in bundles_of(loaded)]
    assert len(counts) <= 2 and sum(counts) == len(loaded.steps)
    assert all(step.source.count("__kernel") == 1 for step in internals(loaded).plan.steps)
    assert_identical(loaded.run(m.feeds), module.run(m.feeds))


@pytest.mark.needs("cc")
@one_in(2, "where", [("--device", "native"), ()], ids=["c", "python"])
def test_a_refused_bundle_is_not_tried_for_each_kernel(bundled, where, tmp_path):
    refused = with_first_launches(bundled[2], lambda x: evolve(x, source=f"#error\n{x.source}"))
    refused.save(tmp_path / "m.clmlc")
    settings = {"OPENCL_LAYERS": layer("fussy"), "LAYER_LOG": tmp_path / "log"}
    result = run_cli("bench", tmp_path / "m.clmlc", "--runs", 1, *where, **settings)
    assert result.returncode == 0, result.stderr
    assert len(calls(tmp_path / "log", "build")) <= len(refused.steps) + 3 * len(
        bundles_of(refused)
    )


@in_both_runtimes
@pytest.mark.parametrize("source", ["#error", "__kernel void other() {}"])
def test_kernels_fall_back_to_their_own_programs(bundled, device, source):
    m, _, module = bundled
    refused = with_first_launches(module, lambda launch: evolve(launch, source=source))
    assert_identical(on(device, refused).run(m.feeds), module.run(m.feeds))


def test_the_tools_see_single_kernels(bundled, tmp_path):
    m, model, module = bundled
    assert clmlc.verify(model, m.feeds, compiled=module).ok
    clmlc.inspect(module).save_kernels(tmp_path)
    assert all(path.read_text().count("__kernel") == 1 for path in tmp_path.glob("*.cl"))
