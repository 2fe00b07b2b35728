"""Text that knows which of its characters a chat template wrote, and which came from a message.

It equals the ordinary text, so a template does with it what it would do anyway. An operation that
is not followed here gives a plain `str`, which counts as a message's.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import GeneratorType
from typing import Any, Self

_HOLE = "\0"
_VISIBLE = re.compile(r"\S")


class Authored(str):
    # The sandbox hides names that start with an underscore.
    _own: str

    def __new__(cls, text: str, own: str) -> Self:
        made = super().__new__(cls, text)
        made._own = own
        return made

    def __str__(self) -> str:
        return self

    def __add__(self, other: object) -> str:
        return joined((self, other)) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: object) -> str:
        return joined((other, self)) if isinstance(other, str) else NotImplemented

    def __getitem__(self, part: Any) -> str:
        return Authored(plain(self)[part], self._own[part])

    def __mod__(self, values: object) -> str:
        return following(str.__mod__, self, values)


def by_template(text: str) -> Authored:
    return Authored(text, plain(text))


def plain(text: str) -> str:
    return str.__str__(text)


def own_part(text: str) -> str:
    """As long as `text`, with holes for what came from messages. Blanks stay, to be trimmed."""
    return text._own if isinstance(text, Authored) else _VISIBLE.sub(_HOLE, text)


def joined(parts: Iterable[object]) -> Authored:
    texts = list(map(str, parts))
    return Authored("".join(texts), "".join(map(own_part, texts)))


def following(operation: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Calls it twice. What it also gives without the messages' text is the template's."""
    given = [list(x) if isinstance(x, GeneratorType) else x for x in arguments]
    result = operation(*given, **named)
    if isinstance(result, str | list | tuple) and not isinstance(result, Authored):
        # The holes can make any operation fail, and then nothing is the template's.
        with suppress(Exception):
            holed = {name: _with_holes(value) for name, value in named.items()}
            return _matched(result, operation(*_with_holes(given), **holed))
    return result


def _with_holes(value: object) -> Any:
    if isinstance(value, str):
        return own_part(value)
    if isinstance(value, list | tuple):
        return type(value)(map(_with_holes, value))
    if isinstance(value, int | None):
        return value
    raise TypeError("It may hold a message's text.")


def _matched(result: Any, holed: Any) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(_matched(*pair) for pair in zip(result, holed, strict=True))
    is_aligned = isinstance(result, str) and isinstance(holed, str) and len(result) == len(holed)
    return Authored(result, plain(holed)) if is_aligned else result
