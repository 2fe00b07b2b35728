"""One answer, as an iterator that runs the model."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Literal, Protocol, TypeVar

import numpy as np
from attrs import frozen

from clmlc.errors import InputError, ModelError
from clmlc.llm.driver import Driver
from clmlc.llm.settings import Settings

T = TypeVar("T")
Ending = Literal["stop", "max_tokens", "cancelled", "context", "error"]


class ContextFullError(InputError):
    """The tokens do not fit the context that the model was compiled for."""


@frozen
class Facts:
    context: int
    vocabulary: int
    stop_tokens: tuple[int, ...]

    @classmethod
    def of(cls, attachment: bytes) -> "Facts":
        if len(attachment) < 8 or len(attachment) % 4:
            raise ModelError("The module's facts of its language model are damaged.")
        context, vocabulary, *stop_tokens = np.frombuffer(attachment, "<i4").tolist()
        return cls(context, vocabulary, tuple(stop_tokens))

    def full(self, problem: str) -> ContextFullError:
        return ContextFullError(
            f"The context of {self.context} tokens is full: {problem}. Shorten the text, or load "
            "the model with a larger context (--context)."
        )


class Stream(Protocol[T]):
    """Makes what a generation yields of its tokens."""

    def push(self, token: int) -> list[T]: ...

    def flush(self) -> list[T]: ...


class TokenStream:
    def push(self, token: int) -> list[int]:
        return [token]

    def flush(self) -> list[int]:
        return []


class Generation(Iterator[T]):
    """Made by a model's `generate`, `generate_tokens` and `chat`."""

    def __init__(
        self, driver: Driver, facts: Facts, prompt: list[int], settings: Settings, stream: Stream[T]
    ) -> None:
        self.prompt = tuple(prompt)
        self.seed = settings.seed
        self.ending: Ending | None = None
        """Why it ended. None until then."""
        self.reused = 0
        """How many of the prompt's tokens were in the cache already."""
        self.seconds: list[float] = []
        """The time of each choice of a token. The first includes the prompt's."""
        self._driver, self._facts, self._settings, self._stream = driver, facts, settings, stream
        self._sequence, self._ready = list(prompt), deque[T]()
        self._is_cancelled, self._failure = False, list[ContextFullError]()

    @property
    def tokens(self) -> list[int]:
        """Those generated so far, without the stop token."""
        return self._sequence[len(self.prompt) :]

    def cancel(self) -> None:
        """From any thread. The iterator ends after the run that is under way."""
        self._is_cancelled = True

    def close(self) -> None:
        self.cancel()
        self._ready.clear()
        self._failure.clear()
        self.ending = self.ending or "cancelled"

    def __next__(self) -> T:
        try:
            while not self._ready and not self.ending:
                if ending := self._advance():
                    self._ready += self._stream.flush()
                    self.ending = ending
        except BaseException as error:
            self.ending = "error" if isinstance(error, Exception) else "cancelled"
            raise
        if self._ready:
            return self._ready.popleft()
        raise self._failure.pop() if self._failure else StopIteration

    def _advance(self) -> Ending | None:
        count = len(self._sequence) - len(self.prompt)
        if count == self._settings.max_tokens:
            return "max_tokens"
        if self._is_cancelled:
            return "cancelled"
        if len(self._sequence) > self._facts.context:
            problem = f"the answer was cut after {count}, beside a prompt of {len(self.prompt)}"
            self._failure.append(self._facts.full(problem))
            return "context"
        if not count:
            self._driver.build(self._settings)
        start = time.perf_counter()
        token, reused = self._driver.next_token(
            self._sequence, self._settings, lambda: self._is_cancelled
        )
        self.reused = self.reused if count else reused
        if token is None:
            return "cancelled"
        self.seconds.append(time.perf_counter() - start)
        if token in self._facts.stop_tokens:
            return "stop"
        self._sequence.append(token)
        self._ready += self._stream.push(token)
        return None
