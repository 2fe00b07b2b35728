"""Rebuilds a function bottom-up, replacing the nodes that a rule matches."""

from collections import Counter
from collections.abc import Callable, Mapping

from clmlc.graph.core import Input, Kind, Node, post_order
from clmlc.graph.function import Function

UseCount = Callable[[Node], int]
Rule = Callable[[Node, UseCount], Node | None]
"""Gives a replacement of the same type, or None. It sees operands that are already rewritten."""


def rewrite(function: Function, *rules: Rule) -> Function:
    """Applies the first rule that matches, at each node. Dead nodes drop out."""
    users = function.users()
    as_output = Counter(function.roots)
    replaced: dict[Node, Node] = {}
    uses: dict[Node, int] = dict.fromkeys(function.params, 0)

    def count(node: Node) -> int:
        return uses.get(node, 1)

    for original, readers in users.items():
        node = result = original.with_args(*(replaced[arg] for arg in original.args))
        for rule in rules:
            if (replacement := rule(node, count)) is not None:
                result = replacement
                break
        assert result.type == node.type, f"{node} was rewritten to {result}"
        if result is not node:
            for fresh in adopt(result, node.name, node.origins, uses.__contains__):
                uses[fresh] = int(fresh is not result)
        uses[result] = uses.get(result, 0) + len(readers) + as_output[original]
        replaced[original] = result
    return function.rebuilt(replaced)


def named_copy(function: Function, frozen: Mapping[Node, Node]) -> Function:
    """A copy in which every node has a name, and constants stand for the `frozen` parameters."""
    copies = dict(frozen)
    seen: Counter[str] = Counter()
    for node in function.nodes():
        if isinstance(node.op, Input):
            copies.setdefault(node, node)
            continue
        name = node.name or f"{node.op.name}_{seen[node.op.name]}"
        seen[node.op.name] += 1
        origins = node.origins or (() if node.op.kind is Kind.LEAF else (name,))
        copies[node] = Node(node.op, tuple(copies[a] for a in node.args), node.type, name, origins)
    return function.rebuilt(copies, (param for param in function.params if param not in frozen))


def adopt(
    result: Node, name: str, origins: tuple[str, ...], is_old: Callable[[Node], bool]
) -> list[Node]:
    """Gives the model's names to the new nodes that compute `result`, and returns those nodes."""
    fresh = post_order([result], is_old)
    for node in fresh:
        if node.op.kind is not Kind.LEAF:
            node.origins = node.origins or origins
        if node is result:
            node.name = node.name or name
        elif not node.name:
            node.name = f"{name}/{node.op.name}"
    return fresh


def merged_origins(*nodes: Node) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in node.origins))
