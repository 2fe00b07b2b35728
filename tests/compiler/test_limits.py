"""The limits that docs/usage.md states."""

import cProfile
import pstats
import tracemalloc

import numpy as np
import pytest
from attrs import evolve
from onnx import helper

import clmlc
from benchmarks import scaling
from clmlc import ir
from clmlc.frontends.tracking import Tracker
from clmlc.graph import verifier
from clmlc.ops import movement
from clmlc.passes import folding
from clmlc.plan import Artifact, memory
from clmlc.runtime.local.memory import SharedMemory
from clmlc.runtime.module import internals
from clmlc.testing import build_run_compare
from tests.support import tflite_builder
from tests.support.ir_graphs import branchy_function
from tests.support.onnx_builder import Model
from tests.support.small_models import residual_block
from tests.support.sweeps import HEAVY, one_in
from tests.support.targets import BUFFERS, TEXTURES


def filled(m, *shape):
    return m.Expand(m.weight(1), m.ints(*shape))


def doubled(m, times):
    value = m.weight(1024)
    for _ in range(times):
        value = m.Concat(value, value, axis=0)
    return value


def chained(m):
    value = filled(m, 2000, 2000)
    for _ in range(300):
        value = m.Add(value, m.const(1, "f"))
    return value


def compile_traced(build):
    """A module or the error, and the most bytes that NumPy and Python held meanwhile."""
    m = Model()
    model = m.proto(m.Add(m.input(1), build(m)))
    tracemalloc.start()
    try:
        return clmlc.compile(model), tracemalloc.get_traced_memory()[1]
    except clmlc.ModelError as error:
        return error, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: filled(m, 2**20, 2**20), "1,099,511,627,776 elements, over the limit"),
        (lambda m: doubled(m, 30), "over the limit of 1,073,741,824"),
        (lambda m: m.conv(filled(m, 1, 1, 2**15, 2**15), 1, 1), "padded to fours"),
        (lambda m: m.MatMul(m.weight(30_000, 0), m.weight(0, 30_000)), "limit of 67,108,864"),
    ],
    ids=["expanded", "doubled", "padded", "from nothing"],
)
def test_large_tensors_are_refused_before_they_are_made(build, message):
    error, peak = compile_traced(build)
    assert message in str(error)
    assert peak < 5e8


@pytest.mark.parametrize(
    ("build", "op"),
    [
        (chained, "add"),
        (lambda m: m.Conv(filled(m, 1, 1, 2000, 2000), filled(m, 1, 1, 1000, 1000)), "conv2d"),
        (lambda m: m.MaxPool(filled(m, 1, 1, 2000, 2000), kernel_shape=[999] * 2), "max_pool2d"),
        (
            lambda m: m.Conv(*[m.weight(1, 1, 1, 1)] * 2, pads=[10**5] * 4, strides=[10**5] * 2),
            "conv2d",
        ),
    ],
    ids=["chain", "filter", "window", "padding"],
)
def test_costly_constants_are_left_to_kernels(build, op):
    module, peak = compile_traced(build)
    assert op in module.steps[0].ops
    assert peak < 5e8


def test_constants_that_are_not_folded_give_the_same_answer(monkeypatch):
    monkeypatch.setattr(folding, "cost_of", lambda node: 2**60)
    m = Model()
    weight = m.Transpose(m.Tanh(m.conv(m.weight(3, 2, 3, 3), 2, 5)), perm=[1, 0, 2, 3])
    assert len(m.check(m.Conv(m.input(1, 3, 6, 5), weight)).steps) > 2


def test_too_many_nodes(monkeypatch):
    """Thirty functions, each of which calls the next twice."""
    m = Model()
    model = m.proto(m.f30(m.input(2)))
    for n in range(1, 31):
        op = f"f{n - 1}" if n > 1 else "Sin"
        calls = [helper.make_node(op, [a], [b]) for a, b in ("ab", "bc")]
        model.functions.append(helper.make_function("", f"f{n}", ["a"], ["c"], calls, []))
    with pytest.raises(clmlc.ModelError, match="1,073,741,824 nodes, over the limit of 200,000"):
        clmlc.compile(model)
    monkeypatch.setattr(verifier, "MOST_NODES", 2)
    x = ir.var("x", (2,))
    with pytest.raises(clmlc.ModelError, match="has 3 nodes"):
        clmlc.compile(ir.Function([x], x * x * x * x))


