"""Stores the operands of matrix products as convolutions have theirs: by slices, in textures.

Only where a tensor lies changes. Its readers go through the same hooks, whatever they are.
"""

import math

from attrs import evolve

from clmlc.graph import Function, Group, Kind, Node
from clmlc.ops.attention import Attention
from clmlc.ops.matmul import MatMul
from clmlc.passes.layout import writes_slices
from clmlc.storage.placement import Placement
from clmlc.storage.tensors import DeviceTensor, ScopedGroup
from clmlc.target import Target


def block_rows(function: Function, groups: list[ScopedGroup], target: Target) -> list[ScopedGroup]:
    if not target.textures:
        return groups
    kept = set(function.roots)
    for scoped in groups:
        views = {n for t in scoped.tensors.values() if t.view_of for n in (t.node, t.owner.node)}
        is_opaque = any(node.op.kind is Kind.OPAQUE for node in scoped.group.nodes)
        kept.update(scoped.tensors if is_opaque or scoped.is_view else views)
    wanted = {node for scoped in groups for node in _multiplied(scoped.group)} - kept
    moved: dict[Node, DeviceTensor] = {}
    for scoped in groups:
        for node in filter(wanted.__contains__, scoped.group.results):
            if _may_block(scoped, node) and (placement := _by_slices(scoped.tensors[node], target)):
                moved[node] = DeviceTensor(node, placement, "a matrix product reads it")
                scoped = evolve(scoped, tensors=scoped.tensors | {node: moved[node]})
    return [
        evolve(scoped, tensors={n: moved.get(n, tensor) for n, tensor in scoped.tensors.items()})
        for scoped in groups
    ]


def _multiplied(group: Group) -> list[Node]:
    """The stored tensors that a product of several rows reads in its loop."""
    found = []
    for node in group.nodes:
        if isinstance(node.op, MatMul | Attention) and math.prod(node.shape[:-1]) > 1:
            for operand in node.args[isinstance(node.op, Attention) :]:
                while operand in group.nodes and operand.op.is_view:
                    operand = operand.args[0]
                found.append(operand)
    return found


def _may_block(writer: ScopedGroup, node: Node) -> bool:
    blocked = {n: writer.tensors[n].placement.blocked_axis for n in writer.group.results}
    is_flat = node.type.is_float and node.type.rank > 1 and blocked[node] is None
    return is_flat and writes_slices(writer.group, {**blocked, node: node.type.rank - 1})


def _by_slices(tensor: DeviceTensor, target: Target) -> Placement | None:
    """A row of the image for each slice, so that neighbouring items read neighbouring texels."""
    last = tensor.node.type.rank - 1
    blocked = evolve(tensor.placement, blocked_axis=last, order=(last, *range(last)))
    return blocked.folded(1, target.texture_spatial_limit)
