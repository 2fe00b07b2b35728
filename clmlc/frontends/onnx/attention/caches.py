"""The keys and values of earlier runs, as (batch, heads, tokens, features)."""

from clmlc.errors import ModelError
from clmlc.frontends.onnx.registry import OnnxNode
from clmlc.graph import Node, constant, elementwise
from clmlc.ops import movement
from clmlc.ops.cast_and_select import cast
from clmlc.ops.gather import iota
from clmlc.ops.overwrite import Cleared, update_slice


def past_of(node: OnnxNode, position: int) -> list[Node]:
    """The keys at this input and the values at the next, or nothing."""
    past = [x for x in (node.optional(position), node.optional(position + 1)) if x is not None]
    if len(past) == 1:
        raise ModelError("It needs both past keys and past values, or neither.")
    return past


def appended(past: list[Node], new: list[Node]) -> list[Node]:
    if not past:
        return new
    return [movement.concatenate(pair, 2) for pair in zip(past, new, strict=True)]


def written(cache: Node, new: Node, first: Node) -> Node:
    """With `new` from the position `first` on, which is (batch or 1, 1)."""
    if cache.type.rank != 4 or any(cache.shape[a] != new.shape[a] for a in (0, 1, 3)):
        raise ModelError(f"Its cache of shape {cache.shape} cannot take heads of {new.shape}.")
    return update_slice(cache, new, {2: movement.unsqueeze(cast(first, "int32"), [2, 3])})


def cleared(cache: Node, end: Node) -> Node:
    """With zeros from the position `end` on."""
    is_kept = elementwise("less", iota(cache.shape, 2), movement.unsqueeze(end, [2, 3]))
    return Cleared()(is_kept, cache, constant(0, cache.dtype))


def over_cache(node: OnnxNode, mask: Node, capacity: int, filled: Node | int) -> Node:
    """A mask or bias for the `filled` keys, padded for the rest of the cache."""
    columns = mask.shape[-1]
    count = filled if isinstance(filled, Node) else constant(filled, "int32")
    node.guards.require(
        elementwise("equal", count, columns),
        f"Its mask or bias has {columns} columns, which is not the number of keys.",
    )
    return movement.pad_axis(mask, -1, (0, capacity - columns))
