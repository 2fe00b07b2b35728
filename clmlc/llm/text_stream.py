"""An answer's tokens as pieces of text. The Android library's TextStream does the same."""

from collections.abc import Sequence

from clmlc.prompts.tokenizer import Tokenizer

_BROKEN = "\ufffd"


class TextStream:
    """Gives text as soon as no later token can change it. The pieces join to the whole decoding."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        """The text goes on from the tokens `before`, and so keeps its leading space."""
        self._tokenizer = tokenizer
        whole = (t for t in reversed(before) if tokenizer.is_spoken(t) and self._ends_well([t]))
        self._given = [token for token in [next(whole, None)] if token is not None]
        self._waiting: list[int] = []

    def push(self, token: int) -> list[str]:
        if not self._tokenizer.is_spoken(token):
            return []
        self._waiting.append(token)
        return self.flush() if self._ends_well(self._given + self._waiting) else []

    def flush(self) -> list[str]:
        decode = self._tokenizer.decode
        text = decode(self._given + self._waiting)[len(decode(self._given)) :]
        self._given, self._waiting = self._waiting, []
        return [text] if text else []

    def _ends_well(self, tokens: list[int]) -> bool:
        # One bad byte token spoils the whole run of them, even the characters before it.
        tokenizer = self._tokenizer
        return not tokenizer.is_byte(tokens[-1]) and not tokenizer.decode(tokens).endswith(_BROKEN)
