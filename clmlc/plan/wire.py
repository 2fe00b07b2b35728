"""The little-endian primitives of the `.clmlc` format."""

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Writer:
    def __init__(self) -> None:
        self.content = bytearray()

    def u32(self, value: int) -> None:
        self.content += struct.pack("<I", value)

    def u64(self, value: int) -> None:
        self.content += struct.pack("<Q", value)

    def text(self, value: str) -> None:
        encoded = value.encode(errors="replace")
        self.u32(len(encoded))
        # The terminator lets a C reader use the string where it lies.
        self.content += encoded + b"\0"

    def each(self, values: Iterable[T], write: Callable[[T], None]) -> None:
        items = list(values)
        self.u32(len(items))
        for item in items:
            write(item)


class Reader:
    """Raises ValueError on anything that does not fit in the bytes that are left."""

    def __init__(self, content: memoryview) -> None:
        self._content = content
        self._position = 0

    def take(self, size: int) -> memoryview:
        end = self._position + size
        if end > len(self._content):
            raise ValueError("a table runs past its end")
        start, self._position = self._position, end
        return self._content[start:end]

    def u32(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def u64(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def text(self) -> str:
        return str(self.take(self.u32() + 1)[:-1], "utf-8")

    def each(self, read: Callable[[], T]) -> tuple[T, ...]:
        return tuple(read() for _ in range(self.u32()))

    def choice(self, options: Sequence[T]) -> T:
        index = self.u32()
        if index >= len(options):
            raise ValueError("an index is out of range")
        return options[index]
