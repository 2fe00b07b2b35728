"""A chat template as the texts between its messages. `TurnMarkers.java` renders them likewise, and
docs/file-format.md describes them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001))))
"""What `str.strip` removes."""
DATE_LETTERS = "aAbBdDFHIjmMRSTyY"
"""Those that mean the same to strftime and to Java's `%t`."""
SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
FIRST_USER, USER_AFTER_SYSTEM = "first_user", "user_after_system"
"""Llama 2 trims these together with a system message, which may be its default one."""


@dataclass
class Markers:
    patterns: dict[str, str]
    """For strftime."""
    rules: list[tuple[str, str]] = field(default_factory=list)

    def entries(self) -> Iterator[tuple[str, str]]:
        yield from self.patterns.items()
        yield from self.rules

    def render(self, system: str | None, turns: Sequence[str], date: datetime) -> str:
        marker = {key: _filled(pattern, date) for key, pattern in self.patterns.items()}
        host = len(turns) - 1 if "before_late_system" in marker else 0
        text = ""
        for number, turn in enumerate(turns):
            if system is not None and number == host:
                text += marker["before_late_system" if number else "before_system"]
                text += self._edited(SYSTEM, system) + marker["after_system"]
                text += self._edited(USER_AFTER_SYSTEM, turn)
            elif number % 2:
                text += marker["after_user"] + self._edited(ASSISTANT, turn)
            elif number:
                text += marker["after_assistant"] + self._edited(USER, turn)
            else:
                text += marker["start"] + self._edited(FIRST_USER, turn)
        return text + marker["prompt"]

    def _edited(self, place: str, text: str) -> str:
        rules = dict(self.rules)
        text = text.lstrip(rules.get(f"trim_start.{place}", ""))
        text = text.rstrip(rules.get(f"trim_end.{place}", ""))
        if place == ASSISTANT and (end := rules.get("reasoning_end")) and end in text:
            return text.rpartition(end)[2].lstrip(rules["after_reasoning"])
        return text


def _filled(pattern: str, date: datetime) -> str:
    return re.sub(f"%[%{DATE_LETTERS}]", lambda found: date.strftime(found[0]), pattern)
