"""The values of a config.json or of GGUF metadata, each checked as it is read."""

import math
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from clmlc.errors import ModelError


@frozen
class Settings:
    """A value that is null counts as absent. With no default, a value is required."""

    values: Mapping[str, Any]
    file: Path
    prefix: str = ""
    """What stands before these keys, for messages."""

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        if type(value := self.get(key, default)) is not int or not least <= value < 2**31:
            raise self.wrong(key, f"a whole number, {least} or more")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if type(value := self.get(key, default)) not in (int, float) or not 0 < value < math.inf:
            raise self.wrong(key, "a positive number")
        return float(value)

    def flag(self, key: str) -> bool:
        if (value := self.get(key, False)) not in (False, True):
            raise self.wrong(key, "true or false")
        return bool(value)

    def tokens(self, key: str) -> list[int]:
        value = self.get(key, [])
        listed = value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in listed):
            raise self.wrong(key, "a token's number, or a list of them")
        return listed

    def section(self, key: str) -> "Settings":
        if not isinstance(values := self.get(key, {}), dict):
            raise self.wrong(key, "an object")
        return Settings(values, self.file, f"{self.prefix}{key}.")

    def over(self, defaults: Mapping[str, Any]) -> "Settings":
        return evolve(self, values={**defaults, **self.values})

    def allow(self, key: str, *allowed: object) -> None:
        """It may also be absent."""
        if self.get(key) is not None and self.values[key] not in allowed:
            known = " or ".join(map(repr, allowed))
            raise self.unsupported(key, f"It runs only {known}." if allowed else "")

    def unsupported(self, key: str, advice: str = "") -> ModelError:
        return ModelError(f"{self._stated(key)}, which clmlc does not support. {advice}".strip())

    def wrong(self, key: str, expected: str) -> ModelError:
        return ModelError(f"{self._stated(key)}. It must be {expected}.")

    def _stated(self, key: str) -> str:
        if self.get(key) is None:
            return f"{self.file} has no {self.prefix}{key}"
        short = reprlib.Repr()
        short.maxstring = 80
        return f"{self.file} has {self.prefix}{key} = {short.repr(self.values[key])}"
