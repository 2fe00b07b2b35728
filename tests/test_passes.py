import itertools

import numpy as np
import pytest

import clmlc
from clmlc import ir
from clmlc.passes.memory import lifetimes
from clmlc.testing import assert_close, build_run_compare
from tests.support import Model, conv, residual_block


def ops_of(module):
    return [list(step.ops) for step in module.steps]


def test_batch_norm_and_pad_fold_into_the_convolution():
    m = Model()
    padded = m.Pad(m.input(1, 5, 7, 6), m.ints(0, 0, 1, 0, 0, 0, 0, 2), name="pad")
    statistics = (m.weight(6), m.weight(6), m.weight(6), m.weight(6, low=0.1))
    y = m.BatchNormalization(m.conv(padded, 5, 6, name="conv"), *statistics, name="norm")
    module = m.check(m.Relu(y, name="relu"))
    assert ops_of(module) == [["pack"], ["conv2d", "add", "relu"]]
    assert module.steps[1].nodes == ("pad", "conv", "norm", "relu")


def test_a_pad_of_ones_does_not_fold():
    m = Model()
    padded = m.Pad(m.input(1, 5, 7, 6), m.ints(0, 0, 1, 0, 0, 0, 0, 2), m.const(1, "f"))
    assert ops_of(m.check(m.conv(padded, 5, 6)))[0] == ["pad", "pack"]


def test_a_scale_does_not_fold_into_a_convolution_with_other_users():
    m = Model()
    y = m.conv(m.input(1, 4, 5, 5), 4, 4)
    module = m.check(m.Mul(y, m.weight(4, 1, 1)), m.Neg(y))
    assert sum("conv2d" in ops for ops in ops_of(module)) == 1


def test_constants_fold_and_dead_and_repeated_nodes_go():
    m = Model()
    x = m.input(3, 4)
    m.Hardmax(x)
    folded = m.Exp(m.Transpose(m.weight(4, 3)))
    module = m.check(m.Add(m.Mul(m.Tanh(x), folded), m.Tanh(x)))
    assert ops_of(module) == [["tanh", "multiply", "add"]]


def test_silu_and_a_residual_close_into_the_convolution():
    m = Model()
    stem = m.conv(m.input(1, 3, 8, 8), 3, 8)
    y = m.conv(stem, 8, 8)
    module = m.check(m.Add(m.Mul(y, m.Sigmoid(y)), stem))
    assert ops_of(module)[2:] == [["conv2d", "add", "sigmoid", "multiply", "add"]]


def test_a_tail_with_a_flat_operand_stays_out_of_the_convolution():
    m = Model()
    x = m.input(1, 5, 8, 8)
    assert ops_of(m.check(m.Relu(m.Add(m.conv(x, 5, 5), x)))) == [
        ["pack"],
        ["conv2d", "add"],
        ["add", "relu"],
    ]


def test_reshapes_and_transposes_fuse_into_a_matmul():
    m = Model()
    y = m.Add(m.MatMul(m.Transpose(m.input(12, 5)), m.weight(12, 12)), m.weight(12))
    y = m.Add(m.Transpose(m.Reshape(y, m.ints(5, 3, 4)), perm=[1, 2, 0]), m.input(3, 1, 5))
    assert len(m.check(y).steps) == 1


def test_opt_level_0_fuses_nothing():
    m, y = residual_block()
    module = m.check(y, opt_level=0)
    assert len(module.steps) == 8
    assert all(len(step.ops) == 1 for step in module.steps)


def test_long_chains_and_repeated_gathers_stay_small(rng):
    x = ir.var("x", (64,))
    chain = stencil = x
    for _ in range(1500):
        chain = ir.sin(chain)
    for _ in range(20):
        stencil = ir.strided_slice(stencil, [1], [None]) + ir.strided_slice(stencil, [0], [-1])
    module = build_run_compare(ir.Function([x], [chain, stencil]))
    assert max(len(step.source) for step in module.steps) < 10_000


def test_compilation_is_a_pure_function(tmp_path):
    m, y = residual_block()
    for name in "ab":
        clmlc.compile(m.proto(y)).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def branchy_function(rng):
    x = ir.var("x", (1, 6, 12, 12))
    values = [conv(rng, x, 8)]
    for number in range(9):
        first, second = (values[i] for i in rng.integers(len(values), size=2))
        joined = ir.concatenate([first, second], 1)
        values.append(ir.tanh(conv(rng, joined, 4 + 4 * (number % 3), 1 + 2 * (number % 2))))
    return ir.Function([x], ir.concatenate(values[-3:], 1))


def test_live_tensors_never_share_memory(rng):
    plan = clmlc.compile(branchy_function(rng))._plan
    spans = lifetimes(plan)
    shared = 0
    for a, b in itertools.combinations(spans, 2):
        first, second = sorted((plan.tensors[a], plan.tensors[b]), key=lambda t: t.offset)
        overlap = first.offset + first.arena_bytes > second.offset or first.slot == second.slot
        assert not (overlap and set(spans[a]) & set(spans[b]))
        shared += overlap
    assert shared > 0


@pytest.mark.portable
def test_arena_and_pool_give_the_same_bytes(rng, device, monkeypatch):
    function, x = branchy_function(rng), rng.standard_normal((1, 6, 12, 12))
    preferred = build_run_compare(function, {"x": x})
    has_views = "cl_khr_image2d_from_buffer" in device.extensions
    assert preferred._executor.memory.uses_arena == has_views
    monkeypatch.setenv("CLMLC_ARENA", "0")
    pooled = clmlc.compile(function)
    np.testing.assert_array_equal(pooled(x), preferred(x))
    assert not pooled._executor.memory.uses_arena


def test_a_pooled_image_keeps_its_border_of_zeros(rng, monkeypatch):
    monkeypatch.setenv("CLMLC_ARENA", "0")
    x = ir.var("x", (1, 4, 20, 20))
    y = x
    for padding in (1, 1, 0, 0, 1, 1):
        y = conv(rng, y, 4, padding=padding)
    module = build_run_compare(ir.Function([x], y))
    assert "global.texture" in module.memory_scopes


def test_the_helper_notices_wrong_values():
    with pytest.raises(AssertionError, match=r"At \(1,\) it is 2.5 instead of 2.0"):
        assert_close(np.float32([1, 2.5]), np.float32([1, 2]))
    with pytest.raises(AssertionError, match="relative error of inf"):
        assert_close(np.float32([1, np.nan]), np.float32([1, 2]))
    x = ir.var("x", (3,))
    with pytest.raises(AssertionError, match="Output 'output'"):
        build_run_compare(ir.Function([x], -x), {"x": [1, 2, 3]}, expected={"output": [1, 2, 3]})
