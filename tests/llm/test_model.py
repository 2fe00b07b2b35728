"""The loop, on a tiny model, against the same model in NumPy."""

import threading
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import clmlc
from clmlc.frontends.language.functions import CHUNK
from clmlc.llm import ContextFullError, load
from clmlc.runtime.module import Module, internals
from clmlc.runtime.remote import session as sessions
from tests.support.chat_models import (
    CONTEXT,
    OPTIONS,
    expected_answer,
    expected_logits,
    expected_tokens,
    with_attachments,
    write_model,
)
from tests.support.small_models import tanh_module
from tests.support.vocabularies import sentencepiece

IDS = np.random.default_rng(0).integers(400, size=CONTEXT).tolist()
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def shared(saved):
    return load(saved)


@pytest.fixture
def model(shared):
    shared.module.reset()
    return shared


@pytest.fixture
def calls(monkeypatch):
    """The names of the entries that ran, and of the other calls that wait for the device."""
    names = []

    def spy(method):
        real = getattr(Module, method)

        def call(self, *arguments):
            names.append(self.entries[0] if method == "run" else method)
            return real(self, *arguments)

        monkeypatch.setattr(Module, method, call)

    for method in ("run", "set_state", "get_state", "reset"):
        spy(method)
    return names


def check_greedy(model, prompt=IDS[:20], count=6):
    assert list(model.generate_tokens(prompt, count, 0)) == expected_tokens(prompt, count)


@pytest.mark.parametrize("count", [1, 13, 128, CONTEXT])
def test_logits_start_from_an_empty_cache(model, count):
    check_greedy(model, IDS[::-1][:30])
    logits = model.logits(np.array(IDS[:count]))
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, expected_logits(IDS[:count]), atol=1e-4)
    check_greedy(model, IDS[: min(count + 1, 150)])


@pytest.mark.parametrize(
    ("count", "chunks", "steps"),
    [(1, 0, 0), (3, 0, 2), (20, 1, 0), (CHUNK + 3, 1, 2), (CHUNK + 20, 2, 0)],
)
def test_a_prompt_goes_in_chunks_and_a_token_costs_one_run(model, calls, count, chunks, steps):
    answer = model.generate_tokens(IDS[:count], 9, temperature=0)
    first = next(answer)
    assert Counter(calls) == Counter(
        prefill=chunks, decode=steps + 1, set_state=calls.count("set_state")
    )
    assert model.ending is None
    calls.clear()
    assert [first, *answer] == answer.tokens == expected_tokens(IDS[:count], 9)
    assert calls == ["decode"] * 8
    assert model.ending == answer.ending == "max_tokens"


def test_text_continues_its_prompt(model):
    tokenizer = sentencepiece()
    for text in ("", "Hello", "the the", "The user", "1 23"):
        ids = tokenizer.encode(text).ids
        assert model.encode(text) == ids
        whole = ids + expected_tokens(ids, 12)
        continued = text + "".join(model.generate(text, 12, temperature=0))
        assert continued == tokenizer.decode(whole) == model.decode(whole)


def test_a_chat_reuses_its_cache(model, calls):
    question = "Hello " * 4
    first = model.chat(messages := [{"role": "user", "content": question}], 5, temperature=0)
    text = "".join(first)
    assert text == expected_answer([question], 5)
    messages += [{"role": "assistant", "content": text}, *HELLO]
    second = model.chat(messages, 5, temperature=0)
    assert "".join(second) == expected_answer([question, text, "Hello"], 5)
    assert second.reused >= len(first.prompt) > first.reused == 0
    calls.clear()
    assert list(model.chat(messages, 1, temperature=0)) == list(model.chat(messages, 1, 0))
    assert calls == ["set_state", "decode"] * 2
    assert "".join(model.chat(HELLO, 5, temperature=0)) == expected_answer(["Hello"], 5)


def test_sampling_follows_its_settings(model):
    def drawn(**settings):
        return list(model.generate_tokens(IDS[:20], 10, **{"temperature": 2, **settings}))

    assert drawn(seed=2**32 - 1) == drawn(seed=2**32 - 1) != drawn(seed=1)
    assert drawn() != drawn()
    greedy = expected_tokens(IDS[:20], 10)
    assert drawn(top_k=1) == drawn(top_p=1e-300) == drawn(temperature=1e-19) == greedy
    tokens = drawn(top_k=3, seed=0)
    best = np.argsort(expected_logits(IDS[:20] + tokens)[19:-1])[:, -3:]
    assert tokens != greedy
    assert all(token in row for token, row in zip(tokens, best, strict=True))


