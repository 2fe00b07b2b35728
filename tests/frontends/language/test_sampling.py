"""The choice of a token, on the device."""

import functools
import itertools

import numpy as np
import pytest

import clmlc
from clmlc.frontends.language import protocol, sampling
from clmlc.frontends.language.functions import functions_of
from clmlc.graph import Function, Input, Node, TensorType
from clmlc.runtime.module import artifact_of
from tests.support.decoders import seeded_decoder
from tests.support.targets import TEXTURES

TYPES = {
    "position": "int32",
    "temperature": "float32",
    "top_k": "int32",
    "top_p": "float32",
    "seed": "uint32",
}
SMALL, HUGE = 203, float(np.finfo(np.float32).max)
SIZES = [SMALL, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 50_257, 262_144))]


@functools.cache
def sampler(vocabulary):
    logits = Node(Input(), (), TensorType((1, vocabulary), "float32"), "logits")
    settings = [Node(Input(), (), TensorType((1,), dtype), name) for name, dtype in TYPES.items()]
    outputs = {
        "weights": sampling.kept_weights(logits, *settings[1:4]),
        "drawn": sampling.drawn(logits, *settings),
        "likeliest": sampling.likeliest(logits),
    }
    return clmlc.compile(Function([logits, *settings], outputs), TEXTURES)


def choose(logits, temperature=1, top_k=0, top_p=1, position=0, seed=0):
    values = position, temperature, top_k, top_p, seed
    inputs = {n: np.array([x], t) for (n, t), x in zip(TYPES.items(), values, strict=True)}
    results = sampler(len(logits)).run({"logits": np.float32([logits]), **inputs})
    weights = results["weights"][0]
    assert not weights[len(logits) :].any() or results["drawn"] == protocol.NO_TOKEN
    return weights[: len(logits)], results["drawn"].item(), results["likeliest"].item()


def expected_weights(logits, temperature=1, top_k=0, top_p=1):
    logits = np.float32(logits).astype(float)
    weights = np.exp((logits - logits.max()) / temperature)
    if 0 < top_k < len(logits):
        weights[logits < np.sort(logits)[-top_k]] = 0
    rising = np.sort(weights)
    dropped = np.searchsorted(rising.cumsum(), (1 - top_p) * rising.sum(), "right")
    return np.where(weights < rising[min(dropped, len(rising) - 1)], 0, weights)


def assert_keeps(logits, temperature, top_k, top_p):
    weights, drawn, likeliest = choose(logits, temperature, top_k, top_p)
    # Sums of float32 can move a cut that is this near to a token's edge.
    nearly = (top_p, top_p) if top_p == 1 else (top_p - 1e-6, top_p + 1e-6)
    fewest, most = (expected_weights(logits, temperature, top_k, p) for p in nearly)
    assert (weights[fewest > 1e-37] > 0).all() and not weights[most == 0].any()
    np.testing.assert_allclose(weights[weights > 0], most[weights > 0], 3e-5, 1e-37)
    assert weights[drawn] > 0 and likeliest == np.float32(logits).argmax()


@pytest.mark.portable
@pytest.mark.parametrize("vocabulary", SIZES)
def test_it_keeps_what_a_sort_keeps(rng, vocabulary):
    ks = 0, 1, 2, 40, vocabulary // 2, vocabulary - 1, vocabulary, 2**31 - 1
    for top_k, top_p in itertools.product(ks, (1, 0.95, 0.5, 0.01, 1e-20)):
        logits = rng.standard_normal(vocabulary) * rng.choice([0.3, 4]) + rng.choice([-40, 0, 9])
        assert_keeps(logits, rng.choice([0.25, 0.75, 1, 3]), top_k, top_p)


def test_it_keeps_what_transformers_keeps(rng):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    for temperature, top_k, top_p in itertools.product((0.6, 1.7), (3, 50, 999), (0.2, 0.9, 1.0)):
        logits = np.float32(rng.standard_normal(SMALL) * 2)
        scores = transformers.TemperatureLogitsWarper(temperature)(None, torch.tensor(logits)[None])
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
        weights = choose(logits, temperature, top_k, top_p)[0]
        np.testing.assert_allclose(weights / weights.sum(), scores.softmax(-1)[0], 1e-5)


