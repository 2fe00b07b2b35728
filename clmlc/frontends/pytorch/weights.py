"""Leaves the weights of a large program where they are: in its file, or in its own tensors."""

import functools
import mmap
import struct
import weakref
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ml_dtypes
import torch

from clmlc.frontends.weight_files import Extent, Stored
from clmlc.graph import Array, Node, constant
from clmlc.graph.lazy import Borrowed, Box, Lazy, is_large, is_worth_deferring
from clmlc.ops.cast_and_select import cast
from clmlc.ops.derived import derived

_LOCAL_HEADER = struct.Struct("<26xHH")
"""Of a zip archive's member. It ends with the lengths of the two fields before the data."""
_EXTENTS: weakref.WeakKeyDictionary[Any, Extent] = weakref.WeakKeyDictionary()
"""By storage."""


class MappedArchive:
    """PyTorch gets storages whose pages nothing touches, since the compiler reads the file."""

    def __init__(self, path: Path) -> None:
        self._file = Extent.of_file(path)
        with zipfile.ZipFile(path) as archive:
            self._members = {m.filename.partition("/")[2]: m for m in archive.infolist()}

    def storage(self, name: str) -> Any:
        """None for a member that is better read."""
        member = self._members.get(name)
        if not (member and is_large(self._file.nbytes) and is_worth_deferring(member.file_size)):
            return None
        if member.compress_type != zipfile.ZIP_STORED:
            return None
        header = self._file.part(member.header_offset, _LOCAL_HEADER.size)
        start = header.start + header.nbytes + sum(_LOCAL_HEADER.unpack(header.read()))
        extent = self._file.part(start, member.file_size)
        content = torch.frombuffer(
            self._pages, dtype=torch.uint8, offset=start, count=extent.nbytes
        )
        _EXTENTS[storage := content.untyped_storage()] = extent
        return storage

    @functools.cached_property
    def _pages(self) -> mmap.mmap:
        with self._file.path.open("rb") as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)


def are_large(weights: Iterable[Any]) -> bool:
    tensors = (x for x in weights if isinstance(x, torch.Tensor))
    return is_large(sum(x.numel() * x.element_size() for x in tensors))


def lazy_weight(tensor: Any, dtype: str) -> Node | None:
    """None for one that is better copied."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_complex() or tensor.is_neg():
        return None
    storage = tensor.untyped_storage()
    if not is_worth_deferring(tensor.numel()) or tensor.nbytes > storage.nbytes():
        return None
    content: Lazy = _InTensor(tensor.detach())
    if extent := _EXTENTS.get(storage):
        own = extent.part(tensor.storage_offset() * tensor.element_size(), None)
        content = Stored(own, content.shape, content.dtype, tensor.stride())
    return derived(cast(constant(content), dtype))


class _InTensor(Lazy):
    """On any of PyTorch's devices."""

    def __init__(self, tensor: Any) -> None:
        name = str(tensor.dtype).removeprefix("torch.")
        super().__init__(tuple(tensor.shape), ml_dtypes.bfloat16 if name == "bfloat16" else name)
        self._tensor = tensor.view(torch.int16) if name == "bfloat16" else tensor

    def read(self, box: Box) -> Array:
        values: Array = self._tensor[box].numpy(force=True).view(self.dtype)
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's workers need not have PyTorch."""
        return Borrowed, (self.whole(),)
