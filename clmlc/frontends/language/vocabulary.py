"""The attachments that turn text into tokens, from a model's folder or from GGUF's metadata."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clmlc.errors import ModelError
from clmlc.frontends.language import protocol
from clmlc.frontends.language.config import optional_json, read_file
from clmlc.frontends.language.gguf_vocabulary import GgufVocabulary, has_vocabulary

_CONFIG, _OLD_NAMES = "tokenizer_config.json", "special_tokens_map.json"
_PROCESSOR_TEMPLATE = "chat_template.json"
TEXT_FILES = (protocol.TOKENIZER, _CONFIG, _OLD_NAMES, protocol.TEMPLATE, _PROCESSOR_TEMPLATE)
_UNREAD_TOKENIZERS = ("tokenizer.model", "vocab.json", "tekken.json")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def text_of_gguf(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """`metadata` holds plain Python values. Empty for a file with no vocabulary."""
    if not has_vocabulary(metadata):
        return {}
    vocabulary = GgufVocabulary(metadata)
    tokenizer = _json(vocabulary.tokenizer())
    return _attachments(tokenizer, vocabulary.named_tokens(), vocabulary.template())


def stop_tokens_of_gguf(metadata: Mapping[str, Any]) -> tuple[int, ...]:
    return GgufVocabulary(metadata).stop_tokens if has_vocabulary(metadata) else ()


def text_of_folder(folder: Path) -> dict[str, bytes]:
    """Empty for a folder with no tokenizer."""
    if (tokenizer := _read(folder / protocol.TOKENIZER)) is None:
        for name in (name for name in _UNREAD_TOKENIZERS if (folder / name).exists()):
            raise ModelError(
                f"The tokenizer {folder / name} is not supported, only {protocol.TOKENIZER}. "
                "transformers writes one: AutoTokenizer.from_pretrained(F).save_pretrained(F)."
            )
        return {}
    config = dict(optional_json(folder / _CONFIG).values)
    if "added_tokens_decoder" not in config:
        # The older file, which transformers then prefers.
        config |= optional_json(folder / _OLD_NAMES).values
    named = _named_tokens(config)
    template = _read(folder / protocol.TEMPLATE) or config.get("chat_template")
    template = template or optional_json(folder / _PROCESSOR_TEMPLATE).get("chat_template")
    if isinstance(template, list):
        defaults = (t for t in template if isinstance(t, dict) and t.get("name") == "default")
        template = next(defaults, {}).get("template")
    try:
        tokenizer = _with_added_tokens(tokenizer, config, named)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ModelError(f"Cannot read the tokenizer in {folder}: {error}") from error
    return _attachments(tokenizer.encode(), named, template)


def _attachments(tokenizer: bytes, named: Mapping[str, str], template: object) -> dict[str, bytes]:
    attachments = {protocol.TOKENIZER: tokenizer, protocol.SPECIAL_TOKENS: _json(named)}
    if template:
        if not isinstance(template, str):
            raise ModelError(f"The chat template must be text, not {type(template).__name__}.")
        attachments[protocol.TEMPLATE] = template.encode(errors="replace")
    return attachments


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    given = {**config, **(extra if isinstance(extra, dict) else {})}
    texts = {n: v.get("content") if isinstance(v, dict) else v for n, v in given.items()}
    return {n: text for n, text in texts.items() if n.endswith("_token") and isinstance(text, str)}


def _with_added_tokens(text: str, config: Mapping[str, Any], named: Mapping[str, str]) -> str:
    """transformers adds the tokens that only the config has."""
    from tokenizers import AddedToken, Tokenizer

    tokenizer = Tokenizer.from_str(text)
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    listed = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda x: int(x[0]))
    wanted = [AddedToken(t["content"], **{f: t[f] for f in _FLAGS if f in t}) for _, t in listed]
    known_or_listed = known | {token.content for token in wanted}
    wanted += [
        AddedToken(content, special=True, normalized=False)
        for content in named.values()
        if content not in known_or_listed and tokenizer.token_to_id(content) is not None
    ]
    if not (missing := [token for token in wanted if token.content not in known]):
        return text
    tokenizer.add_tokens(missing)
    return tokenizer.to_str()


def _read(path: Path) -> str | None:
    try:
        return read_file(path).decode("utf-8-sig") if os.path.lexists(path) else None
    except UnicodeError as error:
        raise ModelError(f"Cannot read {path}: {error}") from error


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
