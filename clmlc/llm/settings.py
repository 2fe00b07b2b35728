"""What a user asks of one generation. The command line imports this file, so it loads quickly."""

import secrets
from numbers import Integral, Real
from typing import Any, Self

from attrs import frozen

from clmlc.errors import OptionError

DEFAULT_TEMPERATURE = 0.7
_COLDEST, _HOTTEST = 1e-20, 1e20
"""Logits over these are still float32 numbers, and nothing beyond them chooses differently."""


@frozen
class Settings:
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    seed: int

    @classmethod
    def checked(cls, max_tokens: Any, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> Self:
        for name, value, end in (
            ("max_tokens", max_tokens, None),
            ("top_k", top_k, None),
            ("seed", seed, 2**32),
        ):
            is_whole = _is(value, Integral) and value >= 0 and (end is None or value < end)
            if value is not None and not is_whole:
                limit = f" to {end - 1}" if end else ""
                raise OptionError(f"{name} must be a whole number from 0{limit}, not {value!r}.")
        if not (_is(temperature, Real) and 0 <= temperature < float("inf")):
            raise OptionError(f"temperature must be a number from 0, not {temperature!r}.")
        if top_p is not None and not (_is(top_p, Real) and 0 < top_p <= 1):
            raise OptionError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
        return cls(
            None if max_tokens is None else int(max_tokens),
            float(min(temperature, _HOTTEST)),
            int(min(top_k or 0, 2**31 - 1)),
            1.0 if top_p is None else max(float(top_p), _COLDEST),
            secrets.randbits(32) if seed is None else int(seed),
        )

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _COLDEST


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
