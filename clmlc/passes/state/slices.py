"""Finds the updates that replace only a part of a state, in each way that models spell them."""

import functools
import itertools
import math

import numpy as np
from attrs import evolve, frozen

from clmlc.graph import Function, Node, Op, Shape, constant, elementwise
from clmlc.graph.rewriting import adopt, rewrite
from clmlc.ops import gather, movement
from clmlc.ops.cast_and_select import Where, cast, where
from clmlc.ops.movement import BroadcastTo, Concatenate, Reshape, Slice, Transpose
from clmlc.ops.overwrite import Cleared, Overwrite, UpdateSlice, seen_through
from clmlc.ops.reduction import reduce
from clmlc.ops.scatter import Scatter
from clmlc.ops.statics import Statics

_MOST_COMBINED_ROWS = 1024
"""Of a scatter that adds, say. Its rows are compared in pairs."""


@frozen
class _Write:
    old: Node
    views: tuple[Op, ...]
    updates: Node
    positions: dict[int, Node]


def overwrite_slices(function: Function) -> Function:
    """Only where every step from the old state to the new one is such an update."""
    writes: dict[Node, _Write] = {}
    function, updates = _uncleared(function), function.updates
    for param in function.params:
        if param.name in updates:
            node, chain = function.outputs[updates[param.name]], {}
            while write := _write_of(node):
                chain[node], node = write, write.old
            writes |= chain if node is param else {}
    nodes = function.nodes()
    if not writes and not any(isinstance(node.op, UpdateSlice) for node in nodes):
        return function
    known, overwrites = set(nodes), {}
    for node, write in writes.items():
        op = Overwrite(write.views, tuple(write.positions))
        overwrites[node] = op(write.old, write.updates, *write.positions.values())
        adopt(overwrites[node], node.name, node.origins, known.__contains__)
    return rewrite(function.substituted(overwrites), _spell_out)


def _uncleared(function: Function) -> Function:
    """As in onnxruntime, where a past and a present share one buffer."""
    updates = set(function.updates.values())
    if not updates:
        return function
    stateful = function.reporting(function.status)
    for name, node in function.outputs.items():
        if name in updates and isinstance(node.op, Cleared):
            stateful.outputs[name] = node.args[1]
    return stateful


def _spell_out(node: Node, uses: object) -> Node | None:
    """Now, so that constant starts are folded."""
    return node.op.decompose(*node.args) if isinstance(node.op, UpdateSlice) else None


def _write_of(new: Node) -> _Write | None:
    """Frontends reshape and transpose a tensor, write to that, and turn it back."""
    core, back = new, tuple[Op, ...]()
    while isinstance(core.op, Reshape | Transpose):
        core, back = core.args[0], (core.op, *back)
    if (write := _plain_write(core)) is None or not write.updates.type.size:
        return None
    old, there = write.old, tuple[Op, ...]()
    while old.type != new.type or not _cancel(new.shape, (*there, *back)):
        if not isinstance(old.op, Reshape | Transpose):
            return None
        old, there = old.args[0], (old.op, *there)
    return evolve(write, old=old, views=(*there, *write.views))


@functools.lru_cache(64)
def _cancel(shape: Shape, views: tuple[Op, ...]) -> bool:
    if all(isinstance(view, Reshape) for view in views):
        return True
    addresses = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    return np.array_equal(seen_through(views, addresses), addresses)


def _plain_write(node: Node) -> _Write | None:
    match node.op:
        case UpdateSlice(axes=axes):
            positions = dict(zip(axes, node.op.positions(*node.args), strict=True))
            return _Write(node.args[0], (), node.args[1], positions)
        case Scatter():
            return _scattered(node, node.op)
        case Concatenate(axis=axis):
            return _spliced(node, axis)
        case Where():
            return _one_hot(node)
    return None


def _scattered(node: Node, op: Scatter) -> _Write | None:
    """The targets are sorted, and the last of equal ones writes for them all."""
    table, updates, order, starts = node.args
    targets, count = cast(starts.args[0], "int32"), order.type.size
    following = movement.pad(targets, [(-1, 1)], constant(-1, "int32"))
    rows = where(elementwise("equal", targets, following), -1, targets)
    if op.reduction == "none":
        values = gather.take(updates, order, 0)
    elif count <= _MOST_COMBINED_ROWS:
        is_before = elementwise("less", targets, movement.unsqueeze(targets, [1]))
        firsts = reduce("sum", cast(is_before, "int32"), [1])
        runs = movement.pad_axis(firsts, 0, (0, 1), count)
        values = op(gather.take(table, targets, 0), updates, order, runs)
    else:
        return None
    return _Write(table, (), values, {0: movement.unsqueeze(rows, [1])})


def _spliced(node: Node, axis: int) -> _Write | None:
    """One new part, between the old tensor's own start and end."""
    starts = np.cumsum([0, *(part.shape[axis] for part in node.args)]).tolist()
    places = [
        Slice(tuple(range(*ends) if a == axis else range(n) for a, n in enumerate(node.shape)))
        for ends in itertools.pairwise(starts)
    ]

    def source_of(part: Node, place: Slice) -> Node | None:
        return part.args[0] if part.op == place and part.args[0].type == node.type else None

    sources = list(map(source_of, node.args, places))
    old = sources[0] or sources[-1]
    fresh = [number for number, source in enumerate(sources) if not _is_same(source, old)]
    if old is None or len(fresh) != 1:
        return None
    part, place = node.args[fresh[0]], places[fresh[0]]
    if (inner := _write_of(part)) and _is_same(source_of(inner.old, place), old):
        return evolve(inner, old=old, views=(place, *inner.views))
    return _Write(old, (place,), part, {})


def _is_same(first: Node | None, second: Node | None) -> bool:
    """PyTorch makes a view anew for each use."""
    while first and second and first is not second and first.op.is_view and first.op == second.op:
        first, second = first.args[0], second.args[0]
    return first is second


def _one_hot(node: Node) -> _Write | None:
    """`where(arange(n) == position, row, old)`, along one axis."""
    mask, row, old = (
        _before_broadcast(node.args[0]),
        _before_broadcast(node.args[1]),
        node.args[2],
    )
    long = [axis for axis, n in enumerate(mask.shape, old.type.rank - mask.type.rank) if n > 1]
    while isinstance(mask.op, Reshape):
        (mask,) = mask.args
    if old.type != node.type or len(long) != 1 or mask.op.name != "equal":
        return None
    position, numbers = sorted(mask.args, key=lambda arg: arg.type.size)
    (axis,), counted = long, Statics().evaluate(numbers)
    shape = (*old.shape[:axis], 1, *old.shape[axis + 1 :])
    is_row = np.broadcast_shapes(row.shape, shape) == shape
    if not is_row or position.type.size > 1 or "int" not in position.dtype or counted is None:
        return None
    if not np.array_equal(counted.ravel(), np.arange(old.shape[axis])):
        return None
    return _Write(
        old, (), movement.broadcast_to(row, shape), {axis: movement.reshape(position, ())}
    )


def _before_broadcast(node: Node) -> Node:
    return node.args[0] if isinstance(node.op, BroadcastTo) else node
