"""Finds a chat template's turn markers by rendering it, and checks that they reproduce it."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime

from clmlc.errors import Error, ModelError
from clmlc.prompts.authorship import own_part, plain
from clmlc.prompts.markers import (
    ASSISTANT,
    BLANKS,
    DATE_LETTERS,
    FIRST_USER,
    SYSTEM,
    USER,
    USER_AFTER_SYSTEM,
    Markers,
)
from clmlc.prompts.template import ChatTemplate

_Conversation = tuple[str | None, list[str]]
"""A system message, if any, and the texts of the user and the assistant in turn."""

_SYSTEM, *_TURNS = (f"Zq{number:02}xJ" for number in range(20))
_WORD = re.compile(r"(Zq\d\dxJ)")
_PERCENT = "\U000f0025"
"""Stands for the % of a date while the template's own are doubled."""
_DATES = datetime(2031, 3, 1, 4, 5, 6), datetime(2048, 12, 27, 23, 58, 59)
_AWKWARD = "Aa  é\t\"'\\ <&> %d {0} {{ x }}\r\n\n\n# 😀\u200b\ufeff"


def markers_of(
    template: ChatTemplate, variables: Mapping[str, object], controls: Collection[str]
) -> Markers:
    """Raises the reason if markers cannot do what the template does."""
    return _Study(template, variables, controls).markers()


