"""Reads a table of photos and classes, as people and spreadsheets write them."""

import codecs
import csv
import io
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from clmlc.errors import InputError
from clmlc.tools.photos import is_photo

Row = tuple[int, list[str]]
"""A line's number, and its cells."""

_SEPARATORS = ("\t", ",", ";", "|", " ")
_CLASS_HEADINGS = (
    *("classindex", "labelindex", "classidx", "classid", "labelid", "label", "labels"),
    *("class", "target", "category", "classname", "y"),
)
_TOTALS = ("total", "sum", "grand total")
_ANY_NUMBER = re.compile(r"[-+\u2212]?[\d.,]*\d(?:[eE][-+]?\d+)?")
_FORM = "Each line needs a photo's name and its class, as in 'cat.jpg,281'."


class NoPhotosError(InputError):
    """The file is something else, such as a list of the classes' names."""


def read_labels(
    path: Path, folders: Sequence[Path], photos: Sequence[Path]
) -> list[tuple[Path, str]]:
    """Each photo and its class. Names are looked up in `folders`, then among `photos`."""
    finder, text = _Finder(folders, photos), _read_text(path)

    def fit(rows: list[Row]) -> int:
        return sum(
            len(list(filter(None, c))) > 1 and any(map(finder.knows, c)) for _, c in rows[:50]
        )

    rows = max((_split(text, separator) for separator in _SEPARATORS), key=fit)
    votes = Counter(n for _, row in rows for n, cell in enumerate(row) if finder.knows(cell))
    if not votes:
        raise NoPhotosError(f"{path} names no photos. {_FORM}")
    # Where names lack a suffix, a column of numbers can look like names too.
    names = max(votes, key=lambda n: (votes[n], len({_cell(row, n) for _, row in rows})))
    start = next(n for n, (_, row) in enumerate(rows) if finder.knows(_cell(row, names)))
    headings = rows[start - 1][1] if start else []
    rows = [
        (line, row)
        for line, row in rows[start:]
        if row != headings and _folded(_cell(row, names)) not in _TOTALS
    ]
    has_suffixes = any(is_photo(Path(_cell(row, names))) for _, row in rows)
    classes = _class_column(path, headings, rows, names)
    for line, row in rows:
        name = _cell(row, names)
        if not (name and _cell(row, classes)) or (has_suffixes and not finder.knows(name)):
            raise InputError(f"{path}, line {line}: cannot read {' '.join(row).strip()!r}. {_FORM}")
    labels = _as_classes(path, [(line, row[classes]) for line, row in rows])
    paths = [finder.find(row[names]) for _, row in rows]
    if not any(photo.exists() for photo in paths):
        raise InputError(
            f"None of the photos in {path} exists, such as {paths[0]}. Give their folder as FOLDER."
        )
    return list(zip(paths, labels, strict=True))


class _Finder:
    """Finds a photo by its path, or else by its name in any case, with or without its suffix."""

    def __init__(self, folders: Sequence[Path], photos: Sequence[Path]) -> None:
        self._folders = folders
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for photo in photos:
            for name in (photo.name, photo.stem):
                self._by_name[_folded(name)].append(photo)
                self._by_name[_folded(f"{photo.parent.name}/{name}")].append(photo)

    def knows(self, cell: str) -> bool:
        return is_photo(Path(cell)) or _folded(cell) in self._by_name

    def find(self, cell: str) -> Path:
        name = cell.replace("\\", "/")
        for folder in self._folders:
            if os.path.isfile(folder / name):
                return folder / name
        tail = "/".join(name.split("/")[-2:])
        matches = self._by_name.get(_folded(tail), [])
        if not matches and (":" in name or name.startswith("/")):
            # A full path from another machine.
            matches = self._by_name.get(_folded(name.rpartition("/")[2]), [])
        if len(matches) > 1:
            raise InputError(
                f"The label file's {cell!r} could be {matches[0]} or {matches[1]}. Give its path."
            )
        return matches[0] if matches else self._folders[0] / name


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook. Save its sheet as CSV.")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", "replace")
    elif b"\0" in content[:2]:
        text = content.decode("utf-16-le" if content[0] else "utf-16-be", "replace")
    else:
        try:
            text = content.decode()
        except UnicodeDecodeError:
            text = content.decode("cp1252", "replace")
    return re.sub("\r\n?", "\n", re.sub("[\ufeff\u200b\x1a\0]", "", text))


def _split(text: str, separator: str) -> list[Row]:
    """The lines that are neither empty nor comments."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error:
        return []
    if separator == " ":
        rows = [(line, _rejoined(row)) for line, row in rows]
    return [(line, row) for line, row in rows if any(row) and not _is_comment(row)]


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("# ") or (row[0].startswith("#") and not is_photo(Path(row[0])))


def _rejoined(words: list[str]) -> list[str]:
    """Mends a photo's name and a class's name that have spaces in them."""
    words = [word for word in words if word]
    end = next((n + 1 for n, word in enumerate(words) if is_photo(Path(word))), len(words))
    if end == len(words):
        return words
    rest = words[end:]
    has_numbers = any(map(_ANY_NUMBER.fullmatch, rest))
    return [" ".join(words[:end]), *(rest if has_numbers else [" ".join(rest)])]


def _class_column(path: Path, headings: list[str], rows: list[Row], names: int) -> int:
    others = sorted({n for _, row in rows for n, cell in enumerate(row) if cell} - {names})
    if not others:
        raise InputError(f"{path} gives no classes. {_FORM}")
    titles = {re.sub("[^a-z]", "", _cell(headings, n).lower()): n for n in others}
    titled = [titles[title] for title in _CLASS_HEADINGS if title in titles]
    numeric = [n for n in titled or others if all(_whole(_cell(r, n)) for _, r in rows)]
    if titled or len(others) == 1:
        return (numeric or titled or others)[0]
    if len(numeric) == 1 and numeric[0] > names and not headings:
        return numeric[0]
    raise InputError(
        f"{path} has {len(others)} columns that could be the class. Put 'label' above the one."
    )


def _as_classes(path: Path, cells: list[tuple[int, str]]) -> list[str]:
    """All numbers, or all names."""
    numbers = [_whole(cell) for _, cell in cells]
    if 2 * sum(bool(_ANY_NUMBER.fullmatch(cell)) for _, cell in cells) < len(cells):
        return [_plain(cell) for _, cell in cells]
    for (line, cell), number in zip(cells, numbers, strict=True):
        if number is None:
            raise InputError(
                f"{path}, line {line}: the class {cell!r} is not a whole number from 0. "
                "Correct it, or remove the line."
            )
    return [number for number in numbers if number]


def _whole(cell: str) -> str | None:
    """The digits of 281, 281.0, 281,00 or 2.81E+02. Not of 1.000, which may be a thousand."""
    if not re.fullmatch(r"\+?\d+([.,]0{1,2}|([.,]\d+)?[eE][-+]?\d{1,2})?", cell):
        return None
    number = Fraction(cell.replace(",", "."))
    return str(number) if number.denominator == 1 else None


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _folded(name: str) -> str:
    return _plain(name).replace("\\", "/").casefold()


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())
