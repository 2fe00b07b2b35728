"""Drives the entries of a compiled language model, and knows which tokens its cache holds."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from clmlc.arrays import Array
from clmlc.errors import Error, RunError, StateError
from clmlc.frontends.language import protocol
from clmlc.llm.settings import Settings
from clmlc.runtime.module import Module, internals
from clmlc.runtime.state import IS_LOST

T = TypeVar("T")

_CHUNK_TOKENS_A_STEP = 16
"""A chunk costs as much however few of its tokens are real. The C runtime has the same rule."""


class Driver:
    """Any number of sequences may take turns: each call first feeds what the cache lacks."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._entries = {name: module.entry(name) for name in protocol.ENTRIES}
        inputs = {tensor.name: tensor for tensor in self._entries[protocol.PREFILL].inputs}
        self._chunk = inputs[protocol.TOKENS].shape[0]
        self._lock = threading.RLock()
        self._held: list[int] = []
        """The tokens whose keys and values are right, however the last call ended."""
        self._poised: tuple[int, int, Settings | None] | None = None
        """The token, position and settings on the device, if they are known."""
        self._ledger, self._writes = internals(module).shared.ledger, 0
        self._is_spoilt = False
        """A NaN in the cache can reach any later token."""

    def build(self, settings: Settings) -> None:
        """The kernels that a generation needs, so that its times are those of its runs."""
        for name in (protocol.PREFILL, _step_entry(settings)):
            _ = self._entries[name].device

    def next_token(
        self, tokens: list[int], settings: Settings, is_cancelled: Callable[[], bool]
    ) -> tuple[int | None, int]:
        """The token after `tokens`, or None if cancelled; and how many the cache already had."""

        def work() -> tuple[int | None, int]:
            before = tokens[:-1]
            reused = self._keep_common(before)
            while (start := len(self._held)) < len(before) and not is_cancelled():
                if len(before) - start > self._chunk // _CHUNK_TOKENS_A_STEP:
                    self._prefill(before[start : start + self._chunk])
                else:
                    self._step(before[start], settings)
            return None if is_cancelled() else self._step(tokens[-1], settings), reused

        return self._recovering(work)

    def logits(self, tokens: list[int]) -> Array:
        score = self._entries[protocol.SCORE]
        rows, vocabulary = score.outputs[0].shape
        logits = np.empty((len(tokens), vocabulary), np.float32)

        def work() -> None:
            self._held = []
            for start in range(0, len(tokens), self._chunk):
                self._prefill(chunk := tokens[start : start + self._chunk])
                for first in range(0, len(chunk), rows):
                    found = score.run({protocol.FIRST_ROW: [first]})[protocol.LOGITS]
                    part = logits[start : start + len(chunk)][first : first + rows]
                    part[:] = found[: len(part)]
                    self._is_spoilt |= bool(np.isnan(found).any())

        self._recovering(work)
        return logits

    def _recovering(self, work: Callable[[], T]) -> T:
        with self._lock:
            if self._ledger.writes != self._writes:
                # The module has served another user.
                self._held, self._poised = [], None
            try:
                if not self._is_spoilt:
                    with suppress(StateError):
                        return work()
                self._held, self._poised = [], None
                self._module.reset()
                self._is_spoilt = False
                return work()
            except Error as error:
                # That advice is for a module. Here the next call follows it by itself.
                error.args = (error.args[0].removesuffix(IS_LOST),)
                raise
            finally:
                self._writes = self._ledger.writes

    def _keep_common(self, tokens: list[int]) -> int:
        if self._held != tokens:
            pairs = enumerate(zip(self._held, tokens, strict=False))
            del self._held[next((n for n, (a, b) in pairs if a != b), len(tokens)) :]
        return len(self._held)

    def _prefill(self, tokens: Sequence[int]) -> None:
        chunk = np.zeros(self._chunk, np.int32)
        chunk[: len(tokens)] = tokens
        inputs = {protocol.TOKENS: chunk, protocol.START: np.array([len(self._held)], np.int32)}
        self._entries[protocol.PREFILL].run(inputs)
        self._held += tokens

    def _step(self, token: int, settings: Settings) -> int:
        entry, position = self._entries[_step_entry(settings)], len(self._held)
        poised, self._poised = self._poised, None
        if poised != (token, position, settings):
            state: dict[str, float] = {protocol.TOKEN: token, protocol.POSITION: position}
            if not settings.is_greedy:
                state |= {protocol.TEMPERATURE: settings.temperature, protocol.SEED: settings.seed}
                state |= {protocol.TOP_K: settings.top_k, protocol.TOP_P: settings.top_p}
            types = {tensor.name: tensor.dtype for tensor in entry.state}
            entry.set_state({name: np.array([x], types[name]) for name, x in state.items()})
        chosen = int(entry.run({})[protocol.NEXT][0])
        if chosen == protocol.NO_TOKEN:
            self._is_spoilt = True
            raise RunError(
                f"The model gave NaN for the token after {position + 1} others. Check its weights, "
                "or load it in float32."
            )
        self._held.append(token)
        self._poised = chosen, position + 1, settings
        return chosen


def _step_entry(settings: Settings) -> str:
    return protocol.DECODE if settings.is_greedy else protocol.SAMPLE
