"""Tokenizers from GGUF's metadata, against llama.cpp, and from folders."""

import json

import pytest
from tokenizers import Tokenizer

from clmlc import ModelError
from clmlc.frontends.language.vocabulary import stop_tokens_of_gguf, text_of_folder, text_of_gguf
from clmlc.prompts.template import ChatTemplate
from tests.support.vocabularies import (
    CHATML,
    awkward_text,
    byte_level,
    check_against_llama_cpp,
    gguf_metadata,
    sentencepiece,
    tokenizer_of,
    write_tokenizer,
)


def awkward_with_markers(**options):
    middles = "<|im_start|>", " <think> ", "</s><s>", "zebra<table>"
    return "".join(awkward_text(700, n, **options) + x for n, x in enumerate(middles, 1000))


@pytest.mark.needs("llama-tokenize")
@pytest.mark.parametrize("pre", ["gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "tekken"])
def test_byte_level_ids_are_those_of_llama_cpp(pre, tmp_path):
    # Releases of llama.cpp differ in whether a mark belongs to a word of tekken's.
    text = awkward_with_markers(with_marks=pre != "tekken")
    check_against_llama_cpp(gguf_metadata(byte_level(), pre=pre), text, tmp_path)


@pytest.mark.needs("llama-tokenize")
@pytest.mark.parametrize(
    "settings",
    [{}, {"add_space_prefix": False}, {"add_bos_token": False}, {"add_eos_token": True}],
    ids=str,
)
def test_sentencepiece_ids_are_those_of_llama_cpp(settings, tmp_path):
    metadata = gguf_metadata(sentencepiece(), **settings)
    check_against_llama_cpp(metadata, awkward_with_markers(), tmp_path)


@pytest.mark.needs("llama-tokenize")
def test_nothing_merges_across_a_byte_that_has_no_token(tmp_path):
    metadata = gguf_metadata(byte_level(), pre="gpt-2")
    metadata["tokenizer.ggml.tokens"][byte_level().token_to_id("Ą")] = "absent"
    check_against_llama_cpp(metadata, "a.\x04.\x04.\x04.a", tmp_path)


@pytest.mark.needs("llama-tokenize")
def test_runs_of_blanks_that_are_user_defined_as_in_gemma(tmp_path):
    metadata = gguf_metadata(sentencepiece(), add_space_prefix=False)
    runs = [" " * count for count in range(2, 9)]
    for key, more in {"tokens": runs, "token_type": [4] * 7, "scores": [-1e3] * 7}.items():
        metadata[f"tokenizer.ggml.{key}"] += more
    check_against_llama_cpp(metadata, awkward_with_markers(), tmp_path)


def test_tekken_keeps_marks_with_their_letters():
    splitter = tokenizer_of(gguf_metadata(byte_level(), pre="tekken")).pre_tokenizer
    assert [span for _, span in splitter.pre_tokenize_str("हिन्दी aB")] == [(0, 6), (6, 8), (8, 9)]


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_ids_decode_to_their_text(make):
    tokenizer = tokenizer_of(gguf_metadata(make(), pre="qwen2"))
    text = " " + awkward_text(500).replace("▁", "").replace("\n\n", "\n.")
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


def test_the_template_its_tokens_and_the_stops():
    metadata = gguf_metadata(sentencepiece(), eot_token_id=20) | {"tokenizer.chat_template": CHATML}
    text = text_of_gguf(metadata)
    assert text["chat_template.jinja"].decode() == CHATML
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    assert json.loads(text["tokenizer_config.json"]) == named
    assert stop_tokens_of_gguf(metadata) == (2, 4, 6, 20)


@pytest.mark.parametrize(
    ("make", "settings", "start", "expected"),
    [
        (sentencepiece, {}, "", "<s>"),
        (sentencepiece, {}, "{{- bos_token }}", "<s>"),
        (sentencepiece, {}, "<s>", "<s>"),
        (sentencepiece, {"add_bos_token": False}, "", ""),
        (byte_level, {"pre": "llama-bpe"}, "", "<s>"),
        (byte_level, {"pre": "qwen2"}, "", ""),
    ],
)
def test_a_chat_has_the_first_token_once_if_the_file_asks_for_it(make, settings, start, expected):
    rest = "  {% for m in messages %}\n<|user|>{{ m.content }}{% endfor %}"
    template = f"{start}{{# #}}\n{rest}" if start else rest
    text = text_of_gguf(gguf_metadata(make(), **settings) | {"tokenizer.chat_template": template})
    own = ChatTemplate(text["chat_template.jinja"].decode(), {"bos_token": "<s>"})
    assert own.render([{"role": "user", "content": "a"}]) == f"{expected}<|user|>a"


@pytest.mark.parametrize(
    ("kinds", "end", "is_stop"),
    [([4, 4], 4, False), ([1, 1], 4, False), ([3, 4], 4, True), ([1, 1], 2, True)],
)
def test_the_tag_that_ends_struck_text_ends_no_answer(kinds, end, is_stop):
    """Gemma's and Qwen's `</s>` is HTML."""
    metadata = gguf_metadata(sentencepiece(), eos_token_id=end)
    metadata["tokenizer.ggml.token_type"][1:3] = kinds
    assert (2 in stop_tokens_of_gguf(metadata)) == is_stop
    assert tokenizer_of(metadata).decode([2]) == ("" if is_stop else "</s>")


@pytest.mark.parametrize("metadata", [{}, {"tokenizer.ggml.model": "none"}])
def test_no_vocabulary(metadata, tmp_path):
    assert text_of_gguf(metadata) == text_of_folder(tmp_path) == {}
    assert stop_tokens_of_gguf(metadata) == ()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "bert"}, "Unknown tokenizer model 'bert'"),
        ({"pre": "deepseek-llm"}, "Unknown pre-tokenizer .* 'deepseek-llm'"),
        ({"pre": None}, "Unknown pre-tokenizer .* 'default'"),
        ({"merges": None}, "lacks tokenizer.ggml.merges"),
        ({"tokens": [1, 2]}, "tokens has the wrong type"),
        ({"token_type": [1]}, "token_type is shorter"),
        ({"add_bos_token": "yes"}, "add_bos_token is not of type bool"),
        ({"add_bos_token": True, "bos_token_id": 10**6}, "lacks tokenizer.ggml.bos_token_id"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ModelError, match=message):
        text_of_gguf(gguf_metadata(byte_level(), **{"pre": "gpt-2", **settings}))


