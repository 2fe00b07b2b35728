"""`x[mask]` on its way back into `y[mask]`.

What a mask picks stays where it is, among the elements that it leaves out. All of them are
computed, and the assignment keeps the picked ones, so no shape depends on the data.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from attrs import frozen
from torch.utils import _pytree as pytree

from clmlc.errors import ModelError
from clmlc.frontends.tracking import Tracker
from clmlc.graph import Kind, Node, Shape, constant, elementwise
from clmlc.ops import gather
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.cumulative import cumulative
from clmlc.ops.movement import Reshape, reshape
from clmlc.ops.reduction import reduce

VARYING = (
    "A mask picks a varying number of elements. They take only elementwise ops and the usual "
    "layers within each row, and must be assigned through the same mask. Use torch.where."
)

_ELEMENTWISE = (
    "_to_copy", "alias", "complex", "copy", "detach", "empty_like", "fill", "floor_divide",
    "full_like", "hardswish", "polar", "where", "_conj",
)  # fmt: skip
"""Beside those that PyTorch tags as pointwise."""
_ALONG_DIM = (
    "_log_softmax", "_softmax", "all", "amax", "amin", "any", "argmax", "argmin", "cat", "cumprod",
    "cumsum", "flip", "linalg_vector_norm", "logsumexp", "max", "mean", "min", "prod", "select",
    "select_scatter", "slice", "slice_scatter", "sort", "split_with_sizes", "sum", "topk", "var",
    "var_mean",
)  # fmt: skip
_KEEPING_ROWS = (
    "addmm", "bmm", "linear", "matmul", "mm", "native_layer_norm", "permute", "prelu", "rms_norm",
    "squeeze", "unsqueeze", "view_as_complex", "view_as_real",
)  # fmt: skip
"""These mix no rows if their result still has the varying axis."""
_LOOKUPS = {"embedding": "weight", "index": "self", "index_select": "self"}
"""By op, the table, in which any row may be read."""
_LARGEST_KNOWN = 2**22
"""A larger mask is not worked out at compile time."""


class Picked(NamedTuple):
    whole: Any
    """A node, or a complex pair of them. One axis has a place for each element of the mask."""
    axis: int
    """That one, counted from the end."""
    mask: Node
    """A vector. Equal masks are one node."""

    @property
    def chosen(self) -> Node:
        """The mask, to broadcast against `whole`."""
        return reshape(self.mask, (self.mask.type.size, *[1] * (-1 - self.axis)))


@frozen
class Count:
    """The extent of a varying axis."""

    mask: Node

    @property
    def node(self) -> Node:
        return reduce("sum", cast(self.mask, "int32"), None)


Compute = Callable[[Mapping[str, Any], Any], Any]
"""Converts the call for these arguments, and for results like these tensors."""


def picked_among(tree: Any) -> list[Picked | Count]:
    leaves = pytree.tree_leaves(tree, is_leaf=lambda x: isinstance(x, Picked))
    return [x for x in leaves if isinstance(x, Picked | Count)]


def size(value: Any, axis: int) -> Count | int:
    shape = _shape(value)
    is_varying = isinstance(value, Picked) and (axis - value.axis) % len(shape) == 0
    return Count(value.mask) if is_varying else shape[axis]


def _shape(value: Any) -> Shape:
    return tuple(pytree.tree_leaves(value)[0].shape)


def _is_static(shape: Sequence[Any]) -> bool:
    return all(isinstance(extent, int) for extent in shape)


def _like(traced: Any, shape: Sequence[Any]) -> Any:
    if not _is_static(shape):
        raise ModelError(VARYING)
    return torch.empty(shape, dtype=traced.dtype, device="meta")


def are_equal(first: Node, second: Node) -> bool:
    """As formulas."""
    pending, seen = [(first, second)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if a.type != b.type or len(a.args) != len(b.args):
            return False
        if a.is_constant and b.is_constant:
            if a.value.tobytes() != b.value.tobytes():
                return False
        elif a.op.kind is Kind.LEAF or a.op != b.op:
            return False
        pending += zip(a.args, b.args, strict=True)
    return True


class Masks:
    def __init__(self, tracker: Tracker) -> None:
        self._guards, self._evaluate = tracker.guards, tracker.evaluate
        self._vectors: dict[Node, Node] = {}
        self._counts: dict[Any, int] = {}
        """Of the masks that are known at compile time, by the symbols that export gave them."""

    def resolved(self, traced: Any) -> Any:
        """What export traced, with those counts filled in."""
        if isinstance(traced, torch.SymInt):
            number = traced.node.expr.subs(self._counts)
            return int(number) if number.is_Integer else traced
        if isinstance(traced, list | tuple):
            return list(map(self.resolved, traced))
        if isinstance(traced, torch.Tensor) and not _is_static(traced.shape):
            shape = self.resolved(traced.shape)
            return _like(traced, shape) if _is_static(shape) else traced
        return traced

    def convert(self, op: Any, arguments: Mapping[str, Any], traced: Any, compute: Compute) -> Any:
        """Any call: `compute` gets only tensors of static shapes."""
        name = op.overloadpacket.__name__
        *skipped, last = arguments["indices"] if name in ("index", "index_put") else [None]
        if isinstance(last, Node) and last.dtype == "bool" and not any(skipped):
            if isinstance(arguments["self"], Picked):
                raise ModelError(VARYING)
            if name == "index":
                picked = self._pick(arguments["self"], len(skipped), last)
                return self._packed_if_known(picked, traced.shape[picked.axis])
            return self._put(arguments, len(skipped), last)
        if not (found := picked_among(arguments)):
            return compute(arguments, traced)
        if len({x.mask for x in found}) > 1:
            raise ModelError(VARYING)
        if torch.Tag.pointwise in op.tags or name in _ELEMENTWISE:
            return self._elementwise(arguments, found, traced, compute)
        return self._by_rows(name, arguments, found, traced, compute)

    def _vector(self, mask: Node) -> Node:
        while isinstance(mask.op, Reshape):
            mask = mask.args[0]
        source = next((other for other in self._vectors if are_equal(other, mask)), mask)
        return self._vectors.setdefault(source, reshape(mask, [mask.type.size]))

    def _pick(self, x: Any, axis: int, mask: Node) -> Picked:
        before, after = _shape(x)[:axis], _shape(x)[axis + mask.type.rank :]
        whole = pytree.tree_map(lambda part: reshape(part, (*before, mask.type.size, *after)), x)
        return Picked(whole, -1 - len(after), self._vector(mask))

    def _packed_if_known(self, picked: Picked, count: Any) -> Any:
        is_small = picked.mask.type.size <= _LARGEST_KNOWN
        if not is_small or (mask := self._evaluate(picked.mask)) is None:
            return picked
        places = constant(np.flatnonzero(mask), "int32")
        if not isinstance(count, int):
            self._counts[count.node.expr] = places.type.size
        return pytree.tree_map(lambda part: gather.take(part, places, picked.axis), picked.whole)

    def _put(self, arguments: Mapping[str, Any], axis: int, mask: Node) -> Any:
        x, values = arguments["self"], arguments["values"]
        old = self._pick(x, axis, mask)
        rank = len(_shape(old.whole))
        chosen = reshape(mask, (*mask.shape, *[1] * (-1 - old.axis)))

        def put(part: Node, new: Node) -> Node:
            # Back on the axes of the mask, so that the whole update is one elementwise kernel.
            extents = (*[1] * rank, *new.shape)[-rank:]
            middle = mask.shape if extents[axis] == mask.type.size else [1] * mask.type.rank
            new = reshape(cast(new, part.dtype), (*extents[:axis], *middle, *extents[axis + 1 :]))
            if arguments["accumulate"]:
                new = elementwise("logical_or" if part.dtype == "bool" else "add", part, new)
            return where(chosen, new, part)

        return pytree.tree_map(put, x, self._beside(values, old))

    def _beside(self, value: Any, picked: Picked) -> Any:
        """An operand that broadcasts against the picked elements, with its rows in their places."""
        if isinstance(value, Picked | Count):
            if isinstance(value, Count) or (value.axis, value.mask) != (picked.axis, picked.mask):
                raise ModelError(VARYING)
            return value.whole

        def spread(x: Node) -> Node:
            if x.type.rank < -picked.axis or (rows := x.shape[picked.axis]) == 1:
                return x
            self._guards.require(
                elementwise("equal", Count(picked.mask).node, rows),
                f"Its mask must pick as many places as there are values: {rows}.",
            )
            if not rows:
                return constant(0, x.dtype)
            turns = cumulative("sum", cast(picked.mask, "int32"), 0, exclusive=True)
            return gather.take(x, turns, picked.axis)

        return pytree.tree_map_only(Node, spread, value)

    def _elementwise(
        self, arguments: Mapping[str, Any], found: list[Any], traced: Any, compute: Compute
    ) -> Picked:
        first = found[0]
        if not isinstance(first, Picked) or not isinstance(traced, torch.Tensor):
            raise ModelError(VARYING)
        wholes = {key: self._beside(x, first) for key, x in arguments.items()}
        with self._guards.only_if(first.chosen):
            return first._replace(whole=compute(wholes, _widened(traced, first.axis, first.mask)))

    def _by_rows(
        self,
        name: str,
        arguments: Mapping[str, Any],
        found: list[Any],
        traced: Any,
        compute: Compute,
    ) -> Any:
        first, results = found[0], pytree.tree_leaves(traced)
        axes = [_varying_axis(result) for result in results]
        if not _keeps_rows(name, arguments, first, results[0], axes[0]):
            raise ModelError(VARYING)
        wholes = pytree.tree_map_only(
            Picked, lambda x: x.whole, dict(arguments), is_leaf=lambda x: isinstance(x, Picked)
        )
        widened = [_widened(x, axis, first.mask) for x, axis in zip(results, axes, strict=True)]
        is_list = isinstance(traced, list | tuple)
        with self._guards.only_if(first.chosen if name in _LOOKUPS else True):
            computed = compute(wholes, widened if is_list else widened[0])
        if not is_list:
            return Picked(computed, axes[0], first.mask)
        return [Picked(x, axis, first.mask) for x, axis in zip(computed, axes, strict=False)]


def _varying_axis(traced: Any) -> int:
    shape = getattr(traced, "shape", ())
    axes = [axis for axis, n in enumerate(shape, -len(shape)) if not isinstance(n, int)]
    if len(axes) != 1 or not shape[axes[0]].node.expr.is_Symbol:
        raise ModelError(VARYING)
    return axes[0]


def _widened(traced: Any, axis: int, mask: Node) -> Any:
    shape = list(traced.shape)
    shape[axis] = mask.type.size
    return _like(traced, shape)


def _keeps_rows(name: str, arguments: Mapping[str, Any], x: Any, result: Any, axis: int) -> bool:
    """Whether each picked row of the result comes from that row of the operands alone."""
    if name in _LOOKUPS:
        return not picked_among(arguments[_LOOKUPS[name]])
    if name in ("expand", "full"):
        return True
    if not isinstance(x, Picked):
        return False
    shape = _shape(x.whole)
    if name in ("view", "_unsafe_view"):
        return math.prod(shape[: x.axis]) == math.prod(result.shape[:axis])
    if any(isinstance(other, Count) for other in picked_among(arguments)):
        return False
    if name in _ALONG_DIM:
        dims = np.ravel(arguments.get("dim", arguments.get("dims")))
        return x.axis % len(shape) not in dims % len(shape)
    return name in _KEEPING_ROWS
