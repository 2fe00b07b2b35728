"""Which half tensors a run has to watch, and what it says when one overflows."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from clmlc.graph import Group, Kind, Node, post_order
from clmlc.graph.regions import RegionResult
from clmlc.ops.elementwise import Copy, Elementwise, Where
from clmlc.ops.movement import Concatenate, Pad, Take
from clmlc.ops.pooling import Pool
from clmlc.passes.ranges import LARGEST_HALF
from clmlc.passes.scopes import Stored
from clmlc.target import Target

_REPORT_ARGUMENTS = 3
"""What a kernel takes to report a fault: the status, the word in it, and the fault's number."""

_BOUNDED = {"sigmoid", "hard_sigmoid", "tanh", "erf", "sin", "cos", "softmax"}
_NEVER_LARGER = {"relu", "abs", "negative", "maximum", "minimum", "clip", "max", "min", "mean"}


def most_tensors(target: Target, precision: str) -> int:
    """How many one kernel can read and write."""
    return target.max_arguments - _REPORT_ARGUMENTS * (precision != "float32")


def may_overflow(root: Node, stored: Mapping[Node, Stored]) -> bool:
    """Whether a kernel can give its root a finite value that a half turns into an infinity."""

    def is_safe(node: Node) -> bool:
        if node.is_literal:
            return not LARGEST_HALF < abs(node.value.item()) < np.inf
        if node in stored and node is not root:
            return stored[node].placement.dtype == "float16"
        if isinstance(node.op, Elementwise) and node.op.name == "clip":
            return max(map(abs, node.op.parameters)) <= LARGEST_HALF
        return node.op.name in _BOUNDED

    def keeps_sizes(node: Node) -> bool:
        moves = isinstance(node.op, Copy | Where | Concatenate | Pad | Take | Pool)
        is_inside = node is root or node not in stored
        return is_inside and (moves or node.op.is_view or node.op.name in _NEVER_LARGER)

    def floats(node: Node) -> list[Node]:
        return [arg for arg in node.args if arg.type.is_float] if keeps_sizes(node) else []

    return _is_narrowed(stored[root]) and not all(
        map(keeps_sizes, post_order([root], is_safe, floats))
    )


def may_have_overflowed(stored: Stored) -> bool:
    """A library reports nothing, so an infinity in its result counts, unless it is a mask's."""
    owner = stored.owner
    if not (isinstance(owner.node.op, RegionResult) and _is_narrowed(owner)):
        return False

    def terms(node: Node) -> Sequence[Node]:
        if isinstance(node.op, RegionResult):
            return [node.op.region.results[node.op.index], *node.args]
        return () if node.op.kind is Kind.ANCHOR else node.args

    sources = post_order([owner.node], operands=terms)
    return all(np.isfinite(node.value).all() for node in sources if node.is_constant)


def overflow_messages(groups: Iterable[Group]) -> dict[Node, str]:
    """By the root of each group. They come in launch order."""
    messages: dict[Node, str] = {}
    readers: dict[Node, str] = {}
    for group in reversed(list(groups)):
        root = group.root
        # A copy is no node of the model's. A pin on its reader holds for it.
        pin = group.origins[-1] if group.origins else readers.get(root, root.name)
        readers.update(dict.fromkeys(group.inputs, pin))
        if isinstance(root.op, RegionResult):
            messages[root] = (
                f"Node {pin!r} is not finite. It or a node before it in {root.op.region.name} "
                "overflows a half, unless an input was not finite. Compile with these inputs as "
                "samples= (--samples), which finds the nodes to keep in float32."
            )
        else:
            messages[root] = (
                f"Node {pin!r} overflows a half: {root.name!r} passes {LARGEST_HALF:.0f}. Compile "
                f"with keep_float32=[{pin!r}] (--keep-float32), or with these inputs as samples= "
                "(--samples), which finds every such node."
            )
    return messages


def _is_narrowed(stored: Stored) -> bool:
    """A tensor that is float16 in the model overflows on the CPU too."""
    return stored.placement.dtype != stored.node.dtype
