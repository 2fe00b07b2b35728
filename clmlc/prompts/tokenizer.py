"""Text to tokens and back. Only a chat template can spell a marker, such as the end of a turn."""

import functools
import json
import re
import secrets
from collections.abc import Collection, Sequence

import tokenizers

from clmlc.errors import InputError, ModelError
from clmlc.prompts.authorship import own_part, plain

_HTML = (
    "a b blockquote body caption code div em footer h[1-6] html i iframe img li s span strong sub "
    "sup table tbody td tfoot th thead tr u ul"
)
_PROSE = re.compile(rf"(?:[^\W_]|[\s▁])*|</?(?:{_HTML.replace(' ', '|')})>")
"""Vocabularies also add words, runs of blanks and HTML's tags, which ordinary text has to reach."""
_BYTE = re.compile("<0x[0-9A-Fa-f]{2}>")


class Tokenizer:
    def __init__(self, definition: bytes, stop_tokens: Collection[int], template: str) -> None:
        try:
            self._whole = tokenizers.Tokenizer.from_buffer(definition)
        except Exception as error:  # The package raises nothing narrower.
            raise ModelError(f"Cannot read the model's tokenizer: {error}") from error
        self._whole.no_padding()
        self._whole.no_truncation()
        added = self._whole.get_added_tokens_decoder()
        self._unspoken = {number for number, token in added.items() if token.special}
        self.markers: dict[int, str] = {
            number: token.content
            for number, token in added.items()
            if token.special
            or number in stop_tokens
            or not _PROSE.fullmatch(token.content)
            or (token.content.strip() and _names(template, token.content))
        }
        # No normaliser changes digits.
        secret = f"{secrets.randbelow(10**30):030}"
        self._aliases = {text: f"{secret}{number:010}" for number, text in self.markers.items()}

    def encode(self, text: str, framed: bool) -> list[int]:
        """If `framed`, with what the model wants around any text, such as its first token."""
        own, text = own_part(text), plain(text)
        try:
            text.encode()
        except UnicodeError:
            raise InputError("The text has a lone surrogate, which is no character.") from None
        whole = self._encoded(self._whole, text, framed)
        pairs = zip(whole.ids, whole.offsets, strict=True)
        spans = [slice(*span) for number, span in pairs if number in self.markers]
        if all(own[span] == text[span] for span in spans):
            return whole.ids

        def renamed(found: re.Match[str]) -> str:
            is_own = own[found.start() : found.end()] == found[0]
            return self._aliases[found[0]] if is_own else found[0]

        longest_first = sorted(self._aliases, key=len, reverse=True)
        text = re.sub("|".join(map(re.escape, longest_first)), renamed, text)
        return self._encoded(self._sealed, text, framed).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._whole.decode(list(tokens), skip_special_tokens=True)

    def is_spoken(self, token: int) -> bool:
        """A model's table may have more rows than its tokenizer has tokens."""
        return token not in self._unspoken and self._whole.id_to_token(token) is not None

    def is_byte(self, token: int) -> bool:
        return bool(_BYTE.fullmatch(self._whole.id_to_token(token) or ""))

    def byte_tokens(self) -> list[int]:
        spelled = (f"<0x{byte:02{case}}>" for byte in range(256) for case in "Xx")
        return sorted({n for n in map(self._whole.token_to_id, spelled) if n is not None})

    def unknown_token(self) -> int | None:
        """What stands for a character that the vocabulary lacks."""
        model = self._whole.model
        if isinstance(model, tokenizers.models.Unigram):
            return json.loads(self._whole.to_str())["model"]["unk_id"]
        return self._whole.token_to_id(model.unk_token) if model.unk_token else None

    def _encoded(self, by: tokenizers.Tokenizer, text: str, framed: bool) -> tokenizers.Encoding:
        try:
            return by.encode(text, add_special_tokens=framed)
        except Exception as error:
            raise InputError(f"The model's tokenizer cannot encode this text: {error}") from error

    @functools.cached_property
    def _sealed(self) -> tokenizers.Tokenizer:
        """The same tokenizer, but that its markers have names which no text can hold."""
        definition, aliases = json.loads(self._whole.to_str()), self._aliases
        for token in definition["added_tokens"]:
            if token["content"] in aliases:
                token |= {"content": aliases[token["content"]], "single_word": False}
        model = definition["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {aliases.get(text, text): n for text, n in model["vocab"].items()}
        else:
            model["vocab"] = [(aliases.get(text, text), score) for text, score in model["vocab"]]
        if "merges" in model:
            merges = model["merges"]
            model["merges"] = [m for m in merges if aliases.keys().isdisjoint((*m, "".join(m)))]
        if model.get("unk_token") in aliases:
            model["unk_token"] = aliases[model["unk_token"]]
        return tokenizers.Tokenizer.from_str(json.dumps(definition))


def _names(template: str, word: str) -> bool:
    """A word counts where it starts or ends a literal or a line, not inside a system prompt."""
    edge = r"""(?:["'{}\n]|\\n|^|$)"""
    return word in template and bool(
        re.search(rf"{edge}\s*{re.escape(word)}(?!\w)|(?<!\w){re.escape(word)}\s*{edge}", template)
    )
