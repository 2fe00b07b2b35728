"""A large model's weight is scanned, rounded and packed once, however many entries have it."""

import numpy as np
import pytest
from attrs import evolve

import clmlc
from clmlc.frontends.weight_files import Stored
from clmlc.graph import Function, Input, Node, TensorType, constant
from clmlc.graph.lazy import Borrowed
from clmlc.ops import movement
from clmlc.ops.derived import derived
from clmlc.ops.matmul import matmul
from clmlc.passes import sampled_weights
from clmlc.passes.weights import of_rows
from tests.support.gguf_blocks import BLOCK_TYPES, random_tensor, tensor_in


def entry(weights):
    x = Node(Input(), (), TensorType((1, weights[0].shape[1]), "float32"), "x")
    y = matmul(x, movement.transpose(movement.concatenate(weights, 0)))
    return Function([x], {"y": evolve(y, name="y")})


@pytest.mark.parametrize(("kind", "weights"), [("Q4_0", None), ("Q5_K", None), ("F16", "int4")])
def test_more_entries_read_no_more(tmp_path, monkeypatch, rng, kind, weights):
    values, read, sizes = rng.standard_normal((1024, 512)).astype(np.float16), Stored.read, []

    def counted(self, box):
        sizes.append((array := read(self, box)).nbytes)
        return array

    def tensor(seed):
        if kind == "F16":
            return tensor_in(tmp_path / str(seed), values, values.shape, kind)
        return random_tensor(tmp_path, kind, values.shape, seed)[0]

    def bytes_read(names):
        sizes.clear()
        shared = [tensor(0), tensor(1)]
        functions = {name: entry(shared) for name in names}
        clmlc.compile(functions, precision="float16_acc32", weights=weights)
        return sum(sizes)

    monkeypatch.setattr(Stored, "read", counted)
    assert 0 < bytes_read("abcd") <= 1.02 * bytes_read("ab")


def test_only_equal_recipes_share_an_identity(rng):
    a, b = (constant(Borrowed(rng.standard_normal((128, 256), np.float32))) for _ in range(2))

    def identities():
        rows = [movement.Take(0)(a, constant(np.arange(n, n + 99))) for n in (0, 1)]
        joined = [movement.concatenate(parts, 0) for parts in ([a, b], [b, a], [a, a])]
        made = [*map(movement.transpose, (a, b)), a * 0.0, a * -0.0, a + 0.0, *rows, *joined]
        return [derived(node).lazy.identity for node in made]

    assert identities() == identities() and len(set(identities())) == 10


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_ceilings_hold_where_only_a_sample_is_read(tmp_path, kind):
    weight, values, _ = random_tensor(tmp_path, kind, (1025, 512))
    assert sampled_weights.sample_of(weight).shape == (64, 512)
    found, exact = of_rows(weight), of_rows(constant(values))
    assert found.usual_gain == pytest.approx(exact.usual_gain, rel=0.15)
    assert 1 <= found.largest_gain / exact.largest_gain < 3
    assert 1 <= sampled_weights.peak_of(weight) / np.abs(values).max() < 1.3
