"""Reads a table of photos and classes. docs/evaluation.md states the rules."""

import csv
from pathlib import Path

from clmlc.errors import InputError
from clmlc.evaluation.finder import Finder, has_suffix
from clmlc.evaluation.lines import plain, read_lines, whole

_FILE = ("file", "path", "filepath", "imagepath", "filename", "imagename", "image", "img", "photo")
_LABEL = ("label", "labels")
_CLASS_ID = ("labelid", "labelidx", "labelindex", "classid", "classidx", "classindex")
_CLASS = ("class", "classname", "labelname", "target", "category")
_HEADINGS = _FILE + _LABEL + _CLASS_ID + _CLASS
_FORM = "Give CSV in UTF-8, with the line 'file,label', then one for each photo: 'a.jpg,7'."

Row = list[str]


class NoPhotosError(InputError):
    """The file is something else, such as a list of the classes' names."""


def read_labels(path: Path, finder: Finder) -> dict[Path, tuple[str, int]]:
    """The class of each photo as written, and its line."""
    lines = ["" if _is_comment(line) else line for line in read_lines(path)[0]]
    rows = _rows(path, lines, _separator(lines, finder), finder)
    header, start = _header(path, rows, finder)
    table = {line: row for line, row in rows.items() if line >= start and row != header}
    if len(table) > 1 and _is_total(table[max(table)], finder):
        table.popitem()
    photos, classes = _columns(path, header, list(table.values()), finder)
    labels: dict[Path, tuple[str, int]] = {}
    for line, row in table.items():
        name, label = _cell(row, photos), _cell(row, classes)
        if not (name and label) or any(row[len(header) or len(row) :]):
            raise _doubt(path, line, f"cannot read {' '.join(row).strip()!r}")
        if len(found := finder.find(name)) != 1:
            which = f"could be {found[0]} or {found[1]}" if found else "is no photo that is there"
            raise _doubt(path, line, f"{name!r} {which}")
        if found[0] in labels:
            raise _doubt(path, line, f"{name!r} repeats the photo of line {labels[found[0]][1]}")
        labels[found[0]] = plain(label), line
    return labels


def _is_comment(line: str) -> bool:
    """`#1.jpg,3` and a spreadsheet's `#N/A,3` are rows."""
    return line.lstrip(' "').startswith("# ") or (line[:1] == "#" and not {*line} & {*"\t;|,."})


def _separator(lines: list[str], finder: Finder) -> str:
    """The first that sets a heading or a photo apart, from the top. Failing that, the space."""
    for line in lines:
        for separator in filter(line.__contains__, "\t;|,"):
            cells = [cell.strip(' "') for cell in line.split(separator)]
            if _headed(cells, _HEADINGS) or any(map(finder.knows, cells)):
                return separator
    return " "


def _rows(path: Path, lines: list[str], separator: str, finder: Finder) -> dict[int, Row]:
    """Those that are not empty, by the line on which each starts. No quote may swallow a photo."""
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, line = {}, 1
    try:
        for row in reader:
            if any(finder.occurs_in(cell.partition("\n")[2]) for cell in row):
                raise csv.Error
            cells = [cell.strip(" \t\n\xa0\ufeff\u200b\x1a\0") for cell in row]
            rows[line], line = cells, reader.line_num + 1
    except csv.Error as error:
        raise _doubt(path, line, "a quote is not closed") from error
    rows = {line: row for line, row in rows.items() if any(row)}
    is_grid = len(set(map(len, rows.values()))) == 1 and _headed(rows[min(rows)], _HEADINGS)
    return rows if separator != " " or is_grid else {n: _rejoined(row) for n, row in rows.items()}


def _rejoined(words: Row) -> Row:
    """Between spaces, the photo's name ends at its suffix, and the rest is the class."""
    end = next((n + 1 for n, word in enumerate(words[:-1]) if has_suffix(word)), 1)
    rest = list(filter(None, words[end:]))
    return [" ".join(words[:end]), *(rest if any(map(whole, rest)) else [" ".join(rest)])]


def _header(path: Path, rows: dict[int, Row], finder: Finder) -> tuple[Row, int]:
    """The last line with a heading above the first photo, if any, and where the table starts."""
    listed = [line for line, row in rows.items() if any(map(finder.knows, row))]
    if not any(any(rows[line][1:]) for line in listed):
        raise NoPhotosError(f"{path} names no photos that are there. {_FORM}")
    above = {line: row for line, row in rows.items() if line < listed[0]}
    values = {(n, cell) for line in listed for n, cell in enumerate(rows[line]) if cell}
    for line, row in reversed(above.items()):
        if any(row[1:]) and _headed(row, _HEADINGS) and values.isdisjoint(enumerate(row)):
            return row, line + 1
    for line, row in above.items():
        if not _is_title(row, values, finder):
            raise _doubt(path, line, f"{' '.join(row)!r} is neither a title nor a photo's row")
    return [], listed[0]


def _is_title(row: Row, values: set[tuple[int, str]], finder: Finder) -> bool:
    """With no header to mark the start, what looks like the rows below may be a mistyped one."""
    is_value = [(n, c) in values or whole(c) or "." in c[:-1] for n, c in enumerate(row)]
    return not (any(row[1:]) and any(is_value)) and not finder.occurs_in(" ".join(row))


def _is_total(row: Row, finder: Finder) -> bool:
    is_photo = finder.knows(row[0]) or any(map(has_suffix, row))
    return 0 in _headed(row, ("total", "grandtotal", "sum")) and not is_photo


def _columns(path: Path, header: Row, rows: list[Row], finder: Finder) -> tuple[int, int]:
    """Those of the photos and of the classes: by heading, or else the only one that can be."""
    cells = [[_cell(row, n) for row in rows] for n in range(len(header) or max(map(len, rows)))]
    numeric = [n for n, column in enumerate(cells) if all(map(whole, column))]
    index = [n for n in _headed(header, ("", "index", "unnamed0")) if n in numeric]
    label, ids = _headed(header, _LABEL), _headed(header, _CLASS_ID)
    classes = [n for n in label if n in numeric] or ids or label or _headed(header, _CLASS)
    free = [n for n, column in enumerate(cells) if any(column) and n not in index + classes]
    photos = _headed(header, _FILE)[:1] or [n for n in free if any(map(finder.knows, cells[n]))]
    if len(photos) == 2 and not header:
        unique = [n for n in photos if len(set(cells[n])) == len(rows)]
        photos = [n for n in photos if any(map(has_suffix, cells[n]))] or unique
    if len(photos) != 1:
        raise InputError(f"Cannot tell the photos' column in {path}. Put 'file' above that one.")
    if len(classes := classes or [n for n in free if n not in photos]) != 1:
        raise InputError(
            f"{path} has {len(classes)} columns that could be the class. Put 'label' above one."
        )
    return photos[0], classes[0]


def _headed(row: Row, headings: tuple[str, ...]) -> list[int]:
    """The columns that have these headings, in the headings' order."""
    words = ["".join(filter(str.isalnum, cell.lower())) for cell in row]
    return [n for heading in headings for n, word in enumerate(words) if word == heading]


def _cell(row: Row, column: int) -> str:
    return row[column] if column < len(row) else ""


def _doubt(path: Path, line: int, problem: str) -> InputError:
    return InputError(f"{path}, line {line}: {problem}. {_FORM}")
