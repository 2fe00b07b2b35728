"""A pipeline as text, such as `imagenet frame=480x640 format=nv21`."""

import re
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any

from attrs import evolve

from clmlc.errors import OptionError, unknown
from clmlc.preprocess.pipeline import Pipeline, imagenet, with_fields

_PRESETS = {"imagenet": imagenet}
_FLAGS = {"true": True, "false": False}
_CONVENTIONS = """The model does not say how to prepare a photo, and a guess would give wrong \
answers. Give the --preprocess that it was trained with, such as:
  --preprocess imagenet            a centre crop, with ImageNet's mean and std
  --preprocess "scale=1/255"       pixels from 0 to 1
  --preprocess "mean=0.5 std=0.5"  pixels from -1 to 1
  --preprocess "scale=1"           pixels from 0 to 255
The last three stretch the whole photo. Add resize=letterbox to keep its proportions, or \
resize=0.875 to crop as for ImageNet."""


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
    for name in {name for name in words[::2] if words[::2].count(name) > 1}:
        raise OptionError(f"The pipeline {given!r} gives {name} twice. Leave one out.")
    values = {
        name: text if name == "input" else _value(text)
        for name, text in zip(words[::2], words[1::2], strict=True)
    }
    return (_PRESETS[preset.lower()] if preset else with_fields)(**values)


def from_notes(notes: Mapping[str, Any]) -> Pipeline | None:
    """The pipeline that a plan was compiled with."""
    noted = notes.get("options", {}).get("preprocess")
    return None if noted is None else as_pipeline(noted)


def declared_in(notes: Mapping[str, Any]) -> Mapping[str, str]:
    """The pipelines that the metadata of a plan's model asked for, by input."""
    return dict(notes.get("declared_preprocess", {}))


def for_photos(text: str | None, declared: Mapping[str, str], inputs: Collection[str]) -> Pipeline:
    """The pipeline that the user gives, or else the one that is declared for one of `inputs`."""
    if text is not None:
        return as_pipeline(text)
    for name in declared.keys() & inputs:
        return evolve(as_pipeline(declared[name]), input=name)
    raise OptionError(_CONVENTIONS)


def _value(text: str) -> Any:
    try:
        parts = [Fraction(part) for part in re.split(r"[,xX\u00d7]", text.strip("[]()"))]
    except (ValueError, ZeroDivisionError):
        return _FLAGS.get(text.lower(), text)
    numbers = [int(part) if part.denominator == 1 else float(part) for part in parts]
    return numbers[0] if len(numbers) == 1 else tuple(numbers)
