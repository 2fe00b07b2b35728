"""Keeps compiled language models in the cache. Whatever goes wrong there only costs a compile."""

import hashlib
import json
import operator
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from attrs import evolve

from clmlc import plugins
from clmlc.compiler.compile import compile
from clmlc.compiler.options import DEFAULT_TARGET
from clmlc.errors import ArtifactError, Error
from clmlc.frontends.language.turn_markers import are_unfinished
from clmlc.plan import Artifact, artifact
from clmlc.plan.blobs import Blob
from clmlc.runtime import cache
from clmlc.runtime.module import Module, artifact_of
from clmlc.runtime.selection import resolve_target
from clmlc.version import VERSION

FOLDER = "language-models"
MOST_FILES, MOST_BYTES = 8, 16 * 10**9
"""Beyond either, those that were used longest ago are deleted."""
_SPARE_BYTES = 10**9
"""Of the disk, which a copy that only saves time must not fill."""
_ABANDONED_SECONDS = 3600
_LARGEST_HASHED_BYTES = 1 << 20
_FILE_OPTIONS = ("tuning", "calibration")
_KEY = "cache_key"


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _digests_of_code(package: Path) -> list[str]:
    paths = sorted(path for kind in ("py", "json") for path in package.rglob(f"*.{kind}"))
    return [VERSION, *(_digest(path) for path in paths if os.access(path, os.R_OK))]


_COMPILER = _digests_of_code(Path(__file__).parents[1])
"""Taken now: a process goes on with the code that it imported, also after an upgrade."""


def compiled_once(source: Path, options: Mapping[str, Any]) -> Module:
    key, folder = _key(source, options), cache.usable_folder(FOLDER)
    if not (key and folder):
        return compile(source, **options)
    path = folder / f"{key.hex()}.clmlc"
    if kept := _read(path, key):
        return Module(kept, options.get("device"))
    module = compile(source, **options)
    # A file may have changed while it was read.
    if _key(source, options) == key and not are_unfinished(artifact_of(module).attachments):
        with suppress(OSError, ArtifactError):
            _write(path, key, artifact_of(module))
    return module


def _key(source: Path, options: Mapping[str, Any]) -> bytes | None:
    """None where it cannot tell all that the result depends on. `compile` refuses what is wrong."""
    target = resolve_target(options.get("target", DEFAULT_TARGET), options.get("device"))
    if set(target.libs) - set(plugins.BUILT_IN):
        return None
    home = source if source.is_dir() else source.parent
    try:
        facts = [
            repr(target),
            {n: x for n, x in options.items() if n not in ("target", "device", *_FILE_OPTIONS)},
            {name: _identity(Path(options[name])) for name in _FILE_OPTIONS if name in options},
            {os.path.relpath(path, home): _identity(path) for path in _files_of(source)},
            _COMPILER,
            list(map(metadata.version, ("gguf", "numpy", "tokenizers"))),
        ]
        text = json.dumps(facts, sort_keys=True, default=operator.index)
    except (OSError, TypeError, ValueError, ImportError, Error):
        return None
    return hashlib.sha256(text.encode()).digest()


def _files_of(source: Path) -> list[Path]:
    """Perhaps more than the readers open."""
    from clmlc.frontends.language.gguf_file import parts_of
    from clmlc.frontends.language.safetensors_files import INDEX, shards_in

    if not source.is_dir():
        return [source.with_name(name) for name in (source.name, *parts_of(source.name))]
    shards = shards_in(source / INDEX) if (source / INDEX).exists() else ()
    listed = (path for path in source.iterdir() if path.is_file() and path.suffix != ".clmlc")
    return [*listed, *(source / name for name in shards)]


def _identity(path: Path) -> object:
    """Hashing the weights would take as long as a start may. Nobody can set a change time back."""
    if not path.is_file():
        raise ValueError("A pipe can only be read once.")
    status = path.stat()
    if status.st_size <= _LARGEST_HASHED_BYTES:
        return _digest(path)
    times = status.st_mtime_ns, status.st_ctime_ns
    return os.path.realpath(path), status.st_ino, status.st_size, times


def _read(path: Path, key: bytes) -> Artifact | None:
    """Loading checks every byte."""
    with suppress(OSError, ArtifactError):
        if path.is_file() and not path.is_symlink() and cache.is_private(path):
            kept = artifact.load(path)
            attachments = dict(kept.attachments)
            if attachments.pop(_KEY, None) == Blob.of(key):
                with suppress(OSError):
                    os.utime(path)
                return evolve(kept, attachments=attachments)
    return None


def _write(path: Path, key: bytes, compiled: Artifact) -> None:
    pieces = artifact.encode(
        evolve(compiled, attachments={**compiled.attachments, _KEY: Blob.of(key)})
    )
    if (size := sum(piece.nbytes for piece in pieces)) > MOST_BYTES:
        return
    _make_room(path.parent, size)
    if shutil.disk_usage(path.parent).free < size + _SPARE_BYTES:
        return
    cache.write_chunks(path, (chunk for piece in pieces for chunk in piece.chunks()))


def _make_room(folder: Path, size: int) -> None:
    found = []
    for path in folder.iterdir():
        # Another process may be doing the same.
        with suppress(OSError):
            status = path.lstat()
            if path.suffix == ".clmlc":
                found.append((status.st_mtime, status.st_size, path))
            elif path.suffix == ".tmp" and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    for count, (_, own_size, path) in enumerate(sorted(found, reverse=True), start=2):
        size += own_size
        if count > MOST_FILES or size > MOST_BYTES:
            with suppress(OSError):
                path.unlink()
