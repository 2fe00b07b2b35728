"""The cache holds code, so only what no other user can write is taken from it.

runtime/src/cache.c and remote/folder.py have the same rules.
"""

import hashlib
import os
import stat
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from clmlc.errors import ClmlcWarning, DeviceError
from clmlc.files import cache_directory

_said: dict[str, object] = {}


class SharedFolderError(DeviceError):
    """Another user could put code there."""

    def __init__(self, place: Path) -> None:
        super().__init__(
            f"Other users can write to {place}, so clmlc runs nothing from there. Make it yours "
            "alone (chown, chmod go-w), or set CLMLC_CACHE_DIR to a folder that is."
        )


def warn_once(message: str) -> None:
    mine = object()
    if _said.setdefault(message, mine) is mine:
        warnings.warn(message, ClmlcWarning, stacklevel=1)


def private_folder(folder: Path) -> Path:
    """Makes the folder, and returns its real path. Raises SharedFolderError or OSError."""
    folder = folder.absolute()
    for path in (*reversed(folder.parents), folder):
        if not os.path.lexists(path):
            path.mkdir(0o700, exist_ok=True)
        _require_private(path, is_above=True)
    real = Path(os.path.realpath(folder))
    for path in reversed(real.parents):
        _require_private(path, is_above=True)
    _require_private(real, is_above=False)
    return real


def usable_folder(name: str) -> Path | None:
    """That folder of the cache, unless it is shared or cannot be made."""
    try:
        return private_folder(cache_directory() / name)
    except SharedFolderError as error:
        warn_once(str(error))
    except OSError:
        pass
    return None


def is_private(path: Path) -> bool:
    """For what lies in a private folder, which may once have been shared."""
    return _is_private(path, is_above=False)


def read(path: Path) -> bytes | None:
    with suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode) and is_private(path):
            return path.read_bytes()
    return None


def write(path: Path, content: bytes, mode: int = 0o600) -> None:
    write_chunks(path, [content], mode)


def write_chunks(path: Path, chunks: Iterable[bytes | memoryview], mode: int = 0o600) -> None:
    """Unlike `files.replacing`, it follows no link, and takes no mode from the old file."""
    descriptor, name = tempfile.mkstemp(".tmp", ".clmlc-", path.parent)
    try:
        with open(descriptor, "wb") as stream:
            stream.writelines(chunks)
        os.chmod(name, mode)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


def install(path: Path, program: bytes) -> None:
    # A seal is in its name, so that builds that race cannot undo each other's.
    write(_seal(path, program), b"")
    write(path, program, 0o700)


def is_intact(path: Path) -> bool:
    """Whether this is a program that `install` wrote."""
    program = read(path)
    if program is None or not os.access(path, os.X_OK):
        return False
    return read(_seal(path, program)) is not None


def was_installed(path: Path) -> bool:
    return any(path.parent.glob(f".{path.name}.*"))


def built(name: str, build: Callable[[Path], None]) -> Path:
    """The program `name` of the cache. If it is missing or damaged, `build` writes it to a path.

    Where the cache cannot serve, a private folder among the temporary files does.
    """
    folder_name, _, file_name = name.rpartition("/")
    if folder := usable_folder(folder_name):
        with suppress(OSError):
            return _built(folder / file_name, build)
    try:
        user = "" if sys.platform == "win32" else os.geteuid()
        spare = Path(tempfile.gettempdir(), f"clmlc-{user}", folder_name)
        return _built(private_folder(spare) / file_name, build)
    except OSError as error:
        raise DeviceError(
            f"Cannot keep {file_name}: {error}. Set CLMLC_CACHE_DIR to a folder of your own, with "
            "free space."
        ) from error


def _built(path: Path, build: Callable[[Path], None]) -> Path:
    if not is_intact(path):
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            build(output := Path(scratch, path.name))
            install(path, output.read_bytes())
    return path


def _seal(path: Path, program: bytes) -> Path:
    return path.with_name(f".{path.name}.{hashlib.sha256(program).hexdigest()}")


def _require_private(path: Path, is_above: bool) -> None:
    if not _is_private(path, is_above):
        raise SharedFolderError(path)


if sys.platform == "win32":

    def _is_private(path: Path, is_above: bool) -> bool:
        # Modes say nothing here. Windows keeps a profile private, and shares other drives.
        return is_above or path.is_relative_to(Path.home().resolve())

else:
    import grp
    import pwd

    def _is_private(path: Path, is_above: bool) -> bool:
        status = path.lstat()
        if status.st_uid not in (0, os.geteuid()):
            return False
        # In a sticky folder such as /tmp, nobody can replace what is another's.
        if stat.S_ISLNK(status.st_mode) or (is_above and status.st_mode & stat.S_ISVTX):
            return True
        if status.st_mode & stat.S_IWOTH:
            return False
        return not status.st_mode & stat.S_IWGRP or _group_is_the_owner(path, status)

    def _group_is_the_owner(path: Path, status: os.stat_result) -> bool:
        """As on systems whose umask is 002, and whose users each have a group."""
        # With an access list, the group's bits stand for everyone on the list.
        with suppress(OSError):
            if sys.platform == "linux" and os.getxattr(path, "system.posix_acl_access"):
                return False
        try:
            user, group = pwd.getpwuid(status.st_uid), grp.getgrgid(status.st_gid)
        except KeyError:
            return False
        return {group.gr_name, *group.gr_mem} == {user.pw_name}
