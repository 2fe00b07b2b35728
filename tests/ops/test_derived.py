"""Lazy constants give, box by box, what NumPy gives for the whole."""

import pickle

import numpy as np
import pytest
from attrs import evolve

from clmlc.frontends.weight_files import Extent, Stored
from clmlc.graph import constant, lazy
from clmlc.ops import movement
from clmlc.ops.cast_and_select import cast
from clmlc.ops.derived import derived
from clmlc.storage.placement import Placement
from tests.support.large_models import count_as_large


@pytest.fixture
def stored(monkeypatch, tmp_path):
    count_as_large(monkeypatch, piece=16)

    def store(array):
        order = np.argsort(array.strides)[::-1]
        (path := tmp_path / "weights").write_bytes(b"odd" + array.transpose(order).tobytes())
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return constant(
            Stored(Extent.of_file(path).part(3, None), array.shape, array.dtype, strides)
        )

    return store


def random_step(rng, node, array):
    axis, kind = int(rng.integers(array.ndim)), rng.integers(7)
    extent = array.shape[axis]
    if kind == 0:
        axes = rng.permutation(array.ndim).tolist()
        return movement.transpose(node, axes), array.transpose(axes)
    if kind == 1:
        shape, left = [], array.size
        for _ in range(rng.integers(4)):
            shape.append(rng.choice([n for n in range(1, 13) if left % n == 0]))
            left //= shape[-1]
        shape = rng.permutation([*shape, left])
        return movement.reshape(node, shape), array.reshape(shape)
    if kind == 2:
        cut = slice(extent // 3, None, rng.choice([1, 2, -1, -2]))
        return movement.slice_axes(node, {axis: cut}), array[(slice(None),) * axis + (cut,)]
    if kind == 3:
        other = array.take([0, 0, 0], axis) + 1
        parts = movement.concatenate([node, constant(other), node], axis)
        return parts, np.concatenate([array, other, array], axis)
    if kind == 4:
        indices = rng.integers(-extent, extent, (2, 3) if array.ndim < 4 else extent)
        return movement.Take(axis)(node, constant(indices)), array.take(indices, axis)
    if kind == 5:
        factors = rng.uniform(1, 2, (extent, *[1] * (array.ndim - axis - 1))).astype(array.dtype)
        return node * factors, array * factors
    return cast(node, "float32"), array.astype(np.float32)


def test_random_chains_of_ops(stored, rng):
    still_lazy = 0
    for _ in range(300):
        array = np.asarray(
            rng.standard_normal((6, 5, 12)), rng.choice([*"ef"]), rng.choice([*"CF"])
        )
        node = stored(array)
        for _ in range(rng.integers(1, 6)):
            node, array = random_step(rng, node, array)
        result = derived(node)
        still_lazy += result.lazy is not None
        np.testing.assert_array_equal(result.value, array, strict=True)
        for _ in range(4):
            box = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in array.shape)
            np.testing.assert_array_equal(result.read(box), array[box])
    assert still_lazy > 250


def test_a_deep_expression_is_not_read_by_each_of_its_paths(stored, rng):
    node = stored(array := rng.standard_normal((5, 7), np.float32))
    for _ in range(80):
        node = (node + node) * 0.5
    np.testing.assert_array_equal(derived(node).value, array)


def test_a_pickle_needs_no_file(stored, rng, tmp_path):
    array = rng.standard_normal((5, 7)).astype(np.float16)
    content = pickle.dumps(derived(movement.transpose(cast(stored(array), "float32"))))
    (tmp_path / "weights").unlink()
    assert pickle.loads(content).is_half
    np.testing.assert_array_equal(pickle.loads(content).value, array.T.astype("f"), strict=True)


@pytest.mark.parametrize("piece", [4, 16, 200, 10_000])
@pytest.mark.parametrize("shape", [(7, 45), (3, 2, 70), (10, 5, 3, 3), (131,)])
def test_packing_in_pieces(stored, rng, monkeypatch, shape, piece):
    monkeypatch.setattr(lazy, "PIECE_ELEMENTS", piece)
    node, rank = stored(array := rng.standard_normal(shape, np.float32)), len(shape)
    placements = [
        Placement(shape, dtype, axis, order)
        for dtype in ("float32", "float16")
        for axis in (None, *range(rank))
        for order in (None, (*range(1, rank), 0))
    ]
    for scope in ("global.texture", "global.texture-nhwc", "global.texture-weight"):
        placements += [evolve(p, scope=scope, wrap=8) for p in placements[2 : 2 * rank + 2]]
    for placement in placements:
        pieces = b"".join(bytes(piece.data) for piece in placement.pack_in_pieces(node))
        assert pieces == placement.pack(array).tobytes(), placement
