"""Messages over a runner's pipes, with a limit on each wait. runtime/runner/link.c is the far end.

A thread does the reading and writing, since Windows cannot poll a pipe, and since killing a process
does not end a read from a pipe that its children hold too.
"""

import contextlib
import struct
import threading
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import IO

import numpy as np

from clmlc.progress import BuildListener

Piece = bytes | bytearray | memoryview
_Task = Callable[[], Piece]

_GREETING = b"clmlc-runner is ready"
_WORKING, _GOT_FURTHER, _BUILT, _REPLY = b".", b"+", b"%", b"="
# On Windows, `adb shell` converts line ends, and ends its input at the byte 0x1A.
_ESCAPE, _FLIP = b"\x1b", 0x40
_ESCAPED = {bytes([byte]): _ESCAPE + bytes([byte ^ _FLIP]) for byte in _ESCAPE + b"\n\r\x1a"}
_CHUNK_BYTES = 1 << 16
_WRITTEN_BYTES = 1 << 20
"""After each write, the thread may wait milliseconds for the interpreter."""
_TICK_SECONDS = 0.1


class SilenceError(TimeoutError):
    """No byte crossed the link."""


class StallError(TimeoutError):
    """The runner lives, but finished nothing."""


class NoiseError(Exception):
    """Something other than the runner wrote to the link."""


class Channel:
    """Raises `EOFError` when the runner has gone. After any exception, only `close` is left."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes], is_text: bool) -> None:
        self.pipes = self._requests, self._replies = requests, replies
        self._is_text, self._is_closed = is_text, False
        self._silent_seconds = self._stalled_seconds = 0.0
        # Ctrl-C can break the locks of a Future or a Queue, but not these.
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._results: SimpleQueue[Piece | Exception] = SimpleQueue()
        threading.Thread(target=self._work, name="clmlc-link", daemon=True).start()

    def await_greeting(self, seconds: float) -> Piece:
        return self._watch(self._read_greeting, seconds, seconds)

    def exchange(
        self,
        parts: Sequence[Piece],
        link_seconds: float,
        work_seconds: float,
        on_build: BuildListener,
    ) -> Piece:
        return self._watch(lambda: self._exchange(parts, on_build), link_seconds, work_seconds)

    def close(self) -> None:
        """Returns at once. The pipes close as soon as the thread is not blocked on them."""
        self._is_closed = True
        self._tasks.put(None)

    def _watch(self, task: _Task, link_seconds: float, work_seconds: float) -> Piece:
        self._note_progress()
        self._tasks.put(task)
        while True:
            try:
                result = self._results.get(timeout=_TICK_SECONDS)
            except Empty:
                self._tick(link_seconds, work_seconds)
                continue
            if isinstance(result, Exception):
                raise result
            return result

    def _tick(self, link_seconds: float, work_seconds: float) -> None:
        """Unlike a clock, this leaves out the time that the process spends suspended."""
        self._silent_seconds += _TICK_SECONDS
        self._stalled_seconds += _TICK_SECONDS
        if self._is_closed:
            raise EOFError
        if self._silent_seconds > link_seconds:
            raise SilenceError(link_seconds)
        if self._stalled_seconds > work_seconds:
            raise StallError(work_seconds)

    def _note_progress(self) -> None:
        self._silent_seconds = self._stalled_seconds = 0.0

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                self._results.put(task())
            except Exception as error:
                self._results.put(error)
            del task  # It may hold a whole model.
        for pipe in self.pipes:
            with contextlib.suppress(OSError):
                pipe.close()

    def _read_greeting(self) -> bytes:
        while not self._is_closed and (line := self._replies.readline(_CHUNK_BYTES)):
            if line.rstrip(b"\r\n") == _GREETING:
                return line
        raise EOFError

    def _exchange(self, parts: Sequence[Piece], on_build: BuildListener) -> bytearray:
        size = sum(memoryview(part).nbytes for part in parts)
        with contextlib.suppress(OSError):
            for part in (size.to_bytes(8, "little"), *parts):
                self._write(memoryview(part))
            self._requests.flush()
        while (sign := self._read_some(1)) != _REPLY:
            if sign == _BUILT:
                on_build(*struct.unpack("<II", self._read(8)))
            elif sign not in (_WORKING, _GOT_FURTHER):
                raise NoiseError
            self._silent_seconds = 0.0
            if sign == _GOT_FURTHER:
                self._note_progress()
        return self._read(int.from_bytes(self._read(8), "little"))

    def _write(self, content: memoryview) -> None:
        for start in range(0, content.nbytes, _WRITTEN_BYTES):
            chunk = content.cast("B")[start : start + _WRITTEN_BYTES]
            self._requests.write(_escape(bytes(chunk)) if self._is_text else chunk)
            self._note_progress()

    def _read(self, size: int) -> bytearray:
        content = bytearray()
        while len(content) < size:
            # Escapes only lengthen a message, so this never reads past its end.
            chunk = self._read_some(min(size - len(content), _CHUNK_BYTES))
            if self._is_text and chunk.endswith(_ESCAPE):
                chunk += self._read_some(1)
            content += _unescape(chunk) if self._is_text else chunk
            self._note_progress()
        return content

    def _read_some(self, most: int) -> bytes:
        if self._is_closed or not (chunk := self._replies.read(most)):
            raise EOFError
        return chunk


def _escape(chunk: bytes) -> bytes:
    for plain, escaped in _ESCAPED.items():
        chunk = chunk.replace(plain, escaped)
    return chunk


def _unescape(chunk: bytes) -> bytes:
    content = np.frombuffer(chunk, np.uint8).copy()
    is_escape = content == ord(_ESCAPE)
    content[1:][is_escape[:-1]] ^= _FLIP
    return content[~is_escape].tobytes()
