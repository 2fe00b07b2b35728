"""The attention kernel at awkward sizes and values, whatever its knobs."""

import numpy as np
import pytest

from tests.support.attention_layers import (
    additive,
    assert_fused,
    fused,
    grouped,
    operands,
    safe_softmax,
    scores_of,
    window,
)
from tests.support.knobs import check_knobs
from tests.support.onnx_builder import Model
from tests.support.sweeps import covering
from tests.support.template_layers import SETTINGS

# Queries, keys, and the sizes of their heads and of the values'.
SIZES = [
    (1, 131, 80, 80),
    (5, 2, 1, 1),
    (3, 3, 5, 7),
    (9, 64, 256, 12),
    (2, 21, 4, 512),
    (67, 1030, 8, 4),
    (17, 6, 512, 130),
]


@covering(("queries, keys, depth, width", SIZES), ("target, precision", SETTINGS), ("seed", [0, 1]))
def test_sizes(queries, keys, depth, width, target, precision, seed):
    m = Model()
    q, k, v = operands(m, queries, keys, depth, width, (1, 2))
    y = m.MatMul(m.Softmax(m.Add(scores_of(m, q, k, 3 / depth**0.5), m.weight(keys))), v)
    assert_fused(check_knobs(m, [y], "attention", target, precision, seed))


@covering(
    ("before, after", [(np.inf, 0), (5, 0), (-20, 31), (3, np.inf), (np.inf, -9)]),
    ("team", [1, 4, 16]),
    ("queries, keys", [(70, 70), (41, 90), (90, 39)]),
)
def test_bands(before, after, team, queries, keys):
    m = Model()
    q, k, v = operands(m, queries, keys, batch=(1, 2))
    scores = m.Add(scores_of(m, q, k), additive(m, window(queries, keys, before, after)))
    y = m.MatMul(safe_softmax(m, scores), v)
    assert_fused(check_knobs(m, [y], "attention", seed=f"{before}{keys}", team=team), banded=True)


@covering(
    ("queries, keys, depth, width", [(1, 301, 64, 64), (3, 130, 38, 7), (7, 259, 16, 130)]),
    ("team, sharers", [(1, 1), (16, 1), (16, 4), (64, 8)]),
    ("parts", [1, 2, 8]),
    ("before", [np.inf, 40]),
    ("target, precision", SETTINGS),
)
def test_few_queries_on_grouped_heads(
    queries, keys, depth, width, team, sharers, parts, before, target, precision
):
    m = Model()
    q, k, v = grouped(m, queries, keys, depth, width)
    seen = window(queries, keys, before - keys * 2 // 3, keys * 2 // 3)
    scores = m.Add(m.Add(scores_of(m, q, k, 0.3), m.weight(6, 1, keys)), additive(m, seen))
    y = m.MatMul(safe_softmax(m, scores), v)
    knobs = {"team": team, "sharers": sharers, "parts": parts}
    module = check_knobs(m, [y], "attention", target, precision, keys, **knobs)
    assert_fused(module)
    assert any(step.name.startswith("attention_parts") for step in module.steps) == (parts > 1)


def test_heads_with_the_same_keys_read_them_once():
    def items(sharing):
        m = Model()
        q, k, v = grouped(m, 1, 40, 8, 4, 6 // sharing, sharing)
        y = m.MatMul(m.Softmax(scores_of(m, q, k)), v)
        module = check_knobs(m, [y], "attention", tile_x=8, team=1, group_rows=1, parts=1)
        return np.prod(fused(module)[0].launches[0].global_size)

    assert [items(sharing) for sharing in (1, 2, 3, 6)] == [12, 6, 4, 2]


@covering(("is_safe", [False, True]), ("team", [1, 8]), ("queries, parts", [(9, 1), (8, 2)]))
def test_extreme_scores_stay_in_their_rows(is_safe, team, queries, parts):
    m = Model()
    q, k, v = operands(m, queries, 75, batch=(1, 1))
    bias = np.zeros((queries, 75), np.float32)
    bias[0, :70] = bias[1, 3:] = bias[2] = -np.inf
    bias[3, 40], bias[4, 74] = np.nan, np.inf
    bias[5], bias[6], bias[7] = np.arange(75) * 9, np.arange(75) * -9, np.finfo("f").min
    scores = m.Add(scores_of(m, q, k), m.input(value=bias))
    y = m.MatMul(safe_softmax(m, scores) if is_safe else m.Softmax(scores), v)
    result = check_knobs(m, [y], "attention", team=team, parts=parts).run(m.feeds)[y][0, 0]
    assert (not result[2:5].any()) if is_safe else np.isnan(result[2:5]).all()


@pytest.mark.parametrize("limit", ["max_num_threads=1", "max_shared_memory_per_block=0"])
def test_a_device_without_teams(limit):
    m = Model()
    q, k, v = operands(m)
    y = m.MatMul(m.Softmax(scores_of(m, q, k)), v)
    assert_fused(m.check(y, target=f"opencl -device=adreno -{limit}"))
