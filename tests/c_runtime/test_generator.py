"""The C runtime's generator, under the sanitizers."""

import functools
import json
from unittest import mock

import numpy as np
import pytest
from attrs import evolve

import clmlc
from clmlc.files import c_sources
from clmlc.frontends.language import protocol
from clmlc.frontends.language.description import LanguageSource
from clmlc.frontends.language.functions import attachments_of, functions_of
from clmlc.graph import constant
from clmlc.plan import Artifact, artifact
from clmlc.plan.blobs import Blob
from clmlc.runtime.module import artifact_of
from tests.support.c_programs import call, calls, layered, sanitized, succeed
from tests.support.decoders import seeded_decoder
from tests.support.paths import C_TESTS, ROOT

pytestmark = pytest.mark.needs("cc")

CONTEXT, CHUNK, POISON = 300, 128, 100
"""programs/generator.c counts chunks of this size."""


@functools.cache
def decoder():
    """One token is NaN, and is too unlikely ever to be chosen."""
    seeded = seeded_decoder(layers=1)
    embedding, output = seeded.embedding.value.copy(), seeded.output.value.copy()
    embedding[POISON], output[POISON] = np.nan, 0
    return evolve(seeded, embedding=constant(embedding), output=constant(output))


def numpy_logits(tokens):
    model, count = decoder(), len(tokens)

    def norm(x, factor):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + model.epsilon) * factor.value

    def product(x, linear):
        return x @ linear.weight.value.T

    def heads(x, linear, frequencies=None):
        x = product(x, linear).reshape(count, -1, 16).swapaxes(0, 1)
        if frequencies is not None:
            turned = (x[..., :8] + 1j * x[..., 8:]) * np.exp(
                1j * np.outer(range(count), frequencies)
            )
            x = np.concatenate([turned.real, turned.imag], -1)
        return x.repeat(model.heads // len(x), 0)

    x = model.embedding.value[tokens].astype(float)
    for layer in model.layers:
        h = norm(x, layer.attention_norm)
        query, key = (heads(h, linear, layer.frequencies) for linear in (layer.query, layer.key))
        weights = np.tril(np.exp(query @ key.swapaxes(1, 2) * model.score_scale))
        mixed = weights / weights.sum(-1, keepdims=True) @ heads(h, layer.value)
        x = x + product(mixed.swapaxes(0, 1).reshape(count, -1), layer.output)
        h = norm(x, layer.feed_norm)
        gate = product(h, layer.gate)
        x = x + product(gate / (1 + np.exp(-gate)) * product(h, layer.up), layer.down)
    return norm(x, model.final_norm) @ model.output.value.T


def greedy(tokens, count):
    for _ in range(count):
        tokens = [*tokens, int(numpy_logits(tokens)[-1].argmax())]
    return tokens


def stop_token():
    return greedy([0], 6)[-1]


@functools.cache
def compiled(precision="float32", has_checks=False):
    """With checks, the poison is a row that the embedding lacks, so each entry can fail."""
    shorter = evolve(decoder(), embedding=constant(decoder().embedding.value[:POISON]))
    with mock.patch("clmlc.frontends.language.functions.CHUNK", CHUNK):
        functions = functions_of(shorter if has_checks else decoder(), CONTEXT, precision)
    for function in functions.values() if has_checks else ():
        function.status = None
    module = clmlc.compile(functions, precision=precision)
    attachments = attachments_of(LanguageSource(decoder(), (7000, stop_token()), {}), CONTEXT)
    return Artifact(artifact_of(module).entries, {k: Blob.of(v) for k, v in attachments.items()})


def saved(model, folder):
    artifact.save(model, folder / "m.clmlc")
    return folder / "m.clmlc"


def sampled_in_python(module, prompt, count, temperature, top_k, top_p, seed):
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p or 1, "seed": seed}
    types = dict(zip(settings, ("float32", "int32", "float32", "uint32"), strict=True))
    module.set_state({name: np.array([value], types[name]) for name, value in settings.items()})
    tokens = list(prompt)
    for position in range(len(prompt) + count - 1):
        module.set_state({"token": np.int32([tokens[position]]), "position": np.int32([position])})
        chosen = module.entry(protocol.SAMPLE).run({})[protocol.NEXT].item()
        tokens += [chosen] * (position == len(tokens) - 1)
    return tokens


