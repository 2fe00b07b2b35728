"""Decides which tensors are stored in blocks of four, and along which axis.

Blocking starts at convolutions and pools, and spreads to their users. An op with several operands
takes the layout of the first that is not a constant.
"""

import functools

from clmlc.graph import Function, Group, Kind, Node
from clmlc.graph.lanes import source_axis
from clmlc.graph.regions import RegionResult
from clmlc.ops.attention import Attention
from clmlc.ops.cast_and_select import Copy
from clmlc.ops.matmul import MatMul
from clmlc.ops.normalization import Normalize
from clmlc.ops.sparse import SparseDense
from clmlc.ops.window import WindowOp

Layouts = dict[Node, int | None]
"""The blocked axis of each node; None for a flat one."""
_BY_COLUMNS = (MatMul, Attention, SparseDense)
"""The anchors whose kernels make four elements along the last axis."""


def assign_layouts(function: Function, blocks: bool = True) -> tuple[Function, Layouts]:
    """Adds a `pack` before ops that need blocks, and an `output` that makes each output flat."""
    wanted_axis = _wanted_axis if blocks else lambda node: None
    layouts: Layouts = dict.fromkeys(function.params)
    rebuilt: dict[Node, Node] = {}
    of_rows: set[Node] = set()
    packed_results: dict[Node, Node] = {}

    def copy(source: Node, purpose: str, axis: int | None, name: str) -> Node:
        node = Node(Copy(purpose, axis), (source,), source.type, name)
        layouts[node] = axis
        return node

    @functools.cache
    def flat(source: Node) -> Node:
        is_flat = layouts[source] is None
        return source if is_flat else copy(source, "unpack", None, f"{source.name}/flat")

    @functools.cache
    def packed(source: Node, axis: int) -> Node:
        return copy(source, "pack", axis, f"{source.name}/packed")

    for original, users in function.users().items():
        args = [rebuilt[arg] for arg in original.args]
        axis = wanted_axis(original)
        if isinstance(original.op, RegionResult) and axis is not None:
            args = [arg if layouts[arg] == axis else packed(arg, axis) for arg in args]
        elif isinstance(original.op, RegionResult):
            args = list(map(flat, args))
        if axis is not None and layouts[args[0]] != axis and not args[0].is_constant:
            args[0] = packed(args[0], axis)
        if original.op.kind is Kind.ELEMENTWISE:
            args = [packed_results.get(arg, arg) for arg in args]
        node = rebuilt[original] = original.with_args(*args)
        layouts[node] = _inherited_axis(node, layouts) if axis is None else axis
        follows = node.op.kind is not Kind.ANCHOR and not of_rows.isdisjoint(args)
        if layouts[node] is None and (follows or isinstance(node.op, MatMul | Normalize)):
            of_rows.add(node)
            # Where a residual reads the blocks too, its kernel writes nothing else.
            wanted = {wanted_axis(user) for user in users if user.args[0] is original} - {None}
            if len(wanted) == 1:
                packed_results[node] = packed(node, *wanted)
    ends = zip(function.roots, [*function.outputs, "status"], strict=False)
    return function.with_roots(copy(rebuilt[n], "output", None, name) for n, name in ends), layouts


def reads_other_layout(user: Node, operand: Node, layouts: Layouts) -> bool:
    """Whether TVM would put a layout transform between a run-time operand and its user."""
    if operand.is_constant or user.op.kind is not Kind.ELEMENTWISE:
        return False
    axis = layouts[operand]
    return (axis if axis is None else axis + user.type.rank - operand.type.rank) != layouts[user]


def writes_slices(group: Group, blocked: Layouts) -> bool:
    """Whether the four elements that an item makes together can be a slice of each result."""
    axes = {source_axis(group, node, axis) for node, axis in blocked.items() if axis is not None}
    source = group.source
    if isinstance(source.op, _BY_COLUMNS):
        axes.add(source.type.rank - 1)
    elif isinstance(source.op, WindowOp):
        # Its templates make four channels at a time, even in 3D, where its result stays flat.
        axes.add(source.op.channel_axis)
    elif (own := _wanted_axis(source)) is not None:
        axes.add(own)
    return None not in axes and len(axes) <= 1


def _wanted_axis(node: Node) -> int | None:
    return node.op.blocks_axis(*(arg.type for arg in node.args))


def _inherited_axis(node: Node, layouts: Layouts) -> int | None:
    source = next((arg for arg in node.args if not arg.is_constant), None)
    axis = None if source is None else layouts[source]
    if source is None or axis is None:
        return None
    return node.op.carries_axis(axis, source.type, node.type)
