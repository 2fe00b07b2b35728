"""Has every reader of an old value run before the write that destroys it."""

import itertools
from collections.abc import Mapping, Sequence

from clmlc.graph import Function, Kind, Node, post_order
from clmlc.ops.cast_and_select import Copy
from clmlc.ops.overwrite import Overwrite


def order_overwrites(function: Function) -> Function:
    """A write waits for them as further operands. Where it cannot, it goes to a copy."""
    # A wait moves other writes forward too, so all are looked at again until none is added.
    while function.state and (ordered := _with_waits(function)) is not function:
        function = ordered
    return function


def _with_waits(function: Function) -> Function:
    users, roots, updates = function.users(), function.roots, function.updates.values()
    # The kernel of a whole update is moved to the end.
    staying = [
        root
        for name, root in function.outputs.items()
        if name not in updates or isinstance(root.op, Overwrite)
    ]
    replaced: dict[Node, Node] = {}
    for node in users:
        if not isinstance(node.op, Overwrite):
            continue
        old, *others = node.args
        readers, views = _readers(node, users)
        late = [reader for reader in readers if reader not in node.op.stored(node.args)]
        earlier = _computed_earlier(node, list(users), staying) if late else set()
        late = [reader for reader in late if reader not in earlier]
        needs_both = node in post_order(late, operands=lambda n: replaced.get(n, n).args)
        if needs_both or old in others or not {*views}.isdisjoint(roots):
            copy = Node(Copy("copy"), (old,), old.type, f"{old.name}/copy", node.origins)
            replaced[node] = node.with_args(copy, *others)
        elif late:
            replaced[node] = node.with_args(*node.args, *late)
    return function.substituted(replaced) if replaced else function


def _readers(write: Node, users: Mapping[Node, list[Node]]) -> tuple[list[Node], list[Node]]:
    """Of the old value; and the views that they read through, which would be costly to store."""
    old = write.args[0]

    def is_passed(node: Node) -> bool:
        is_whole_view = node.op.is_view and node.type.size >= old.type.size
        return node is old or (is_whole_view and write not in users[node])

    reached = post_order(
        [old], lambda node: node is write, lambda node: users[node] if is_passed(node) else ()
    )
    return [n for n in reached if not is_passed(n)], [n for n in reached if is_passed(n)]


def _computed_earlier(write: Node, order: list[Node], roots: Sequence[Node]) -> set[Node]:
    """However the graph is fused: what an earlier root needs, or an anchor that the write needs."""
    before = set(order[: order.index(write)])
    anchors = (n for n in post_order(write.args) if n.op.kind in (Kind.ANCHOR, Kind.OPAQUE))
    earlier_roots = itertools.takewhile(before.__contains__, roots)
    return set(post_order([*earlier_roots, *anchors]))