@pytest.mark.parametrize(
    ("options", "slack"),
    [
        ((), 1e-5),
        (("float32", True), 1e-5),
        pytest.param(("float16_acc32",), 0.02, marks=pytest.mark.slow),
    ],
)
def test_every_conversation_goes_on_as_from_a_fresh_start(tmp_path, options, slack):
    path = saved(compiled(*options), tmp_path)
    program, module = sanitized(C_TESTS / "generator.c"), clmlc.load(path)
    printed = succeed(program, path, stop_token(), POISON, **layered(tmp_path / "log")).stdout
    lines = printed.splitlines()
    assert len(lines) == 24 and calls(tmp_path / "log", "replay")
    for line in lines:
        temperature, top_k, top_p, seed, prompted, *tokens = map(json.loads, line.split())
        logits = numpy_logits(tokens[:-1])[prompted - 1 :]
        chosen = logits[range(len(logits)), tokens[prompted:]]
        assert (chosen >= np.sort(logits)[:, -(top_k or 1)] - slack).all(), line
        if temperature and not options:
            settings = temperature, top_k, top_p, seed
            assert tokens == sampled_in_python(module, tokens[:prompted], len(chosen), *settings)


def test_the_example_prints_tokens_up_to_a_stop(tmp_path):
    command = sanitized(c_sources() / "examples/generate.c"), saved(compiled(), tmp_path)
    expected = greedy([0], 6)[1:]
    printed = succeed(*command, 20, 0, 0).stdout
    assert list(map(int, printed.split())) == expected[: expected.index(stop_token())]
    profiled = succeed(*command, 20, 0, 0, CLML_PROFILING=1)
    assert profiled.stdout == printed and "Device time" in profiled.stderr
    assert "ids are 0 to 100" in call(*command, 20, 0, 101).stderr
    assert "Usage" in call(*command, 20, "warm", 1).stderr


def with_facts(model, *numbers):
    return evolve(model, attachments={protocol.FACTS: Blob.of(np.int32(numbers).tobytes())})


def with_entries(model, **sources):
    entries = {name: model.entries[source] for name, source in sources.items()}
    return evolve(model, entries=entries)


MISFITS = {
    "1 This is no language model": lambda m: evolve(m, attachments={}),
    "attachment 'language_model'": lambda m: with_facts(m, CONTEXT),
    "2 The language model's attachment": lambda m: with_facts(m, -1, 101),
    "entry 'sample'": lambda m: with_entries(m, decode="decode", prefill="prefill"),
    "entry 'decode'": lambda m: with_entries(m, decode="score", sample="sample", prefill="prefill"),
    "entry 'prefill'": lambda m: with_entries(m, decode="decode", sample="sample", prefill="score"),
    "state 'temperature'": lambda m: with_entries(
        m, decode="decode", sample="decode", prefill="prefill"
    ),
}


@pytest.mark.parametrize("words", MISFITS)
def test_a_model_that_does_not_fit_is_refused(tmp_path, words):
    path = saved(MISFITS[words](compiled()), tmp_path)
    assert words in succeed(sanitized(C_TESTS / "generator.c"), path).stdout


@pytest.mark.slow
def test_the_benchmark_prints_the_rates_that_fit_the_context(tmp_path):
    model = seeded_decoder(layers=1)
    entries = artifact_of(clmlc.compile(functions_of(model, 512, "float32"))).entries
    path = saved(with_facts(Artifact(entries), 512, model.vocabulary), tmp_path)
    program = sanitized(ROOT / "benchmarks/generation.c")
    figures = json.loads(succeed(program, path, 1).stdout)
    assert figures.pop("device") and figures.pop("decode_128_after_4000") is None
    assert {"prefill_512", "decode_128", "sample_128"} < {k for k, v in figures.items() if v > 0}
