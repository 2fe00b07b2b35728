"""A language model, as users hold it."""

import functools
import json
import weakref
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

from clmlc.arrays import Array
from clmlc.errors import InputError, ModelError
from clmlc.files import PathLike
from clmlc.frontends.language import protocol
from clmlc.llm.driver import Driver
from clmlc.llm.generation import Ending, Facts, Generation, Stream, TokenStream
from clmlc.llm.settings import DEFAULT_TEMPERATURE, Settings
from clmlc.llm.text_stream import TextStream
from clmlc.prompts.template import ChatTemplate
from clmlc.prompts.tokenizer import Tokenizer
from clmlc.runtime.device import Device
from clmlc.runtime.module import Module

T = TypeVar("T")
Messages = Sequence[Mapping[str, Any]]
Tokens = Sequence[int] | Array


class Model:
    """Made by `clmlc.llm.load`. It opens the device when it first runs.

    Its generations may be interleaved, also by threads. They share one cache, so that is slow.
    """

    def __init__(self, module: Module) -> None:
        self._attachments = module.attachments
        if protocol.FACTS not in self._attachments or set(protocol.ENTRIES) - set(module.entries):
            raise ModelError(
                "The module is not a whole language model. Give a hub name, a model's folder, a "
                ".gguf file, or a .clmlc file that was compiled from one of them with all entries."
            )
        self.module, self._driver = module, Driver(module)
        self._facts = Facts.of(self._attachments[protocol.FACTS])
        self.context, self.stop_tokens = self._facts.context, self._facts.stop_tokens
        self.vocabulary_size = self._facts.vocabulary
        self._last: Generation[Any] | None = None
        self._generations: list[weakref.ref[Generation[Any]]] = []

    @property
    def device(self) -> Device:
        """Loads the model."""
        return self.module.entry(protocol.PREFILL).device

    @property
    def ending(self) -> Ending | None:
        """Why the last generation ended. None while it goes on."""
        return self._last.ending if self._last else None

    def logits(self, ids: Tokens) -> Array:
        """float32 [tokens, vocabulary], from an empty cache."""
        return self._driver.logits(self._fitting(ids))

    def generate(
        self,
        text: str,
        max_tokens: int | None = None,
        temperature: float = DEFAULT_TEMPERATURE,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Generation[str]:
        """Continues `text`, in pieces. It raises ContextFullError after the last that fits.

        Args:
            max_tokens: by default it goes on until a stop token.
            temperature: 0 takes the likeliest token.
            top_k: draws among so many of the likeliest tokens; by default, or with 0, among all.
            top_p: then among the fewest whose chances add up to this.
            seed: from 0 to 2**32 - 1. By default a new one.
        """
        settings = Settings.checked(max_tokens, temperature, top_k, top_p, seed)
        prompt = self.encode(text)
        return self._start(prompt, settings, TextStream(self._tokenizer, prompt))

    def generate_tokens(
        self,
        ids: Tokens,
        max_tokens: int | None = None,
        temperature: float = DEFAULT_TEMPERATURE,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Generation[int]:
        """As `generate`, from ids to ids. It needs no tokenizer."""
        settings = Settings.checked(max_tokens, temperature, top_k, top_p, seed)
        return self._start(ids, settings, TokenStream())

    def chat(
        self,
        messages: Messages,
        max_tokens: int | None = None,
        temperature: float = DEFAULT_TEMPERATURE,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Generation[str]:
        """The next answer, as `generate` gives text. `variables` are for the chat template.

        Give all the messages each time. What the cache already holds of them is not run again.
        """
        settings = Settings.checked(max_tokens, temperature, top_k, top_p, seed)
        prompt = self.encode_chat(messages, variables)
        return self._start(prompt, settings, TextStream(self._tokenizer))

    def cancel(self) -> None:
        """Ends every generation that was started before, from any thread."""
        for reference in tuple(self._generations):
            if generation := reference():
                generation.cancel()

    def encode(self, text: str) -> list[int]:
        """The ids from which `generate` starts. No text becomes a control token."""
        if not isinstance(text, str):
            raise InputError(
                f"Give the text as a str, not as {type(text).__name__}. `generate_tokens` takes "
                "ids, and `chat` takes messages."
            )
        return self._tokenizer.encode(text, framed=True)

    def encode_chat(
        self, messages: Messages, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids from which `chat` starts."""
        return self._tokenizer.encode(self._template.render(messages, variables), framed=False)

    def decode(self, ids: Tokens) -> str:
        """Special tokens give no text."""
        return self._tokenizer.decode(self._checked(ids))

    def save(self, path: PathLike) -> None:
        """A `.clmlc` file with the tokenizer and the chat template, which `load` takes."""
        self.module.save(path)

    def __repr__(self) -> str:
        module = self.module
        return f"<clmlc.llm.Model: context {self.context}, {module.precision}, {module.target!r}>"

    def _start(self, ids: Tokens, settings: Settings, stream: Stream[T]) -> Generation[T]:
        if not (prompt := self._fitting(ids)):
            raise InputError("The prompt is empty. The model needs a token to go on from.")
        self._last = started = Generation(self._driver, self._facts, prompt, settings, stream)
        self._generations.append(weakref.ref(started, self._generations.remove))
        return started

    def _fitting(self, ids: object) -> list[int]:
        if len(tokens := self._checked(ids)) > self.context:
            raise self._facts.full(f"the prompt alone has {len(tokens)}")
        return tokens

    def _checked(self, ids: object) -> list[int]:
        given = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(given, str | bytes) or not isinstance(given, Sequence):
            raise InputError(f"Give the tokens as a list of ids, not as {type(given).__name__}.")
        for token in given:
            is_whole = isinstance(token, Integral) and not isinstance(token, bool)
            if not (is_whole and 0 <= token < self.vocabulary_size):
                raise InputError(
                    f"A token's id must be a whole number from 0 to {self.vocabulary_size - 1}, "
                    f"not {token!r:.60}."
                )
        return list(map(int, given))

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        if protocol.TOKENIZER not in self._attachments:
            raise ModelError(
                "The model has no tokenizer, so it takes no text. `generate_tokens` and `logits` "
                "take ids."
            )
        definition = self._attachments[protocol.TOKENIZER]
        return Tokenizer(definition, self.stop_tokens, self._text(protocol.TEMPLATE))

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if not (source := self._text(protocol.TEMPLATE)):
            raise ModelError(
                "The model has no chat template, so it cannot chat. Take an instruction-tuned "
                "model, or continue a text with `generate`."
            )
        try:
            named = dict(json.loads(self._text(protocol.SPECIAL_TOKENS) or "{}"))
        except (TypeError, ValueError) as error:
            raise ModelError(f"The model's {protocol.SPECIAL_TOKENS} is damaged.") from error
        return ChatTemplate(source, {n: x for n, x in named.items() if isinstance(x, str)})

    def _text(self, attachment: str) -> str:
        return self._attachments.get(attachment, b"").decode(errors="replace")
