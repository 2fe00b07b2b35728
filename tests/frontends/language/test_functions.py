"""What the entries of a language model store, and in which types."""

import numpy as np
import pytest
from attrs import evolve

import clmlc
from clmlc.frontends.language.description import Linear
from clmlc.frontends.language.functions import functions_of
from clmlc.graph import constant
from clmlc.plan import Role
from clmlc.runtime.module import artifact_of
from clmlc.testing import assert_close
from tests.support.decoders import seeded_decoder
from tests.support.language_runs import device_logits, interpreted_logits
from tests.support.sweeps import mostly_slow
from tests.support.targets import TEXTURES

TOKENS = np.random.default_rng(0).integers(101, size=21).tolist()


def compiled(decoder, precision="float16_acc32", **options):
    functions = functions_of(decoder, 96, precision, options.get("weights"))
    return clmlc.compile(functions, precision=precision, **options)


def times(factor, node):
    return constant(node.value * np.float32(factor))


@mostly_slow("precision", ["float16_acc32", "float16"], quick=[0])
def test_activations_beyond_a_half_need_no_pins(precision):
    """The residual, a gated product and the result of one norm all pass 65,504."""
    decoder = seeded_decoder(layers=3)
    first, second, third = decoder.layers
    grown = {name: Linear(times(700, getattr(first, name).weight)) for name in ("gate", "up")}
    second = evolve(second, feed_norm=times(4e4, second.feed_norm))
    decoder = evolve(decoder, layers=(evolve(first, **grown), second, third))
    module, expected = compiled(decoder, precision), interpreted_logits(decoder, TOKENS)
    assert_close(device_logits(module, TOKENS), expected, 1e-2)
    module.set_state({"token": TOKENS[-1:], "position": [len(TOKENS) - 1]})
    assert module.entry("decode").run({})["next"] == expected[-1].argmax()
    storage = {tensor.name: tensor.storage for tensor in module.entry("prefill").tensors}
    assert [storage[f"layers.{n}.feed_norm"] for n in (0, 1)] == ["float16", "float32"]


@pytest.mark.parametrize("precision", ["float32", "float16_acc32", "float16"])
def test_the_cache_and_the_weights_follow_the_precision(precision):
    module, wanted = compiled(seeded_decoder(layers=1), precision), precision[:7]
    assert [tensor.dtype for tensor in module.state if "cache" in tensor.name] == [wanted]
    for name in module.entries:
        constants = [t for t in module.entry(name).tensors if t.role is Role.CONSTANT]
        assert {t.storage for t in constants if min(t.shape) > 8 and t.shape[1:]} == {wanted}


def test_entries_share_each_packed_weight():
    plans = artifact_of(compiled(seeded_decoder(), weights="int4")).entries
    words = {
        name: {(id(t.data), t.scope) for t in plan.tensors if t.storage == "uint32" and t.data}
        for name, plan in plans.items()
    }
    assert len(words["decode"]) >= 12
    assert words["sample"] >= words["decode"] == words["prefill"] | words["score"]


@pytest.mark.parametrize(
    ("vocabulary", "limit"), [(4000, ""), (4001, ""), (4003, " -max_allocation=600000")]
)
def test_entries_and_a_tied_table_share_each_float_weight(vocabulary, limit):
    decoder = seeded_decoder(128, 1, hidden=1024, vocabulary=vocabulary)
    decoder = evolve(decoder, output=decoder.embedding)
    module = compiled(decoder, target=TEXTURES + limit)
    tensors = (t for plan in artifact_of(module).entries.values() for t in plan.tensors)
    stored = {(id(t.data), t.scope): t.nbytes for t in tensors if t.role is Role.CONSTANT}
    assert sum(stored.values()) < 1.02 * 2 * 128 * (4000 + 3 * 1024 + 384)
    assert_close(device_logits(module, TOKENS), interpreted_logits(decoder, TOKENS), 3e-3)


def test_a_layer_takes_ten_launches_and_a_step_has_no_check():
    two, three = (compiled(seeded_decoder(layers=n), weights="int4") for n in (2, 3))
    assert len(three.steps) - len(two.steps) <= 10
    assert not artifact_of(three).entries["decode"].faults
