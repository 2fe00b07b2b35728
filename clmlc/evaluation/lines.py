"""The lines of a label file or of a list of classes, and the names and numbers in them."""

import re
import unicodedata
from fractions import Fraction
from pathlib import Path

from clmlc.errors import InputError

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_lines(path: Path) -> tuple[list[str], bool]:
    """The lines, and whether they are in a Unicode encoding."""
    from bs4.dammit import UnicodeDammit

    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if content.startswith(_WORKBOOKS):
        raise InputError(f"{path} is a workbook or an archive. Save its sheet as CSV.")
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    return re.split("\r\n?|\n", text.unicode_markup or ""), "utf" in str(text.original_encoding)


def plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def whole(cell: str) -> str | None:
    """The digits of 281, 281.0, 281,00 or 2.81E+02. Not of 1.000, which may be a thousand."""
    if not re.fullmatch(r"\+?\d{1,18}([.,]0{1,2}|([.,]\d{1,18})?[eE][-+]?\d{1,2})?", cell):
        return None
    number = Fraction(cell.replace(",", "."))
    return str(number) if number.denominator == 1 else None
