"""Gives the classes of a data set the numbers that they have in the model."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from clmlc.errors import InputError
from clmlc.evaluation.dataset import Dataset
from clmlc.evaluation.lines import plain, read_lines, whole

_IMAGENET_AND_BACKGROUND = 1001
_ANY_NUMBER = re.compile(r"[-+\u2212]?[\d., ]*\d([eE][-+]?\d+)?")
_LIST = "Give --classes FILE, with the model's classes one a line"


def number_classes(
    data: Dataset, scores: int, rule: str | None, offset: int | None
) -> dict[str, int]:
    """`rule` is that of `--classes`, and the model gives a photo so many `scores`."""
    used = sorted({sample.label for sample in data.samples})
    rule = rule or _plain_rule(data, used)
    if rule == "numbers":
        numbers = {name: int(number) for name in used if (number := whole(name))}
        if offset is None and scores == _IMAGENET_AND_BACKGROUND and 1000 not in numbers.values():
            raise InputError(
                f"The model scores {scores} classes, so its first may be a background. "
                "Give --label-offset 1 if it is, or else --label-offset 0."
            )
    else:
        names = _sorted(data) if rule == "sorted" else _listed(Path(rule))
        is_last = offset == 0 and scores == _IMAGENET_AND_BACKGROUND == len(names) + 1
        if len(names) + (offset or 0) != scores and not is_last:
            raise InputError(
                f"The model scores {scores} classes, and {len(names)} are named, so their numbers "
                f"are unknown. {_LIST}, or --label-offset 1 if it only adds a background first."
            )
        times = Counter(map(plain, names))
        numbers = {name: n for n, name in enumerate(map(plain, names)) if times[name] == 1}
        numbers = {name: numbers[plain(name)] for name in used if plain(name) in numbers}
    for sample in data.samples:
        if sample.label not in numbers:
            wanted = "a whole number from 0" if rule == "numbers" else f"listed once in {rule}"
            raise InputError(f"The class {sample.label!r} of {sample.path} is not {wanted}.")
        if numbers[sample.label] + (offset or 0) not in range(scores):
            raise InputError(
                f"{sample.path} is of class {sample.label}, but the model scores only the classes "
                f"0 to {scores - 1}. Number the classes as it does, or give --label-offset."
            )
    return {name: number + (offset or 0) for name, number in numbers.items()}


def _plain_rule(data: Dataset, used: Sequence[str]) -> str:
    if all(map(whole, used)):
        return "numbers"
    if data.table and any(map(_ANY_NUMBER.fullmatch, used)):
        odd = next(sample for sample in data.samples if not whole(sample.label))
        raise InputError(
            f"{data.table}, line {odd.line}: the class {odd.label!r} is not a whole number from "
            "0. Correct it, or give --classes sorted if all classes are names."
        )
    spellings: dict[str, str] = {}
    for name in data.classes if data.table else ():
        if (other := spellings.setdefault(name.casefold().rstrip("."), name)) != name:
            raise InputError(
                f"{data.table} has the classes {other!r} and {name!r}. Spell a class one way, or "
                "give --classes sorted if they differ."
            )
    for path in (path for path in data.lists if _listed(path) not in ([], data.classes)):
        raise InputError(
            f"{path} names no photos, and is not their classes in sorted order. {_LIST}, or "
            "--classes sorted."
        )
    return "sorted"


def check_numbered_classes(
    guesses: Sequence[tuple[str, int]], numbers: Mapping[str, int], scores: int, offset: int | None
) -> None:
    """Numbers for names leave a doubt, since torchvision and Keras sort them as text, 10 before 2.

    Only the model knows how it was trained. `guesses` has each photo's class and best score.
    """
    named = {name: int(number) for name in numbers if (number := whole(name))}
    if len(named) < len(numbers):
        return
    width = max((len(name) for name in named if name.startswith("0")), default=1)
    shift = offset or 0
    everyone = {*range(max(-shift, 0), scores - shift), *named.values()}
    order = sorted(everyone, key=lambda number: f"{number:0{width}}")
    places = {number: place for place, number in enumerate(order, max(shift, 0))}
    as_text = sum(places[named[name]] == best for name, best in guesses)
    if as_text > (as_numbers := sum(numbers[name] == best for name, best in guesses)):
        raise InputError(
            f"The numbered classes are ambiguous: {as_numbers} photos are right by their numbers, "
            f"but {as_text} if the model was trained with them sorted as text, 10 before 2, as "
            "torchvision and Keras do. Give --classes sorted for that (with only some of its "
            "classes here, --classes FILE), or --classes numbers."
        )


def _sorted(data: Dataset) -> list[str]:
    # Every code page puts its own letters after ASCII's, but in an order of its own.
    starts = {re.sub("[^\0-~].*", "?", name) for name in data.classes}
    if data.table and len(starts) < len(data.classes) and not read_lines(data.table)[1]:
        raise InputError(
            f"The order of the classes in {data.table} depends on its code page. Save it as UTF-8."
        )
    return data.classes


def _listed(path: Path) -> list[str]:
    return "\n".join(map(plain, read_lines(path)[0])).rstrip().splitlines()
