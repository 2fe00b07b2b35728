"""Tiny tokenizers, trained on the spot, and the chat templates that go with them."""

import functools
import json
import subprocess

import gguf
import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from clmlc.frontends.language.vocabulary import text_of_gguf

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|end|>"]
NOT_FLAGGED = ["<think>", "</think>"]
PROSE = ["\n\n", "<table>", "zebra"]
CHATML = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|im_start|>' + m.role + '\n' + m.content | trim + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_BITS = (
    *(" ", "  ", "   ", " " * 19, "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", "\x85", "\x1c"),
    *("a", "the", "The", "HELLO", "'s", "'LL", "ing", "aaa", "1", "23", "4567", "½", "\u0663"),
    *(".", "...", "!?", "/", "<", ">", "é", "É", "日本語", "Привет", "😀", "👩\u200d👧", "▁"),
    *("\0", "\x04", "\u200b", "\ufffd", "\U0010ffff", " user", "Hello"),
)
_MARKS = ("e\u0301", "हिन्दी")


def awkward_text(pieces, seed=0, with_marks=True):
    bits = _BITS + _MARKS * with_marks
    return "".join(bits[n] for n in np.random.default_rng(seed).integers(len(bits), size=pieces))


def _trained(tokenizer, size, **options):
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=SPECIAL, show_progress=False, **options
    )
    tokenizer.train_from_iterator([awkward_text(30, seed) for seed in range(1, 200)], trainer)
    return tokenizer


def _finished(tokenizer):
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in NOT_FLAGGED + PROSE])
    frame = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.post_processor = frame
    return tokenizer


@functools.cache
def byte_level():
    """Its merges also cross words, so a wrong split shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _finished(_trained(tokenizer, 700, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()))


@functools.cache
def sentencepiece():
    """As Mistral's: only the start of a text gets a space, and rare characters are bytes."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    space = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*space, decoders.Strip(" ", 1)])
    alphabet = sorted(set("▁atheTHELOsingur1234567.!?/<>'é\n"))
    trained = _trained(tokenizer, 200, initial_alphabet=alphabet, limit_alphabet=len(alphabet))
    definition = json.loads(trained.to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    return _finished(Tokenizer.from_str(json.dumps(definition)))


def write_tokenizer(folder, tokenizer, template=CHATML, **config):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | config))
    return folder


def gguf_metadata(tokenizer, **settings):
    """As llama.cpp's converter describes one of the above. None leaves a key out."""
    model = json.loads(tokenizer.to_str())["model"]
    tokens = [tokenizer.id_to_token(n) for n in range(tokenizer.get_vocab_size())]
    kinds = dict.fromkeys(SPECIAL, 3) | dict.fromkeys(NOT_FLAGGED + PROSE, 4) | {"<unk>": 2}
    types = [kinds.get(text, 6 if text.startswith("<0x") else 1) for text in tokens]
    own = {"model": "gpt2", "merges": [" ".join(pair) for pair in model["merges"]]}
    if model["byte_fallback"]:
        # Runs of spaces tie in Llama 2's vocabulary too.
        scores = [-float(n) if text.strip("▁") else -1e9 for n, text in enumerate(tokens)]
        own = {"model": "llama", "scores": scores}
    own |= {"tokens": tokens, "token_type": types, "bos_token_id": 1, "eos_token_id": 2, **settings}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items() if value is not None}


def tokenizer_of(metadata):
    return Tokenizer.from_buffer(text_of_gguf(metadata)["tokenizer.json"])


def check_against_llama_cpp(metadata, text, folder):
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", "llama")
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}
    for key, value in metadata.items():
        adders.get(type(value), writer.add_array)(key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    (folder / "text").write_bytes(text.encode())
    command = ["llama-tokenize", "-m", folder / "vocabulary.gguf", "-f", folder / "text"]
    command += "--ids", "--no-escape", "--log-disable"
    expected = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert tokenizer_of(metadata).encode(text).ids == expected