@one_in(2, "depth, message", [(30, "20,000 inlined ops"), (400, "32 deep")])
def test_tflite_subgraphs_that_each_call_the_next_twice(tmp_path, depth, message):
    m, types = tflite_builder.Model(tmp_path / "m.tflite"), [((2,), "float32")]

    def call(index, x):
        settings = tflite_builder.options("StableHLOComposite", decompositionSubgraphIndex=index)
        return m.STABLEHLO_COMPOSITE(x, options=settings)

    inner = m.subgraph(types, lambda x: [m.COS(x)])
    for _ in range(depth):
        inner = m.subgraph(types, lambda x, inner=inner: [call(inner, call(inner, x))])
    with pytest.raises(clmlc.ModelError, match=message):
        clmlc.compile(m.save(call(inner, m.input(2))))


def test_a_window_whose_positions_overflow_an_int_is_refused():
    m = Model()
    y = m.Conv(m.input(1, 1, 3), m.weight(1, 1, 1), pads=[2**32] * 2, strides=[2**32])
    with pytest.raises(clmlc.ModelError, match="over 16,777,216"):
        clmlc.compile(m.proto(y))


def test_no_importer_evaluates_a_huge_constant():
    tracker = Tracker()
    huge = tracker.define(movement.broadcast_to(ir.const([1.0]), (2**40,)) * 2, "huge")
    with pytest.raises(clmlc.ModelError, match="limit of 67,108,864"):
        tracker.evaluate(huge)


def test_a_model_too_big_for_the_device_is_refused_with_both_sizes():
    m, y = residual_block()
    plan, workspace = internals(clmlc.compile(m.proto(y))).plan, clmlc.workspace()
    for limit, message in (
        ({"memory_bytes": 9000}, r"needs \d+,\d{3} bytes, and .* has 9,000"),
        ({"max_allocation": 2000}, "needs 2,520 bytes, and .* at most 2,000"),
    ):
        small = type(workspace)(evolve(workspace.device, **limit), workspace.context)
        with pytest.raises(clmlc.DeviceError, match=message):
            SharedMemory(Artifact.of(plan), small)


@pytest.mark.parametrize("arena", "01")
@one_in(4, "target", [TEXTURES, BUFFERS])
def test_the_memory_plan_for_very_many_live_tensors(rng, monkeypatch, target, arena):
    monkeypatch.setattr(memory, "_MOST_COMPARED_PAIRS", 0)
    monkeypatch.setenv("CLMLC_ARENA", arena)
    build_run_compare(branchy_function(rng), target=target)
    plan = internals(build_run_compare(scaling.skips(40), target=target)).plan
    temporaries = [tensor for tensor in plan.tensors if tensor.is_temporary]
    assert len(plan.slots()) < len(temporaries)
    assert plan.arena_bytes < sum(tensor.arena_bytes for tensor in temporaries)


def calls_to_compile(model):
    with cProfile.Profile() as profile:
        clmlc.compile(model)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("nodes", [40, pytest.param(1000, marks=HEAVY)])
@one_in(3, "shape", scaling.SHAPES)
def test_work_grows_linearly(shape, nodes):
    """Counts calls, which a busy machine does not change."""
    clmlc.compile(scaling.SHAPES[shape](10))
    small, large = (calls_to_compile(scaling.SHAPES[shape](n)) for n in (nodes, 4 * nodes))
    assert large < 4.6 * small


def test_a_long_chain_needs_no_recursion():
    x = np.full((1, 8, 6, 6), 0.1, np.float32)
    build_run_compare(scaling.elementwise(6000), {"x": x})
