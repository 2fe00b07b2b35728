"""GGUF's vocabulary as a `tokenizer.json` that gives llama.cpp's tokens."""

import re
from collections.abc import Mapping
from typing import Any

from attrs import frozen

from clmlc.errors import ModelError, unknown

_Json = dict[str, Any]

_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPACE = "▁"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
"""As templates call them, and as GGUF does."""
_ENDINGS = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
    | {"<end_of_turn>", "<eos>", "<EOT>", "<\uff5cend▁of▁sentence\uff5c>"}
    | {"<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<fim_pad>", "<reponame>"}
)
"""A file names one last token, and chat models have several. llama.cpp knows them by their text."""
_TAGS = ("<s>", "</s>")
"""Llama's first and last token. In Gemma's and Qwen's vocabularies they are HTML."""
_ENDING_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_FIRST_TOKEN = "{{ bos_token }}{# Jinja drops this line's end. #}\n"


@frozen
class _Splitting:
    """What a file's `pre` stands for."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False
    adds_bos: bool = False


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
# llama.cpp knows the case of ASCII's letters only.
_UPPER, _LOWER = r"(?:(?![a-z])[\p{L}\p{M}])", r"(?:(?![A-Z])[\p{L}\p{M}])"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}"
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": _Splitting((_GPT2,)),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 pixtral": _Splitting((_LLAMA3,), True, True),
        "smaug-bpe dbrx": _Splitting((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": _Splitting((_QWEN2,)),
        "tekken": _Splitting((_TEKKEN,), True, True),
    }.items()
    for name in names.split()
}


def has_vocabulary(metadata: Mapping[str, Any]) -> bool:
    return metadata.get(f"{_PREFIX}model", "none") not in ("none", "no_vocab")


class GgufVocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        if (model := self._value("model", str, "")) not in ("gpt2", "llama"):
            raise ModelError(unknown("tokenizer model", model, ("gpt2", "llama")))
        self._is_sentencepiece = model == "llama"
        self._tokens: list[str] = self._list("tokens", str)
        self._kinds: list[int] = self._for_each_token("token_type", int, _NORMAL)
        stops = {self._id(key) for key in _ENDING_KEYS}
        tags = (number for number, text in enumerate(self._tokens) if text in _TAGS)
        are_markers = any(number in stops or self._kinds[number] == _CONTROL for number in tags)
        self._endings = _ENDINGS | {_TAGS[1]} if are_markers else _ENDINGS
        stops |= {number for number, text in enumerate(self._tokens) if text in self._endings}
        self.stop_tokens = tuple(sorted(stop for stop in stops if stop is not None))
        self._ids = {
            text: number
            for number, text in enumerate(self._tokens)
            if text and self._kinds[number] != _UNUSED
        }

    def named_tokens(self) -> dict[str, str]:
        ids = {f"{role}_token": self._id(key) for role, key in _ROLES.items()}
        return {name: self._tokens[number] for name, number in ids.items() if number is not None}

    def tokenizer(self) -> _Json:
        parts = self._sentencepiece() if self._is_sentencepiece else self._byte_level()
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": number, "content": text, **flags, "special": self._is_control(number)}
            for text, number in self._ids.items()
            if self._is_control(number) or self._kinds[number] == _USER_DEFINED
        ]
        return {"version": "1.0", "added_tokens": added, "post_processor": self._framing(), **parts}

    def template(self) -> object:
        """llama.cpp starts a chat as it starts any text, so Unsloth takes that out of templates."""
        template, first = self._metadata.get("tokenizer.chat_template"), self._ends().get("bos")
        if not (template and isinstance(template, str)) or first is None:
            return template
        is_written = "bos_token" in template or self._tokens[first] in template
        return template if is_written else _FIRST_TOKEN + template

    def _is_control(self, number: int) -> bool:
        return self._kinds[number] in (_CONTROL, _UNKNOWN) or self._tokens[number] in self._endings

    def _splitting(self) -> _Splitting:
        if (name := self._value("pre", str, "default")) not in _SPLITTINGS:
            raise ModelError(unknown(f"pre-tokenizer ({_PREFIX}pre)", name, sorted(_SPLITTINGS)))
        return _SPLITTINGS[name]

    def _byte_level(self) -> _Json:
        from tokenizers.pre_tokenizers import ByteLevel

        splitting = self._splitting()
        bytes_ = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        steps = [_split(pattern, "Isolated") for pattern in splitting.patterns]
        steps.append({**bytes_, "use_regex": False})
        # Both drop a byte that has no token, but only `tokenizers` would merge across the gap.
        if absent := sorted(set(ByteLevel.alphabet()) - self._ids.keys()):
            steps.append(_split("|".join(map(re.escape, absent)), "Removed"))
        pairs = (merge.partition(" ")[::2] for merge in self._list("merges", str))
        merges = [p for p in dict.fromkeys(pairs) if all(x in self._ids for x in (*p, "".join(p)))]
        model = {"vocab": self._ids, "merges": merges, "ignore_merges": splitting.takes_whole_words}
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": bytes_,
            "model": {"type": "BPE", **model},
        }

    def _sentencepiece(self) -> _Json:
        normalizers = [_replace(" ", _SPACE)]
        decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._value("add_space_prefix", bool, True):
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        model = {"vocab": self._ids, "merges": self._merges_by_score(), "byte_fallback": True}
        stand_in = self.named_tokens().get("unk_token")
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"type": "BPE", **model, "unk_token": stand_in},
        }

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the best token, and the first of equals.

        Merges have no equals. Preferring a long left side makes a run of spaces grow from its left.
        """
        scores = self._for_each_token("scores", int | float, 0)
        ranked = sorted(
            (-scores[number], -cut, number, text[:cut], text[cut:])
            for text, number in self._ids.items()
            if not self._is_control(number)
            for cut in range(1, len(text))
            if text[:cut] in self._ids and text[cut:] in self._ids
        )
        return [(left, right) for *_, left, right in ranked]

    def _ends(self) -> dict[str, int]:
        """The tokens that go around a text."""
        ends, adds_bos = {}, self._is_sentencepiece or self._splitting().adds_bos
        for role, default in (("bos", adds_bos), ("eos", False)):
            if self._value(f"add_{role}_token", bool, default):
                if (number := self._id(role)) is None:
                    raise ModelError(f"The GGUF file lacks {_PREFIX}{role}_token_id.")
                ends[role] = number
        return ends

    def _framing(self) -> _Json | None:
        ends = {
            role: {"id": role, "ids": [number], "tokens": [self._tokens[number]]}
            for role, number in self._ends().items()
        }
        if not ends:
            return None

        def framed(text: str) -> list[_Json]:
            return [
                {"SpecialToken" if part in ends else "Sequence": {"id": part, "type_id": 0}}
                for part in ("bos", text, "eos")
                if part in (text, *ends)
            ]

        texts = {"single": framed("A"), "pair": framed("A") + framed("B")}
        return {"type": "TemplateProcessing", **texts, "special_tokens": ends}

    def _id(self, role: str) -> int | None:
        """As in llama.cpp, one that is out of range counts as absent."""
        defaults = {"unknown": 0, "bos": 1, "eos": 2} if self._is_sentencepiece else {}
        given = self._value(f"{role}_token_id", int, -1), defaults.get(role, -1)
        return next((number for number in given if 0 <= number < len(self._tokens)), None)

    def _value(self, key: str, kind: type, default: Any) -> Any:
        if not isinstance(value := self._metadata.get(_PREFIX + key, default), kind):
            raise ModelError(f"The GGUF file's {_PREFIX}{key} is not of type {kind.__name__}.")
        return value

    def _list(self, key: str, kind: Any) -> list[Any]:
        if (values := self._metadata.get(_PREFIX + key)) is None:
            raise ModelError(f"The GGUF file lacks {_PREFIX}{key}.")
        if not isinstance(values, list | tuple) or not all(isinstance(x, kind) for x in values):
            raise ModelError(f"The GGUF file's {_PREFIX}{key} has the wrong type.")
        return list(values)

    def _for_each_token(self, key: str, kind: Any, default: int) -> list[Any]:
        if _PREFIX + key not in self._metadata:
            return [default] * len(self._tokens)
        if len(values := self._list(key, kind)) < len(self._tokens):
            raise ModelError(f"The GGUF file's {_PREFIX}{key} is shorter than its list of tokens.")
        return values


def _split(pattern: str, behaviour: str) -> _Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behaviour, "invert": False}


def _replace(old: str, new: str) -> _Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
