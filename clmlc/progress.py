"""Spinners and bars on stderr. All that are under way, on any thread, are rows of one display."""

import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

BuildListener = Callable[[int, int], None]
"""Takes how many programs are built, and of how many."""

_QUIET_SECONDS = 0.3
"""Builds and transfers that end sooner show nothing."""


class _Display:
    def __init__(self) -> None:
        self.rows: list[RenderableType] = []
        self._lock = threading.Lock()
        self._live: Live

    @contextmanager
    def showing(self, row: "RenderableType", stays: bool = False) -> Iterator[None]:
        from rich.console import Console, Group
        from rich.live import Live

        with self._lock:
            if not self.rows:
                self._live = Live(
                    console=Console(stderr=True),
                    get_renderable=lambda: Group(*self.rows),
                    refresh_per_second=10,
                    transient=True,
                    # Otherwise what is printed for a file or a pipe would go to the terminal.
                    redirect_stdout=_is_terminal(sys.stdout),
                )
            self.rows.append(row)
            live = self._live
        try:
            live.start(refresh=True)
            yield
        finally:
            # A terminal that has gone must not fail the work.
            with self._lock, suppress(OSError):
                try:
                    (live.refresh if len(self.rows) > 1 else live.stop)()
                finally:
                    self.rows.remove(row)
                if stays:
                    live.console.print(row)


_display = _Display()


def _leave_display_to_parent() -> None:
    """The thread that draws is gone from a forked child, and may have held rich's locks."""
    global _display
    if _display.rows:
        sys.stdout = getattr(sys.stdout, "rich_proxied_file", sys.stdout)
        sys.stderr = getattr(sys.stderr, "rich_proxied_file", sys.stderr)
    _display = _Display()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_display_to_parent)


def _is_terminal(stream: object) -> bool:
    """A standard stream may be None, closed, or an application's own object."""
    with suppress(ValueError):
        # Before rich 14, its stand-in for a stream is never a terminal.
        return bool(getattr(getattr(stream, "rich_proxied_file", stream), "isatty", bool)())
    return False


@contextmanager
def spinner(activity: str) -> Iterator[Callable[[str], None]]:
    """Only on a terminal. It gives a function that changes the text."""
    if not _is_terminal(sys.stderr):
        yield lambda text: None
        return
    from rich.spinner import Spinner
    from rich.text import Text

    row = Spinner("dots", Text(activity), style="status.spinner")
    with _display.showing(row):
        yield lambda text: row.update(text=Text(text))


@contextmanager
def budget_bar(seconds: float, shows: bool | None) -> Iterator[Callable[[float, str], None]]:
    """Gives a function that takes the seconds spent and a text. By default only on a terminal."""
    if not (_is_terminal(sys.stderr) if shows is None else shows):
        yield lambda spent, text: None
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    row = Progress(TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn())
    task = row.add_task("Starting", total=seconds)
    with _display.showing(row, stays=True):
        yield lambda spent, text: row.update(task, completed=spent, description=text)


class _Bar(ABC):
    """Gives a function that takes how much is done, and of how much.

    A thread draws, so that the work never waits for the terminal.
    """

    def __init__(self) -> None:
        self._done = self._total = 0
        self._start = 0.0
        self._ended = threading.Event()
        self._drawer = threading.Thread(target=self._draw, name="clmlc-bar", daemon=True)

    def __enter__(self) -> Callable[[int, int], None]:
        return self._note

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._drawer.is_alive():
            self._drawer.join()

    def __rich__(self) -> "RenderableType":
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        row, (activity, amount) = Table.grid(padding=(0, 1)), self._texts()
        row.add_row(activity, ProgressBar(self._total, self._done, width=30), amount)
        return row

    @abstractmethod
    def _texts(self) -> tuple[str, str]:
        """What stands before the bar, and after it."""

    def _note(self, done: int, total: int) -> None:
        is_first = total and not self._total
        self._done, self._total = done, total
        if is_first and _is_terminal(sys.stderr):
            self._start = time.perf_counter()
            self._drawer.start()

    def _draw(self) -> None:
        if not self._ended.wait(_QUIET_SECONDS) and not _others_may_draw():
            with suppress(OSError), _display.showing(self):
                self._ended.wait()


class BuildBar(_Bar):
    def _texts(self) -> tuple[str, str]:
        return "Building OpenCL programs", f"{self._done}/{self._total}"


class PackingBar(_Bar):
    """Counts bytes."""

    def _texts(self) -> tuple[str, str]:
        return "Packing the weights", f"{self._done / 1e6:,.0f}/{self._total / 1e6:,.0f} MB"


class TransferBar(_Bar):
    """Counts bytes."""

    def _texts(self) -> tuple[str, str]:
        done, total = self._done / 1e6, self._total / 1e6
        rate = done / max(time.perf_counter() - self._start, 1e-3)
        return "Sending the model", f"{done:,.1f}/{total:,.1f} MB, {rate:,.1f} MB/s"


def _others_may_draw() -> bool:
    """The workers of a pool or a cluster share a terminal. An application may use rich itself."""
    from multiprocessing import parent_process

    is_taken = hasattr(sys.stderr, "rich_proxied_file") and not _display.rows
    return is_taken or parent_process() is not None
