"""A pipeline as text, such as `imagenet frame=480x640 format=nv21`."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from clmlc.errors import OptionError, unknown
from clmlc.preprocess.pipeline import Pipeline, imagenet, with_fields

_PRESETS = {"imagenet": imagenet}
_FLAGS = {"true": True, "false": False}


def as_pipeline(given: object) -> Pipeline:
    if isinstance(given, Pipeline):
        return given
    if isinstance(given, Mapping):
        return with_fields(**given)
    if not isinstance(given, str) or not given.strip():
        raise OptionError(
            f"Cannot preprocess with {given!r}. Give 'imagenet' or a clmlc.preprocess.Pipeline."
        )
    # Words are parted by spaces or commas, but commas also part the numbers of one value.
    preset, *words = re.split(r"(?:^|[\s,]+)(\w+)\s*=\s*", given.strip())
    if preset and preset.lower() not in _PRESETS:
        advice = " Fields follow as in 'imagenet frame=480x640 mirror=true'."
        raise OptionError(unknown("preprocessing preset", preset, _PRESETS) + advice)
    values = {
        name: text if name == "input" else _value(text)
        for name, text in zip(words[::2], words[1::2], strict=True)
    }
    return (_PRESETS[preset.lower()] if preset else with_fields)(**values)


def from_notes(notes: Mapping[str, Any]) -> Pipeline | None:
    """The pipeline that a plan was compiled with."""
    noted = notes.get("options", {}).get("preprocess")
    return None if noted is None else as_pipeline(noted)


def _value(text: str) -> Any:
    try:
        parts = [Fraction(part) for part in re.split(r"[,xX\u00d7]", text.strip("[]()"))]
    except (ValueError, ZeroDivisionError):
        return _FLAGS.get(text.lower(), text)
    numbers = [int(part) if part.denominator == 1 else float(part) for part in parts]
    return numbers[0] if len(numbers) == 1 else tuple(numbers)
