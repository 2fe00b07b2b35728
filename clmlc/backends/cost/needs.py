"""What a launch asks of a device. A template says this; it knows no device's rates."""

from typing import Any

from attrs import frozen

Count = Any
"""A number, or an array with one for each of several configs."""
Counts = tuple[Count, ...]


@frozen
class Access:
    """The reads, or the writes, that one item makes of one tensor."""

    count: Count
    width: int
    """The bytes of each."""
    strides: Counts
    """The bytes between neighbouring items along each axis of the grid; 0 where they share."""
    size: int
    """The bytes that the whole launch touches."""
    is_texture: bool = False
    is_write: bool = False
    is_half: bool = False
    fresh: Count = 1
    """The share that brings data which no other tap of a window has brought."""
    run: Count | None = None
    """For weights, which no cache holds yet: how many reads in a row lie side by side."""


@frozen
class Needs:
    """All but the grid, the group and the local bytes are for one item."""

    grid: Counts
    group: Counts
    accesses: tuple[Access, ...]
    multiply_adds: Count = 0
    in_half: bool = False
    operations: Count = 0
    """All other arithmetic."""
    waits: Count = 1
    """Trips to memory, one after the other."""
    registers: Count = 6
    """Vectors of four floats."""
    local_bytes: Count = 0
    local_accesses: Count = 0
    """A read that neighbouring items share counts as half."""
    barriers: Count = 0
    winograd_side: int = 0
    """Of the output tile, if the launch is a part of Winograd's algorithm."""