class _Study:
    def __init__(
        self, template: ChatTemplate, variables: Mapping[str, object], controls: Collection[str]
    ) -> None:
        self._template, self._variables, self._controls = template, variables, controls
        literals = sorted(dict.fromkeys(template.literals), key=len)
        self._phrases = [text for text in literals if text.strip() and "\0" not in text]
        self._found = Markers({})

    def markers(self) -> Markers:
        self._find_turns()
        self._find_reasoning()
        self._check(None, (USER, ASSISTANT))
        without = Markers(dict(self._found.patterns), list(self._found.rules))
        try:
            self._find_system()
            self._check(_SYSTEM, (SYSTEM, USER, ASSISTANT))
        except Error as error:
            return Markers(without.patterns, [*without.rules, ("no_system", str(error))])
        return self._found

    def _find_turns(self) -> None:
        words, texts = self._split(None, _TURNS[:3])
        if words != _TURNS[:3]:
            raise ModelError("It does not write each message once, in order and unchanged.")
        keys = "start", "after_user", "after_assistant", "prompt"
        self._found.patterns |= zip(keys, texts, strict=True)
        self._find_trimming(FIRST_USER, _TURNS[0], None, 1)
        self._find_trimming(USER, _TURNS[2], None, 3)
        self._find_trimming(ASSISTANT, _TURNS[1], None, 3)

    def _find_system(self) -> None:
        words, texts = self._split(_SYSTEM, _TURNS[:1])
        if words != [_SYSTEM, _TURNS[0]]:
            raise ModelError("It does not write a system message once, before the user's.")
        self._found.patterns |= {"before_system": texts[0], "after_system": texts[1]}
        words, texts = self._split(_SYSTEM, _TURNS[:3])
        if words == [*_TURNS[:2], _SYSTEM, _TURNS[2]]:
            self._found.patterns["before_late_system"] = texts[2]
        self._find_trimming(SYSTEM, _SYSTEM, _SYSTEM, 1)
        self._find_trimming(USER_AFTER_SYSTEM, _TURNS[0], _SYSTEM, 1)

    def _find_trimming(self, place: str, word: str, system: str | None, count: int) -> None:
        def padded(form: str, blanks: str) -> str:
            texts = {word: form.format(word=word, blanks=blanks)}
            return self._real(*_replaced((system, _TURNS[:count]), texts))

        for side, form in (("start", "{blanks}{word}"), ("end", "{word}{blanks}")):
            if blanks := _ignored(functools.partial(padded, form)):
                self._add(f"trim_{side}.{place}", blanks)

    def _find_reasoning(self) -> None:
        """The phrase up to which an earlier answer is dropped."""

        def kept(phrase: str, blanks: str = "") -> str | None:
            answer = f"{_TURNS[3]}{phrase}{blanks}{_TURNS[1]}"
            try:
                text = self._real(None, [_TURNS[0], answer, _TURNS[2]])
            except Error:
                return None
            return text if _TURNS[1] in text and _TURNS[3] not in text else None

        if not (end := next(filter(kept, self._phrases), None)):
            return
        plain_rules = self._found.rules
        rules = [
            ("reasoning_end", end),
            ("after_reasoning", _ignored(functools.partial(kept, end))),
        ]
        self._found.rules = plain_rules + rules
        try:
            self._compare(None)
        except Error:
            # The phrase will be reserved, and answers without it still work.
            self._found.rules = plain_rules

    def _check(self, system: str | None, roles: Sequence[str]) -> None:
        """A template may treat a blank message, or one with some phrase, in its own way. Then only
        such messages are refused."""
        self._compare(system)
        for role in roles:
            if not all(self._agrees(system, role, blank) for blank in ("", " \n")):
                self._add("needs_text", role)
            rules = self._found.rules
            reserved = [phrase for key, phrase in rules if key == f"reserved_{role}"]
            for phrase in self._phrases:
                is_new = not any(part in phrase for part in reserved)
                texts = phrase, f"a {phrase} b"
                if is_new and not all(self._agrees(system, role, text) for text in texts):
                    reserved.append(phrase)
                    self._add(f"reserved_{role}", phrase)

    def _compare(self, system: str | None) -> None:
        for number, conversation in enumerate(self._battery(system)):
            date = _DATES[number % 2]
            expected = self._real(*conversation, date.strftime)
            if (found := self._found.render(*conversation, date)) != expected:
                raise ModelError(_difference(expected, found))

    def _add(self, key: str, value: str) -> None:
        if (key, value) not in self._found.rules:
            self._found.rules.append((key, value))

    def _battery(self, system: str | None) -> Iterator[_Conversation]:
        forms = ["@", f"{BLANKS}@{_AWKWARD}@{BLANKS}", f"@{' long' * 2000}"]
        forms += [" \n@\n ", "\n @ \n"]
        if end := dict(self._found.rules).get("reasoning_end"):
            forms += [f" a{end}b{end}\n\n \n@\n ", f"@{end}\n "]
        for count in (1, 3, 5, len(_TURNS)):
            for form in forms if count in (1, 5) else forms[:2]:
                texts = {word: form.replace("@", word) for word in (_SYSTEM, *_TURNS)}
                yield _replaced((system, _TURNS[:count]), texts)
        yield system, [_TURNS[0]] * 5

    def _agrees(self, system: str | None, role: str, text: str) -> bool:
        words = {SYSTEM: [_SYSTEM], USER: _TURNS[0:3:2], ASSISTANT: [_TURNS[1]]}[role]
        conversation = _replaced((system, _TURNS[:3]), dict.fromkeys(words, text))
        try:
            expected = self._real(*conversation)
        except Error:
            return False
        return expected == self._found.render(*conversation, _DATES[0])

    def _split(self, system: str | None, turns: list[str]) -> tuple[list[str], list[str]]:
        """The messages as the template writes them, and the patterns around them."""
        text = self._real(system, turns, _undated)
        own = own_part(text)
        for control in self._controls:
            if text.count(control) != own.count(control):
                raise ModelError(f"It writes {control} in a way that counts as a message's text.")
        if "\0" in text:
            raise ModelError("It writes the character U+0000.")
        parts = _WORD.split(plain(text).replace("%", "%%").replace(_PERCENT, "%"))
        return parts[1::2], parts[::2]

    def _real(
        self, system: str | None, turns: list[str], now: Callable[[str], str] = _DATES[0].strftime
    ) -> str:
        messages = [] if system is None else [{"role": SYSTEM, "content": system}]
        messages += [{"role": (USER, ASSISTANT)[n % 2], "content": x} for n, x in enumerate(turns)]
        return self._template.render(messages, self._variables, now)


def _ignored(render: Callable[[str], str | None]) -> str:
    """The blanks that make no difference there."""
    return next((blanks for blanks in (BLANKS, "\n") if render(blanks) == render("")), "")


def _undated(pattern: str) -> str:
    if not re.fullmatch(f"(?:[^%]|%[%{DATE_LETTERS}])*", pattern):
        raise ModelError(f"It writes the date as {pattern!r}, which an app cannot.")
    return pattern.replace("%", _PERCENT)


def _replaced(conversation: _Conversation, texts: Mapping[str, str]) -> _Conversation:
    system, turns = conversation
    return system and texts.get(system, system), [texts.get(turn, turn) for turn in turns]


def _difference(expected: str, found: str) -> str:
    pairs = enumerate(zip(expected, found, strict=False))
    first = next((n for n, (a, b) in pairs if a != b), min(len(expected), len(found)))
    part = slice(max(first - 20, 0), first + 40)
    return f"In a trial it wrote {plain(expected)[part]!r}, where markers give {found[part]!r}."