def test_a_stop_token_ends_an_answer_and_is_left_out(saved, shared, tmp_path):
    tokens = expected_tokens(IDS[:20], 4)
    facts = np.int32([CONTEXT, shared.vocabulary_size, 4, tokens[3]]).tobytes()
    model = load(with_attachments(saved, tmp_path / "m.clmlc", {"language_model": facts}))
    assert list(model.generate_tokens(IDS[:20], temperature=0)) == tokens[:3]
    assert model.ending == "stop"


def test_a_full_context_is_an_error_after_the_text(model):
    ids, pieces = model.encode(text := "\1" * (CONTEXT - 8) + "a"), []
    whole = ids + expected_tokens(ids, CONTEXT - len(ids) + 1)
    with pytest.raises(ContextFullError, match=f"context of {CONTEXT} tokens is full"):
        pieces.extend(model.generate(text, temperature=0))
    assert text + "".join(pieces) == sentencepiece().decode(whole)
    assert model.ending == "context"
    check_greedy(model, IDS, 1)
    with pytest.raises(ContextFullError, match=f"the prompt alone has {CONTEXT + 1}"):
        model.generate_tokens([*IDS, 1])


def test_closing_and_cancelling(model):
    for end in (lambda answer: answer.close(), lambda _: model.cancel()):
        answer = model.generate_tokens(IDS[:30], temperature=0)
        next(answer)
        end(answer)
        assert (list(answer), model.ending) == ([], "cancelled")
        check_greedy(model)
    model.cancel()
    check_greedy(model)


def test_another_thread_cancels_between_chunks(model, calls, monkeypatch):
    def run_and_cancel(self, inputs, run=Module.run):
        (thread := threading.Thread(target=model.cancel)).start()
        thread.join()
        return run(self, inputs)

    with monkeypatch.context() as patch:
        patch.setattr(Module, "run", run_and_cancel)
        assert list(model.generate_tokens(IDS[:150])) == []
    assert (calls, model.ending) == (["prefill"], "cancelled")
    check_greedy(model, IDS[:150])


@pytest.mark.parametrize("is_inside", [True, False])
def test_an_interrupt(model, monkeypatch, is_inside):
    def interrupted(self, inputs, run=Module.run):
        run(self, inputs)
        own = internals(self)
        if is_inside:
            with own.shared.ledger.running(own.plan):
                raise KeyboardInterrupt
        raise KeyboardInterrupt

    answer = model.generate_tokens(IDS[:20], temperature=0)
    first = next(answer)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Module, "run", interrupted)
        next(answer)
    assert (list(answer), model.ending) == ([], "cancelled")
    check_greedy(model, [*IDS[:20], first])


def test_generations_take_turns_without_harm(model):
    def started():
        hot = [model.generate_tokens(IDS[:20], 8, 2, seed=seed) for seed in (1, 2)]
        return [*hot, model.generate_tokens(IDS[5:40], 8, 0)]

    alone, rows = list(map(tuple, started())), []
    for row in zip(*started(), strict=True):
        rows.append(row)
        model.logits(IDS[50:53])
    assert list(zip(*rows, strict=True)) == alone
    answers = started()
    threads = [threading.Thread(target=list, args=[answer]) for answer in answers]
    for act in ("start", "join"):
        for thread in threads:
            getattr(thread, act)()
    assert [tuple(answer.tokens) for answer in answers] == alone


def test_a_nan_fails_its_own_generation_only(tmp_path):
    weights = load_file(path := write_model(tmp_path) / "model.safetensors")
    weights["model.embed_tokens.weight"][bad := 401] = np.nan
    save_file(weights, path)
    model = load(tmp_path, **OPTIONS)
    for temperature in (0, 1):
        with pytest.raises(clmlc.RunError, match="NaN for the token after 31 others"):
            next(model.generate_tokens([*IDS[:20], bad, *IDS[:10]], temperature=temperature))
        check_greedy(model, IDS[:3], 20)
    assert np.isnan(model.logits([1, 2, 3, bad])[3]).all()
    check_greedy(model, [1, 2])


