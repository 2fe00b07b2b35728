"""Keeps a module's constants, and finds a library's dense weight inside a kernel's packed one."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from attrs import evolve

from clmlc.graph import Array, Node
from clmlc.graph.lazy import Identity
from clmlc.plan.blobs import Blob, BlobStore, Gather
from clmlc.storage.placement import Placement

_SMALLEST_GATHERED_BYTES = 1 << 9
"""Below it, the tables and their padding save nothing."""


class WeightStore:
    def __init__(self) -> None:
        self._blobs = BlobStore()
        self._stored: dict[tuple[str, int], dict[Blob, Placement]] = defaultdict(dict)
        """By dtype and number of elements."""
        self._sums: dict[Blob, int] = {}
        self._made: dict[Identity, dict[Placement, Blob]] = {}

    def packed(self, node: Node, placement: Placement) -> Blob:
        made = self._made.setdefault(node.lazy.identity, {}) if node.lazy else {}
        # An image has the bytes of a buffer, unless its rows wrap.
        form = placement if placement.wrap else evolve(placement, scope="global")
        if form not in made:
            pieces = (x.reshape(-1).view("uint8").data for x in placement.pack_in_pieces(node))
            made[form] = self._noted(self._blobs.add(pieces, placement.nbytes), placement)
        return made[form]

    def dense(self, array: Array) -> Blob:
        """It takes no room if a stored weight has the same rows and columns, in whatever order.

        That is found by the values, so it holds whichever passes and templates made the weight.
        """
        content = np.ascontiguousarray(array).reshape(-1).view("uint8").data
        if known := self._blobs.find(content):
            return known
        if array.nbytes >= _SMALLEST_GATHERED_BYTES and (gather := self._gather(array)):
            return Blob(array.nbytes, zlib.crc32(content), gather)
        placement = Placement(array.shape, array.dtype.name)
        return self._noted(self._blobs.add([content], array.nbytes), placement)

    def _noted(self, blob: Blob, placement: Placement) -> Blob:
        self._stored[placement.dtype, math.prod(placement.shape)].setdefault(blob, placement)
        return blob

    def _gather(self, array: Array) -> Gather | None:
        height = next(extent for extent in array.shape if extent > 1)
        wanted = _bits(array).reshape(height, -1)
        for blob, placement, items in self._with_the_values_of(wanted, array.dtype.name):
            places = placement.unpack(np.arange(placement.elements, dtype=np.uint32))
            for axis in (axis for axis, n in enumerate(placement.shape) if n == height):
                matrix = np.moveaxis(places, axis, 0).reshape(height, -1)
                found = items[matrix]
                rows = matrix[:, 0][_order(found, wanted, 0)]
                columns = matrix[0][_order(found, wanted, 1)]
                is_worth = rows.nbytes + columns.nbytes < array.nbytes
                if is_worth and np.array_equal(items[rows[:, None] + columns], wanted):
                    tables = (self._table(table) for table in (rows, columns))
                    return Gather(blob, *tables)
        return None

    def _table(self, table: Array) -> Blob:
        return self._blobs.add([table.astype("<u4").tobytes()], table.nbytes)

    def _with_the_values_of(
        self, wanted: Array, dtype: str
    ) -> Iterator[tuple[Blob, Placement, Array]]:
        """Padding is zero, and so adds nothing to a sum."""
        total = int(wanted.sum(dtype=np.uint64))
        for blob, placement in self._stored[dtype, wanted.size].items():
            if self._sums.get(blob, total) == total:
                items = np.frombuffer(blob.read(), wanted.dtype)
                if self._sums.setdefault(blob, int(items.sum(dtype=np.uint64))) == total:
                    yield blob, placement, items


def _bits(array: Array) -> Array:
    return np.ascontiguousarray(array).view(f"u{array.itemsize}")


def _order(found: Array, wanted: Array, axis: int) -> Array:
    """For each row or column of `wanted`, one of `found` that may hold the same values."""

    def ranking(matrix: Array) -> Array:
        mixed = matrix.astype(np.uint32) * np.uint32(0x9E3779B1)
        mixed ^= mixed >> 15
        mixed *= np.uint32(0x85EBCA6B)
        return np.argsort(mixed.sum(1 - axis, dtype=np.uint64), kind="stable")

    order = np.empty(wanted.shape[axis], np.intp)
    order[ranking(wanted)] = ranking(found)
    return order