@pytest.mark.portable
def test_awkward_logits(rng):
    normal, steps = rng.standard_normal(SMALL), rng.permutation(SMALL).astype(np.uint32)
    cases = [
        normal.round(),
        np.zeros(SMALL),
        np.where(normal > 0, 0.0, -0.0) - (steps % 3 == 0),
        np.where(normal > 1, normal, -np.inf),
        np.where(steps == 7, -HUGE, -np.inf),
        np.where(steps < 3, HUGE, np.where(steps < 9, -HUGE, normal * 1e30)),
        # Neighbours among the floats.
        (steps + np.float32(20).view(np.uint32)).view(np.float32),
        (steps + np.float32(-20).view(np.uint32)).view(np.float32),
    ]
    for logits, top_k, top_p in itertools.product(cases, (0, 1, 5, 77, SMALL - 1), (1, 0.7)):
        assert_keeps(logits, 1, top_k, top_p)


@pytest.mark.portable
def test_extreme_temperatures_and_infinities(rng):
    logits = rng.standard_normal(SMALL) * 30
    logits[::2] = -np.inf
    for temperature in (1e-45, 1e-38, 1e-12):
        weights, drawn, _ = choose(logits, temperature)
        assert weights.nonzero()[0].tolist() == [drawn] == [logits.argmax()]
    np.testing.assert_allclose(choose(logits, HUGE)[0], np.isfinite(logits), 1e-6)
    assert choose(logits, HUGE, top_k=1)[1] == logits.argmax()
    logits[[5, 100]] = np.inf
    assert {choose(logits, 1, 9, 0.9, position)[1] for position in range(20)} == {5, 100}
    assert choose(logits)[2] == 5


@pytest.mark.portable
@pytest.mark.parametrize("vocabulary", SIZES)
def test_broken_logits_give_no_token(rng, vocabulary):
    for place, top_k in itertools.product((0, vocabulary // 2, vocabulary - 1), (0, 1)):
        logits = rng.standard_normal(vocabulary)
        logits[vocabulary // 3], logits[place] = np.inf, np.nan
        assert choose(logits, top_k=top_k)[1:] == (-1, -1)
    assert choose(np.full(vocabulary, -np.inf))[1:] == (-1, -1)


@pytest.mark.parametrize(
    ("varied", "settings", "draws"),
    [
        ("position", (0.8, 30, 0.9), 1500),
        pytest.param("seed", (0.8, 30, 0.9), 8000, marks=pytest.mark.slow),
        pytest.param("position", (2, 0, 1), 8000, marks=pytest.mark.slow),
    ],
)
def test_draws_have_the_distribution(varied, settings, draws):
    logits = np.random.default_rng(0).standard_normal(SMALL)
    tokens = [choose(logits, *settings, **{varied: n})[1] for n in range(draws)]
    assert tokens[:9] == [choose(logits, *settings, **{varied: n})[1] for n in range(9)]
    weights = expected_weights(logits, *settings)
    counts, expected = np.bincount(tokens, minlength=SMALL), draws * weights / weights.sum()
    kept, freedom = weights > 0, np.count_nonzero(weights) - 1
    assert not counts[~kept].any()
    chi_squared = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert abs(chi_squared - freedom) < 3.5 * (2 * freedom) ** 0.5


def test_half_precision_leaves_a_step_s_choice_in_float32():
    function = functions_of(seeded_decoder(layers=1), 16, "float16")[protocol.SAMPLE]
    plan = artifact_of(clmlc.compile(function, TEXTURES, precision="float16")).first
    halves = [t for t in plan.tensors if t.is_temporary and t.storage == "float16"]
    assert halves == []


def test_feeding_no_token_is_harmless():
    function = functions_of(seeded_decoder(layers=1), 16, "float32")[protocol.DECODE]
    module, chosen = clmlc.compile(function), []
    for token in (3, protocol.NO_TOKEN, 3):
        module.set_state({protocol.TOKEN: np.int32([token]), protocol.POSITION: np.int32([0])})
        chosen.append(module.run({})[protocol.NEXT].item())
    assert chosen[0] == chosen[2] and 0 <= chosen[1] < 101
