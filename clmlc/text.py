"""Text for terminals and reports, which may hold names from a file."""

import math
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

# All but the line feed and the tab; those that reorder text; and a file name's stray bytes.
_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Text that may hold names from a file, with nothing in it that a terminal would obey."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def printable(name: str) -> str:
    """Control characters in a model's names must not reach a terminal."""
    return name if name.isprintable() else ascii(name)


def shorten(name: str, width: int) -> str:
    """Keeps both ends, since names differ at either."""
    name, head = printable(name), (width - 2) // 3
    return name if len(name) <= width else f"{name[:head]}..{name[head + 2 - width :]}"


def tail(path: str, width: int) -> str:
    """A node's name is a path, whose end says most."""
    path = printable(path)
    return path if len(path) <= width else f"..{path[2 - width :]}"


def wrap(text: str, indent: str = "") -> str:
    """For 80 columns. Names and flags stay whole, so that they can be copied."""
    return textwrap.fill(
        text,
        79,
        initial_indent=indent,
        subsequent_indent=indent and f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def text_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Columns of plain text, each aligned by a `<` or a `>`. No cell is wrapped or cut."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(justify="right" if side == ">" else "left") for side in alignments)
    table = Table(*columns, box=None, pad_edge=False, show_header=False)
    # One tall row is laid out in a third of the time, and a profile is printed after every run.
    table.add_row(*(Text("\n".join(map(printable, cells))) for cells in zip(*rows, strict=True)))
    # On a dumb terminal, rich would ignore the width.
    lines = Console(width=sys.maxsize, force_terminal=False).render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def finite_or_none(value: Any) -> Any:
    """JSON has no infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def error_figure(error: float) -> str:
    return "NaN/inf" if finite_or_none(error) is None else f"{error:.1e}"


def sides(extents: Iterable[int]) -> str:
    return "x".join(map(str, extents)) or "scalar"


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def about_entries(names: Sequence[str]) -> str:
    """For a tool that takes the first of several."""
    first, *others = map(printable, names)
    return wrap(f"This is the entry {first}. Choose another with --entry: {', '.join(others)}.")
