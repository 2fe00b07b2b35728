"""Lets a 1x1 convolution compute its input as it reads it, where that pays.

The input is then computed once for each tile of output channels. That trades arithmetic for a
launch and a trip through memory. It is taken to pay on a large GPU at small sizes, and elsewhere
only when one tile holds all the outputs, or when the input is only scaled by a gate.
"""

import math
from collections import Counter

from clmlc.graph import Function, Group, Kind, Node
from clmlc.ops.convolution import Conv
from clmlc.ops.movement import Concatenate
from clmlc.ops.reduction import Reduce
from clmlc.passes.fusion import MOST_FUSED_OPS, in_launch_order, make_group
from clmlc.passes.layout import Layouts
from clmlc.storage.words import arguments_for
from clmlc.target import Target

_LARGEST_REPEATED_POOL = 64
"""One item sums a whole window, so a larger one takes longer than a launch."""
_MOST_GATED_OUTPUTS = 256
"""A gate makes the loop about a sixth longer. Beyond this, that outweighs a pass over the input."""


def pair_with_producers(
    function: Function, groups: list[Group], layouts: Layouts, target: Target
) -> list[Group]:
    by_root = {group.root: group for group in groups}
    readers = Counter(node for group in groups for node in group.inputs)
    for group in groups:
        anchor = group.anchor
        if anchor is None or not _is_pointwise(anchor) or readers[anchor.args[0]] != 1:
            continue
        producer = by_root.get(anchor.args[0])
        if producer is None or sum(node.args.count(producer.root) for node in group.nodes) > 1:
            continue
        taken = _worth_inlining(producer, anchor, layouts, target)
        paired = make_group(group.root, {*group.nodes, *taken}, layouts)
        if (
            taken
            and len(paired.nodes) <= MOST_FUSED_OPS
            and arguments_for(paired.inputs) < target.max_arguments
        ):
            del by_root[producer.root]
            by_root[group.root] = paired
            for left in set(producer.nodes) - taken:
                by_root[left] = make_group(left, {left}, layouts)
    return in_launch_order(function, list(by_root.values()))


def _is_pointwise(node: Node) -> bool:
    op = node.op
    if not isinstance(op, Conv) or op.groups > 1 or not node.type.is_float:
        return False
    return math.prod(node.args[1].shape[2:]) == 1 and not any(map(any, op.padding))


def _worth_inlining(producer: Group, user: Node, layouts: Layouts, target: Target) -> set[Node]:
    members, anchor = set(producer.nodes), producer.anchor
    if any(layouts[node] != layouts[user] for node in members):
        return set()
    hardware = target.profile.hardware
    is_thin = user.args[1].shape[0] <= hardware.thin_outputs
    is_launch_bound = producer.root.type.size < hardware.launch_bound_elements
    if anchor is not None:
        pays = _is_small_depthwise(anchor) or (is_launch_bound and _is_small_pool(anchor))
        return members if is_thin and pays else set()
    if len(members) == 1 and _is_gated(producer.root, user):
        return members
    # A concatenation stays behind, where it may need no kernel at all.
    joins = {n for n in members if isinstance(n.op, Concatenate) and members.isdisjoint(n.args)}
    cheap = all(node.op.kind is Kind.ELEMENTWISE for node in members - joins)
    return members - joins if cheap and (is_thin or is_launch_bound) else set()


def _is_gated(node: Node, user: Node) -> bool:
    """The end of a squeeze-and-excite block: one more read serves all the pixels of a tile."""
    outputs, inputs = user.args[1].shape[:2]
    is_scaled = any(arg.type.size <= node.shape[0] * inputs for arg in node.args)
    return node.op.name == "multiply" and is_scaled and outputs <= _MOST_GATED_OUTPUTS


def _is_small_depthwise(node: Node) -> bool:
    if not isinstance(node.op, Conv):
        return False
    outputs, inputs, *kernel = node.args[1].shape
    return (outputs, inputs) == (node.op.groups, 1) and 1 < math.prod(kernel) <= 9


def _is_small_pool(node: Node) -> bool:
    """The squeeze of a squeeze-and-excite block."""
    window = node.args[0].type.size // node.type.size
    return isinstance(node.op, Reduce) and window <= _LARGEST_REPEATED_POOL
