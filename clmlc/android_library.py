"""Writes the Android library as a Gradle module, and updates one that it wrote before."""

import hashlib
import json
import os
from pathlib import Path

from clmlc.errors import Error, OptionError
from clmlc.files import c_sources, replacing

# The hash of each file as it was written, by which a later run knows the user's edits.
RECORD = ".clmlc-files.json"
_MODULE_FILES = (".gitignore", "build.gradle.kts", "consumer-rules.pro", "src/main/**/*")
_RUNTIME_FILES = ("CMakeLists.txt", "include/*", "src/*", "clml/**/*")


def write_module(folder: Path) -> list[str]:
    """Gives the files that it left as the user edited them. A refusal changes nothing."""
    contents = _contents()
    try:
        return _update(Path(os.path.realpath(folder)), contents)
    except OSError as error:
        raise Error(
            f"Cannot write the module to {folder}: {error}. Mend that, or give another folder."
        ) from error


def _contents() -> dict[str, bytes]:
    runtime = c_sources()
    parts = (
        (runtime / "android", _MODULE_FILES, ""),
        (runtime, _RUNTIME_FILES, "src/main/cpp/clmlc/"),
    )
    return {"LICENSE": (runtime.parent / "LICENSE").read_bytes()} | {
        place + path.relative_to(source).as_posix(): path.read_bytes()
        for source, patterns, place in parts
        for pattern in patterns
        for path in source.glob(pattern)
        if path.is_file()
    }


def _update(folder: Path, contents: dict[str, bytes]) -> list[str]:
    old, new = _read_record(folder), {name: _hash(data) for name, data in contents.items()}
    found = {name: _hash_of_file(folder, name) for name in sorted(old | new)}
    differing = [name for name in found if found[name] != new.get(name)]
    edited = [name for name in differing if found[name] not in (None, old.get(name))]
    if conflicts := [name for name in edited if old.get(name) != new.get(name)]:
        raise OptionError(
            f"Updating {folder} would replace or delete files that you made or edited, so nothing "
            "was changed. Move them away, run this again, and carry your edits over:"
            + "".join(f"\n  {name}" for name in conflicts)
        )
    if not old:
        # So that a run that is cut short leaves a folder that the next one knows.
        _write(folder / RECORD, b"{}\n")
    for name in differing:
        if name not in new:
            (folder / name).unlink()
        elif name not in edited:
            _write(folder / name, contents[name])
    if new != old:
        _write(folder / RECORD, f"{json.dumps(new, indent=2, sort_keys=True)}\n".encode())
    return edited


def _read_record(folder: Path) -> dict[str, str]:
    if not folder.exists():
        return {}
    if not folder.is_dir():
        raise OptionError(f"{folder} is not a folder. Give a new or an empty folder.")
    if not (folder / RECORD).exists():
        if any(folder.iterdir()):
            raise OptionError(
                f"{folder} is not empty, and has no {RECORD} to show that this command wrote it. "
                f"Give a new folder for the module, such as {folder / 'clmlc'}."
            )
        return {}
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except ValueError:
        record = None
    if not isinstance(record, dict) or not all(name.isprintable() for name in record):
        raise OptionError(
            f"{folder / RECORD} is damaged, so your files cannot be told from clmlc's. Restore it, "
            "or give a new folder."
        )
    return record


def _hash(data: bytes) -> str:
    """Git may check text out with other line ends."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()


def _hash_of_file(folder: Path, name: str) -> str | None:
    """None if nothing is there. A link, a folder or what lies outside matches no hash."""
    path = folder / name
    if Path(os.path.realpath(path)) != path or not path.is_relative_to(folder):
        return "elsewhere"
    if path.is_file():
        return _hash(path.read_bytes())
    return "no file" if path.exists() else None


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, durable=False) as stream:
        stream.write(data)
