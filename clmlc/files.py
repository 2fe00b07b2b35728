"""Where clmlc keeps files, and how it writes them."""

import mmap
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from clmlc.errors import OptionError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """For a path that a user gave."""
    try:
        return Path(path)
    except TypeError:
        raise OptionError(
            f"Give a file's path as a str or a pathlib.Path, not as {type(path).__name__}."
        ) from None


def cache_directory() -> Path:
    return Path(os.environ.get("CLMLC_CACHE_DIR") or platformdirs.user_cache_dir("clmlc"))


def c_sources() -> Path:
    """The top-level `runtime/` folder of a checkout, or the wheel's copy of it."""
    package = Path(__file__).parent
    return package / "c_sources" if (package / "c_sources").is_dir() else package.parent / "runtime"


def mapped_part(descriptor: int, start: int, size: int) -> memoryview:
    """Its pages count as the process's memory until it is dropped. ValueError past the end."""
    lead = start % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(descriptor, lead + size, access=mmap.ACCESS_READ, offset=start - lead)
    return memoryview(pages)[lead:]


@contextmanager
def replacing(path: PathLike, durable: bool = True) -> Iterator[BinaryIO]:
    """Write a file so that a reader sees the old content or all of the new, never a part."""
    destination = as_path(path)
    if destination.exists() and not destination.is_file():
        # A device or a pipe must not be renamed over.
        with destination.open("wb") as stream:
            yield stream
        return
    destination = Path(os.path.realpath(destination))
    temporary = destination.with_name(f".clmlc-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as stream:
            # There may be no old file, and some file systems have no modes.
            with suppress(OSError):
                shutil.copymode(destination, temporary)
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        temporary.replace(destination)
    finally:
        temporary.unlink(missing_ok=True)
