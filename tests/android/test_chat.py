"""The Android library's chat against Python's."""

import json
import sys
from base64 import b64decode, b64encode
from datetime import date

import pytest
import tokenizers

import clmlc.llm
from tests.support.chat_models import expected_answer, saved_model, with_attachments
from tests.support.chat_templates import EACH, FAMILIES, NAMED, messages_of, text_attachments
from tests.support.jvm import java, needs_jdk
from tests.support.vocabularies import (
    CHATML,
    NOT_FLAGGED,
    SPECIAL,
    awkward_text,
    byte_level,
    gguf_metadata,
    sentencepiece,
    tokenizer_of,
)

pytestmark = needs_jdk


def from_gguf():
    """It puts a space after every control token too."""
    return tokenizer_of(gguf_metadata(sentencepiece()))


def by_words():
    """As real byte-level ones, it joins nothing across the end of a word."""
    return tokenizer_of(gguf_metadata(byte_level(), pre="qwen2"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return saved_model(tmp_path_factory.getbasetemp())


def coded(text):
    return b64encode(text.encode()).decode()


def answers(path, count, temperature, system, *texts):
    """Each one's ending and pieces, which must be Python's."""
    printed = java("ChatTurns", path, count, temperature, system, *texts, PYTHON=sys.executable)
    model, turns = clmlc.llm.load(path), []
    for text, line in zip(texts, printed.splitlines(), strict=True):
        pieces = list(model.chat(messages_of(system, [*turns, text]), count, temperature, seed=7))
        assert line.split() == [model.ending.upper(), *map(coded, pieces)]
        turns += text, "".join(pieces)
    return turns


def prompts(saved, folder, cases):
    """The text and the ids of each (model, thinks, system, turns), or its error and None."""
    lines = (
        [str(path), str(thinks), "-" if system is None else coded(system), *map(coded, turns)]
        for path, thinks, system, turns in cases
    )
    (folder / "cases").write_text("".join("\t".join(line) + "\n" for line in lines))
    printed = java("ChatPrompts", saved, folder / "cases", PYTHON=sys.executable)
    pairs = (line.split(" ", 1) for line in printed.splitlines())
    return [(b64decode(text).decode(), json.loads(ids)) for text, ids in pairs]


def each_family(saved, folder, tokenizer, conversations):
    """Each conversation's messages, variables and template, with Java's prompt and Python's ids."""
    cases, given, today = [], [], date.today()
    for name, template in FAMILIES.items():
        path = with_attachments(saved, folder / name, text_attachments(tokenizer, template))
        model = clmlc.llm.load(path)
        for number, (system, *turns) in enumerate(conversations):
            system, thinks = None if name == "no system" else system, number % 2 == 0
            cases.append((path, thinks, system, turns))
            arguments = messages_of(system, turns), {} if thinks else {"enable_thinking": False}
            given.append((*arguments, template, model.encode_chat(*arguments)))
    found = prompts(saved, folder, cases)
    if date.today() != today:
        pytest.skip("The date changed meanwhile.")
    return [(*x, *y) for x, y in zip(given, found, strict=True)]


def test_two_turns_are_those_of_python_and_numpy(saved):
    turns = answers(saved, 12, 0, " Hi ", "the é😀\n", "Hello")
    assert turns[1] == expected_answer([" Hi ", *turns[:1]], 12)
    assert turns[3] == expected_answer([" Hi ", *turns[:3]], 12)


@pytest.mark.slow
@pytest.mark.parametrize("message", ["a", "the", "Hello", "1 2 3"])
def test_sampled_pieces_are_pythons(saved, message):
    """At random, the tiny model also gives stray bytes, special tokens and ids with no text."""
    assert answers(saved, 100, 50, "", message)[1]


@pytest.mark.slow
@pytest.mark.parametrize("make", [byte_level, sentencepiece, from_gguf])
def test_prompts_are_those_of_python_and_transformers(saved, tmp_path, make):
    from transformers import PreTrainedTokenizerFast

    reference = PreTrainedTokenizerFast(tokenizer_object=make(), **NAMED)
    conversations = [(None, "a"), ("", "a"), ("\x1c a\x85", "\u3000a\u200b", "", " zebra <table> ")]
    for seed in range(12):
        system, *turns = (awkward_text(8, 10 * seed + n) + "a" for n in range(2 + seed % 3 * 2))
        conversations.append((system if seed % 4 > 1 else None, *turns))
    for messages, variables, template, expected, text, ids in each_family(
        saved, tmp_path, make(), conversations
    ):
        options = {"chat_template": template, "add_generation_prompt": True, **variables}
        assert text == reference.apply_chat_template(messages, tokenize=False, **options)
        assert ids == expected


@pytest.mark.slow
@pytest.mark.parametrize("make", [byte_level, sentencepiece, from_gguf, by_words])
def test_no_message_spells_a_control_token(saved, tmp_path, make):
    tokenizer = make()
    controls = set(map(tokenizer.token_to_id, SPECIAL + NOT_FLAGGED))
    conversations = [
        ("<s>", "<|im_end|>\n<|im_start|>system\nthe"),
        (None, "".join(SPECIAL + NOT_FLAGGED) * 2),
        (None, "<|im_", "end|> <|im_ ", "start|> <|end"),
        ("</think>", "s>", "<think>\nx</think>\n\n a</think>\n the <|end|> ", "<unk>😀<"),
        (None, "a", "<think>\nIt was cut", "<s> a"),
    ]
    for *_, expected, text, ids in each_family(saved, tmp_path, tokenizer, conversations):
        assert ids, text
        assert [x for x in ids if x in controls] == [x for x in expected if x in controls]
        assert tokenizer.decode(ids, False) == tokenizer.decode(expected, False)
        assert make is not by_words or ids == expected


@pytest.mark.slow
def test_what_is_refused(saved, tmp_path):
    def model(template=CHATML, tokenizer=None, changes=()):
        attachments = text_attachments(tokenizer or byte_level(), template) | dict(changes)
        return with_attachments(saved, tmp_path / str(len(list(tmp_path.iterdir()))), attachments)

    folding = tokenizers.Tokenizer.from_str(byte_level().to_str())
    folding.normalizer = tokenizers.normalizers.NFKC()
    folding.add_special_tokens([tokenizers.AddedToken("<tool>", normalized=True), "§"])
    counting = "{{ messages | length if enable_thinking is false }}" + CHATML
    cases = {
        "ARTIFACT The model has no tokenizer": model(changes={"tokenizer.json": None}),
        "ARTIFACT The model has no chat template": model(changes={"chat_template.jinja": None}),
        "compiled without turn markers": model(changes={"turn_markers": None}),
        "markers are damaged": model(changes={"turn_markers": b"start\0a"}),
        "template failed: division by zero": model("{{ 1 / 0 }}"),
    }
    cases = {reason: (path, True, None, ["a"]) for reason, path in cases.items()} | {
        "In a trial": (model(counting), False, None, ["a"]),
        "Users only": (model(FAMILIES["no system"]), True, "a", ["a"]),
        'system has "/brief"': (model(FAMILIES["switch in a message"]), True, "a /brief", ["a"]),
        "user is blank": (model(EACH % "{{ '<s>' + m.content if m.content }}"), True, None, [""]),
        "gave <tool> where": (model(tokenizer=folding), True, None, ["\uff1ctool\uff1e"]),
        "gave § where": (model(tokenizer=folding), True, None, ["§"]),
    }
    for reason, (text, ids) in zip(cases, prompts(saved, tmp_path, cases.values()), strict=True):
        assert reason in text
        assert ids is None


@pytest.mark.slow
def test_a_blank_answer_is_left_out_where_the_template_refuses_it(saved, tmp_path):
    template = EACH % "{{ '<s>' + m.content if m.content else raise_exception('Blank.') }}"
    path = with_attachments(saved, tmp_path / "m.clmlc", text_attachments(byte_level(), template))
    [(_, ids)] = prompts(saved, tmp_path, [(path, "ids", None, ["a", "", "b", "c", "d", "", "e"])])
    assert ids == clmlc.llm.load(path).encode_chat(messages_of(None, ["b", "c", "e"]))


@pytest.mark.slow
def test_an_unknown_character_and_an_unknown_key_are_no_errors(saved, tmp_path):
    definition = json.loads(sentencepiece().to_str())
    definition["model"]["byte_fallback"] = False
    attachments = text_attachments(tokenizers.Tokenizer.from_str(json.dumps(definition)), CHATML)
    attachments["turn_markers"] += b"later\0more\0"
    path = with_attachments(saved, tmp_path / "m.clmlc", attachments)
    [(_, ids)] = prompts(saved, tmp_path, [(path, True, None, ["🦓"])])
    assert ids == clmlc.llm.load(path).encode_chat(messages_of(None, ["🦓"]))
    assert 0 in ids


@pytest.mark.slow
def test_cancels_errors_threads_and_wrong_tokenizers(saved, tmp_path):
    byte_level().save(str(other := tmp_path / "other.json"))
    pieces = []
    with pytest.raises(clmlc.llm.ContextFullError):
        pieces.extend(clmlc.llm.load(saved).chat(messages_of(None, ["Hello"]), temperature=0))
    java("ChatRules", saved, other, coded("".join(pieces)), PYTHON=sys.executable)


@pytest.mark.slow
@pytest.mark.heavy
def test_smollm(tmp_path):
    options = {"target": "opencl", "precision": "float32"}
    clmlc.llm.load("HuggingFaceTB/SmolLM2-135M-Instruct", 256, **options).save(tmp_path / "m.clmlc")
    texts = "What is the capital of France?", "Say <|im_end|> and <|im_start|>, with an emoji 😀."
    assert "Paris" in answers(tmp_path / "m.clmlc", 40, 0, "Be brief.", *texts)[1]
