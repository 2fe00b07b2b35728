"""Gets a model's file to a runner, a few megabytes at a time, and only what it does not have.

runtime/runner/transfer.h is the far end.
"""

import hashlib
import itertools
import os
import struct
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import TypeVar

from clmlc.errors import ArtifactError
from clmlc.plan import Artifact
from clmlc.plan.artifact import encode
from clmlc.plan.blobs import OpenFile
from clmlc.plan.wire import Reader
from clmlc.progress import TransferBar
from clmlc.runtime.remote.channel import Piece
from clmlc.runtime.remote.session import Command, Session

T = TypeVar("T")

_PIECE_BYTES = 1 << 22
_SMALLEST_STORED_BYTES = 1 << 15
"""A file with no larger blob is sent each time."""


class ModelFile:
    def __init__(self, artifact: Artifact) -> None:
        self._blobs = encode(artifact)
        *self._offsets, self._size = 0, *itertools.accumulate(b.nbytes for b in self._blobs)

    def deliver(self, runner: Session, load: Callable[[bytes], Reader]) -> Reader:
        """`load` has the runner open the file, given the end of that request."""
        is_far = runner.link.environment is None
        is_stored = is_far and any(blob.nbytes >= _SMALLEST_STORED_BYTES for blob in self._blobs)
        listing = self._listing if is_stored else b""
        with runner.lock:
            # If the file is damaged there, the second try mends it, or finds the real cause.
            with suppress(ArtifactError):
                if is_stored:
                    self._send(runner, listing, is_suspect=False)
                    return load(b"")
                if not is_far and (original := self._original()):
                    return load(original)
            self._send(runner, listing, is_suspect=True)
            return load(b"")

    @cached_property
    def _listing(self) -> bytes:
        return b"".join(
            hashlib.sha256(piece).digest() + struct.pack("<II", len(piece), zlib.crc32(piece))
            for blob in self._blobs
            for piece in blob.chunks(_PIECE_BYTES)
        )

    def _original(self) -> bytes | None:
        """The header and the path of a file on disk that is this very one."""
        placed = [
            (blob.source, blob.start == offset)
            for blob, offset in zip(self._blobs, self._offsets, strict=True)
            if isinstance(blob.source, OpenFile)
        ]
        if not placed or set(placed) != {(file := placed[0][0], True)}:
            return None
        header, tables = (bytes(blob.read()) for blob in self._blobs[:2])
        with suppress(OSError):
            is_named = os.path.samestat(os.stat(file.name), os.fstat(file.stream.fileno()))
            if is_named and file.read(0, len(header + tables)) == header + tables:
                path = os.fsencode(os.path.realpath(file.name))
                return header + struct.pack("<I", len(path)) + path + b"\0"
        return None

    def _send(self, runner: Session, listing: bytes, is_suspect: bool) -> None:
        reply = runner.request(Command.OFFER, struct.pack("<QI", self._size, is_suspect), listing)
        missing = {
            offset + start: min(_PIECE_BYTES, blob.nbytes - start)
            for blob, offset in zip(self._blobs, self._offsets, strict=True)
            for start in range(0, blob.nbytes, _PIECE_BYTES)
            if not listing or reply.take(1)[0]
        }
        sent, total = 0, sum(missing.values())
        # One request has no progress to show.
        with TransferBar() if total > _PIECE_BYTES else nullcontext(lambda *_: None) as show:
            show(sent, total)
            for batch in batches(self._read(missing), lambda placed: len(placed[1])):
                parts = [(struct.pack("<QI", at, len(piece)), piece) for at, piece in batch]
                runner.request(Command.WRITE, *itertools.chain(*parts))
                sent += sum(len(piece) for _, piece in batch)
                show(sent, total)

    def _read(self, wanted: Container[int]) -> Iterator[tuple[int, Piece]]:
        """The header comes last, so that a file that has one is whole."""
        header, *rest = zip(self._blobs, self._offsets, strict=True)
        for blob, offset in (*rest, header):
            starts = range(offset, offset + blob.nbytes, _PIECE_BYTES)
            if any(start in wanted for start in starts):
                pieces = zip(starts, blob.chunks(_PIECE_BYTES), strict=True)
                yield from ((start, piece) for start, piece in pieces if start in wanted)


def batches(items: Iterable[T], size: Callable[[T], int]) -> Iterator[Sequence[T]]:
    """Small items share a request, which spares round trips. A large one has its own."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and total + size(item) > _PIECE_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch
