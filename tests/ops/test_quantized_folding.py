"""A weight stays quantised through what is folded into it, and keeps its values."""

import numpy as np
import pytest

from clmlc.errors import ModelError
from clmlc.graph import constant, lazy
from clmlc.graph.interpreter import evaluate
from clmlc.graph.quantized import grid_of, quantized_of
from clmlc.ops import movement
from clmlc.ops.cast_and_select import cast
from clmlc.ops.derived import derived
from clmlc.ops.quantization import dequantize, dequantize_blocks


def weight(shape, blocks, seed=0, high=16):
    random, grid = np.random.default_rng(seed), grid_of(shape, blocks)
    codes, zeros = (random.integers(high, size=size, dtype=np.uint8) for size in (shape, grid))
    scales = random.uniform(-1, 1, grid).astype(np.float32)
    return dequantize_blocks(*map(constant, (codes, scales, zeros)), blocks)


def blocks_after_folding(node):
    folded = derived(node)
    np.testing.assert_allclose(folded.value, evaluate([node], {})[0], rtol=1e-6)
    return quantized_of(folded) and quantized_of(folded).blocks


def test_blocks_follow_numpy():
    node = weight((3, 7), (1, 4))
    codes, scales, zeros = (arg.value.astype(np.float32) for arg in node.args)
    expected = (codes - zeros.repeat(4, 1)[:, :7]) * scales.repeat(4, 1)[:, :7]
    np.testing.assert_array_equal(derived(node).value, expected)
    np.testing.assert_array_equal(evaluate([node], {})[0], expected)


@pytest.mark.parametrize(
    ("change", "blocks"),
    [
        (movement.transpose, (16, 1)),
        (lambda w: movement.slice_axes(w, {1: slice(0, 41)}), (1, 16)),
        (lambda w: movement.slice_axes(w, {1: slice(8, 41), 0: slice(None, None, -2)}), (1, 8)),
        (lambda w: movement.slice_axes(w, {1: slice(3, 41)}), None),
        (lambda w: movement.reshape(w, (6, 1, 48, 1)), (1, 1, 16, 1)),
        (lambda w: movement.reshape(w, (2, 3, 6, 8)), (1, 1, 2, 8)),
        (lambda w: movement.reshape(w, (12, 24)), (1, 8)),
        (lambda w: movement.Take(0)(w, constant([[5, 0], [-1, 2]])), (1, 1, 16)),
        (lambda w: movement.concatenate([w, weight((5, 48), (5, 48))], 0), (1, 16)),
        (lambda w: movement.concatenate([w, weight((6, 13), (1, 8))], 1), (1, 8)),
        (lambda w: movement.concatenate([w, constant(np.ones((1, 48), "f"))], 0), None),
        (lambda w: np.arange(6).reshape(6, 1) * w / 3, (1, 16)),
        (lambda w: w + 1, None),
    ],
)
def test_the_blocks_that_are_left(change, blocks):
    assert blocks_after_folding(change(weight((6, 48), (1, 16)))) == blocks


def random_move(node, random):
    rank, axis = node.type.rank, int(random.integers(node.type.rank))
    extent = node.shape[axis]
    match random.integers(6):
        case 0:
            return movement.transpose(node, random.permutation(rank).tolist())
        case 1:
            start = int(random.integers(extent)) // 4 * 4
            return movement.slice_axes(node, {axis: slice(start, None, random.choice([1, 1, -1]))})
        case 2:
            shape, rest = [], node.type.size
            for _ in range(random.integers(3)):
                shape.append(random.choice([n for n in range(1, 50) if rest % n == 0]))
                rest //= shape[-1]
            return movement.reshape(node, random.permutation([*shape, rest]))
        case 3:
            return movement.Take(axis)(node, constant(random.integers(extent, size=5)))
        case 4:
            blocks = tuple(int(random.choice([1, 4, 6, n])) for n in node.shape)
            return movement.concatenate([node, weight(node.shape, blocks, 1)], axis)
    return node * random.uniform(1, 2, (extent, *(1,) * (rank - axis - 1)))


@pytest.mark.parametrize("fewest_lazy", [2, lazy.FEWEST_LAZY_ELEMENTS])
def test_random_moves_keep_the_values(monkeypatch, fewest_lazy):
    monkeypatch.setattr(lazy, "FEWEST_LAZY_ELEMENTS", fewest_lazy)
    random, kept = np.random.default_rng(0), 0
    for _ in range(400):
        shape = tuple(random.choice([1, 3, 8, 12, 26], random.integers(1, 4)).tolist())
        node = weight(shape, tuple(int(random.choice([1, 4, 8, n, n])) for n in shape))
        for _ in range(3):
            node = random_move(node, random)
        kept += bool(blocks_after_folding(node))
    assert kept > 150


@pytest.mark.parametrize(
    ("values", "field"),
    [(np.int8([-8, 7]), (4, -8)), (np.int8([0, 8]), (8, -128)), (np.uint8([0, 15]), (4, 0))],
)
def test_the_codes_decide_the_bits(values, field):
    node = dequantize(constant(values), constant(0.5, "float16"), constant(0, values.dtype))
    assert quantized_of(derived(cast(node, "float32"))).field == field


@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_a_scale_must_be_finite(scale):
    node = dequantize(constant(np.int8([1, 2])), constant(scale, "float32"), constant(0, "int8"))
    with pytest.raises(ModelError, match=r"scale .* is not finite"):
        derived(node)