def test_where_a_folder_keeps_its_template(tmp_path):
    listed = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "listed"}]
    write_tokenizer(tmp_path, byte_level(), listed, bos_token={"content": "</s>"}, pad_token=None)
    text = text_of_folder(tmp_path)
    assert text["chat_template.jinja"] == b"listed"
    assert text["tokenizer.json"] == (tmp_path / "tokenizer.json").read_bytes()
    named = json.loads(text["tokenizer_config.json"])
    assert named == {"bos_token": "</s>", "eos_token": "<|im_end|>"}
    (tmp_path / "chat_template.jinja").write_text("né", "utf-8-sig")
    assert text_of_folder(tmp_path)["chat_template.jinja"].decode() == "né"


def test_a_token_that_only_the_config_adds(tmp_path):
    size = byte_level().get_vocab_size()
    added = {str(size): {"content": "<|late|>", "special": True}}
    text = text_of_folder(write_tokenizer(tmp_path, byte_level(), added_tokens_decoder=added))
    assert Tokenizer.from_buffer(text["tokenizer.json"]).encode("<|late|>").ids == [1, size]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", b"{", "Cannot read the tokenizer in"),
        ("tokenizer.json", b"\xff", "Cannot read .*tokenizer.json"),
        ("tokenizer.json", b"version https://git-lfs.github.com", "git lfs pull"),
        ("chat_template.jinja", b"<!DOCTYPE html>", "is a web page"),
        ("tokenizer_config.json", b"", "is damaged"),
        ("tokenizer_config.json", b"{", "is damaged"),
        ("tokenizer_config.json", b"[]", "no JSON object"),
        ("tokenizer_config.json", b'{"chat_template": 3}', "must be text"),
    ],
)
def test_damaged_folders(name, content, message, tmp_path):
    (write_tokenizer(tmp_path, byte_level()) / name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        text_of_folder(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_link_that_leads_nowhere_is_not_an_absent_file(name, tmp_path):
    (path := write_tokenizer(tmp_path, byte_level()) / name).unlink(missing_ok=True)
    path.symlink_to("../../blobs/gone")
    with pytest.raises(ModelError, match=f"Cannot read .*{name}"):
        text_of_folder(tmp_path)


def test_a_template_that_only_a_processor_saved(tmp_path):
    write_tokenizer(tmp_path, byte_level(), None)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "own"}')
    assert text_of_folder(tmp_path)["chat_template.jinja"] == b"own"


def test_another_kind_of_tokenizer_file_is_named(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\n")
    with pytest.raises(ModelError, match=r"tokenizer\.model is not supported"):
        text_of_folder(tmp_path)
