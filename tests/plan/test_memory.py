"""The arena and the pool."""

import itertools

import numpy as np
import pytest

import clmlc
from clmlc import ir
from clmlc.plan.memory import lifetimes
from clmlc.runtime.module import internals
from clmlc.testing import build_run_compare
from tests.support.ir_graphs import branchy_function, conv


def test_live_tensors_never_share_memory(rng):
    plan = internals(clmlc.compile(branchy_function(rng))).plan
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
    assert internals(preferred).shared.loaded.uses_arena == has_views
    monkeypatch.setenv("CLMLC_ARENA", "0")
    pooled = clmlc.compile(function)
    np.testing.assert_array_equal(pooled(x), preferred(x))
    assert not internals(pooled).shared.loaded.uses_arena


def test_a_pooled_image_keeps_its_border_of_zeros(rng, monkeypatch):
    monkeypatch.setenv("CLMLC_ARENA", "0")
    x = ir.var("x", (1, 4, 20, 20))
    y = x
    for padding in (1, 1, 0, 0, 1, 1):
        y = conv(rng, y, 4, padding=padding)
    module = build_run_compare(ir.Function([x], y))
    assert "global.texture" in module.memory_scopes
