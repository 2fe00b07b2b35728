"""Reads Relay's ways of writing layouts, strides and padding."""

from collections.abc import Sequence
from typing import Any

from clmlc.errors import ModelError, unknown
from clmlc.graph import Node
from clmlc.ops.movement import transpose

Ints = int | Sequence[int]
_SPATIAL_LETTERS = {1: "W", 2: "HW"}


def per_axis(value: Ints, rank: int, what: str) -> tuple[int, ...]:
    values = tuple(map(int, value)) if isinstance(value, Sequence) else (int(value),)
    if len(values) not in (1, rank):
        raise ModelError(f"{what} needs 1 or {rank} numbers, not {value!r}.")
    return values * (rank // len(values))


def is_channels_last(layout: str, rank: int = 2) -> bool:
    space = _SPATIAL_LETTERS[rank]
    known = (f"NC{space}", f"N{space}C")
    if layout not in known:
        raise ModelError(unknown("layout", layout, known))
    return layout == known[1]


def window(rank: int, strides: Ints, padding: Ints, dilation: Ints, layout: str) -> dict[str, Any]:
    """The attributes of a `WindowOp`. Full padding lists all the starts, then all the ends."""
    if isinstance(padding, Sequence) and len(padding) == 2 * rank:
        edges = tuple(map(int, padding))
    else:
        edges = per_axis(padding, rank, "padding") * 2
    return {
        "strides": per_axis(strides, rank, "strides"),
        "padding": tuple(zip(edges[:rank], edges[rank:], strict=True)),
        "dilation": per_axis(dilation, rank, "dilation"),
        "channels_last": is_channels_last(layout, rank),
    }


def reorder_kernel(weight: Node, layout: str, wanted: str) -> Node:
    if sorted(layout) != sorted(wanted) or weight.type.rank != len(wanted):
        raise ModelError(
            f"Weights of shape {weight.shape} cannot have the kernel layout {layout!r}. "
            f"Use an order of the letters {wanted}."
        )
    return transpose(weight, [layout.index(letter) for letter in wanted])


def spatial_axes(data: Node, layout: str) -> tuple[int, int]:
    if data.type.rank != 4:
        raise ModelError(f"A tensor of shape {data.shape} is not {layout}. Give it four axes.")
    return (1, 2) if is_channels_last(layout) else (2, 3)


def resize_method(method: str) -> str:
    return {"nearest_neighbor": "nearest", "bilinear": "linear", "bicubic": "cubic"}.get(
        method, method
    )