def test_using_the_module_does_not_spoil_the_next_answer(model):
    check_greedy(model)
    model.module.reset()
    check_greedy(model)


@pytest.mark.needs("cc")
@pytest.mark.parametrize("link", [pytest.param("native", marks=pytest.mark.slow), "adb"])
def test_the_call_after_a_lost_link_works(saved, desk, link):
    desk.plug()
    model = load(saved, device=link)
    assert link in model.device.link
    answer = model.generate_tokens(IDS[:20], temperature=0)
    assert [next(answer), next(answer)] == expected_tokens(IDS[:20], 2)
    runner = sessions.session(link)._process
    runner.kill()
    runner.wait()
    with pytest.raises(clmlc.DeviceError) as failure:
        next(answer)
    assert "reset()" not in str(failure.value)
    assert model.ending == "error"
    check_greedy(model)
    np.testing.assert_allclose(model.logits(IDS[:9]), expected_logits(IDS[:9]), atol=1e-4)


@pytest.mark.slow
@pytest.mark.needs("cc", "ssh", "sshd", "ssh-keygen")
def test_over_ssh(saved, server):
    check_greedy(load(saved, device=server.address))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.generate([1, 2]), "as a str"),
        (lambda m: m.generate("\ud800"), "lone surrogate"),
        (lambda m: m.generate("a", max_tokens=-1), "max_tokens must"),
        (lambda m: m.generate("a", max_tokens=2.5), "max_tokens must"),
        (lambda m: m.generate("a", temperature=float("nan")), "temperature must"),
        (lambda m: m.generate("a", temperature="hot"), "temperature must"),
        (lambda m: m.generate("a", top_k=True), "top_k must"),
        (lambda m: m.chat(HELLO, top_p=0), "top_p must"),
        (lambda m: m.chat(HELLO, seed=2**32), "seed must"),
        (lambda m: m.chat("Hello"), "as a list"),
        (lambda m: m.chat([]), "as a list"),
        (lambda m: m.chat([*HELLO, "Hello"]), r"messages\[1\] must be a dict"),
        (lambda m: m.chat([{"role": "user", "content": ["a"]}]), "are text"),
        (lambda m: m.chat([{"role": "user", "content": b"a"}]), "only what JSON can"),
        (lambda m: m.chat(HELLO, variables=3), "must be a dict"),
        (lambda m: m.generate_tokens([]), "prompt is empty"),
        (lambda m: m.generate_tokens("a"), "list of ids"),
        (lambda m: m.generate_tokens([-1]), "whole number from 0"),
        (lambda m: m.logits([m.vocabulary_size]), "whole number from 0"),
        (lambda m: m.logits([[1]]), "whole number from 0"),
        (lambda m: m.logits([1] * (CONTEXT + 1)), "is full"),
        (lambda m: m.decode([1.0]), "whole number from 0"),
    ],
)
def test_bad_arguments_fail_at_the_call(shared, calls, call, message):
    with pytest.raises((clmlc.InputError, clmlc.OptionError), match=message):
        call(shared)
    assert calls == []


def test_nothing_asked_runs_nothing(shared, calls):
    assert list(shared.generate("a", max_tokens=0)) == []
    assert shared.logits([]).shape == (0, shared.vocabulary_size)
    assert calls == []


def test_a_model_says_what_it_lacks(saved, tmp_path):
    model = load(with_attachments(saved, tmp_path / "a.clmlc", {"chat_template.jinja": None}))
    with pytest.raises(clmlc.ModelError, match="no chat template"):
        model.chat(HELLO)
    model = load(with_attachments(saved, tmp_path / "b.clmlc", {"tokenizer.json": None}))
    with pytest.raises(clmlc.ModelError, match="no tokenizer"):
        model.generate("a")
    check_greedy(model)
    for other in (tanh_module(), clmlc.load(saved).entry("decode")):
        with pytest.raises(clmlc.ModelError, match="not a whole language model"):
            load(other)


def test_a_saved_model_keeps_its_options(saved):
    assert load(saved, CONTEXT, precision="float32").context == CONTEXT
    with pytest.raises(clmlc.OptionError, match="its context cannot change"):
        load(saved, context=64)
    with pytest.raises(clmlc.OptionError, match="Unknown option 'contxt'"):
        load(saved, contxt=64)
