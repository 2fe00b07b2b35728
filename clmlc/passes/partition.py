"""Cuts a graph into regions for another backend. docs/backends.md describes the steps."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import networkx as nx
from attrs import evolve, frozen

from clmlc.graph import Function, Input, Kind, Node, post_order
from clmlc.graph.patterns import Pattern, match
from clmlc.graph.regions import Composite, Region, RegionResult

Check = Callable[[Composite], str | None]
"""Says why the backend cannot take a composite, or nothing."""
Users = Mapping[Node, Sequence[Node]]

LEAST_WORK_PER_COPY = 4
"""A region pays if it does this many multiply-adds for each element that crosses its border."""


@frozen
class Row:
    name: str
    pattern: Pattern
    check: Check = lambda composite: None


@frozen
class Rules:
    """What a backend takes. The first row that matches and passes its check wins."""

    backend: str
    rows: tuple[Row, ...]
    work: Callable[[Composite], int]
    """The multiply-adds that the backend does better than a generated kernel."""


class PartitionedFunction(Function):
    """A function that calls regions. `reasons` says, by node name, why the others stay out."""

    def __init__(self, function: Function, reasons: Mapping[str, str]) -> None:
        super().__init__(function.params, function.outputs)
        self.status, self.state = function.status, function.state
        self.reasons = dict(reasons)


def partition(
    function: Function,
    rules: Rules,
    keep_small_regions: bool = False,
    precision_of: Callable[[Composite], str] = lambda composite: "float32",
) -> PartitionedFunction:
    """Only composites of one precision share a region."""
    users: dict[Node, list[Node]] = function.users()
    outputs = set(function.roots)
    composites, refused = merge_composites(users, outputs, rules)
    precisions = {composite.root: precision_of(composite) for composite in composites}
    regions = []
    for members in grow_regions(users, composites, precisions):
        inputs, results = _borders(members, users, outputs)
        copied = sum(node.type.size for node in (*inputs, *results))
        work = sum(map(rules.work, members))
        if keep_small_regions or work >= LEAST_WORK_PER_COPY * copied:
            regions.append(members)
        else:
            why = f"its region is too small: {work:,} multiply-adds for {copied:,} copied elements"
            refused.update((node, why) for member in members for node in member.nodes)
    reasons: dict[str, str] = {}
    for node in filter(refused.__contains__, users):
        for name in node.origins or (node.name,):
            reasons.setdefault(name, f"{node.op.name}: {refused[node]}")
    return PartitionedFunction(
        extract(function, users, regions, rules.backend, precisions), reasons
    )


def merge_composites(
    users: Users, outputs: set[Node], rules: Rules
) -> tuple[list[Composite], dict[Node, str]]:
    """The composites that the backend takes, and a reason for every other op."""
    composites: list[Composite] = []
    refused: dict[Node, str] = {}
    taken: set[Node] = set()

    def next_of(node: Node) -> Node | None:
        private = len(users[node]) == 1 and node not in outputs
        return users[node][0] if private and users[node][0] not in taken else None

    for node in users:
        if node in taken or node.op.kind is Kind.LEAF or isinstance(node.op, RegionResult):
            continue
        objections: list[tuple[tuple[Node, ...], str]] = []
        for row in rules.rows:
            if not (nodes := match(row.pattern, node, next_of)):
                continue
            composite = Composite(row.name, nodes)
            if not (why := row.check(composite)):
                composites.append(composite)
                break
            objections.append((nodes, why))
        else:
            # A refused op keeps its tail, which costs nothing in its kernel.
            nodes, why = objections[0] if objections else ((node,), "")
            refused.update(dict.fromkeys(nodes, why or f"no {rules.backend} pattern matches it"))
        taken.update(nodes)
    position = {node: number for number, node in enumerate(users)}
    return sorted(composites, key=lambda composite: position[composite.root]), refused


def grow_regions(
    users: Users, composites: Sequence[Composite], precisions: Mapping[Node, str]
) -> list[list[Composite]]:
    """Joins neighbours, unless a path leaves the one and comes back to the other."""
    by_root = {composite.root: composite for composite in composites}
    inner = {node for composite in composites for node in composite.nodes[:-1]}
    # A region is one vertex, named after one of its nodes.
    graph: nx.DiGraph[Node] = nx.DiGraph()
    vertex: nx.utils.UnionFind[Node] = nx.utils.UnionFind()
    for node in users:
        if node in inner or node.op.kind is Kind.LEAF:
            continue
        args = by_root[node].inputs if node in by_root else node.args
        graph.add_node(node)
        graph.add_edges_from((vertex[a], node) for a in args if a.op.kind is not Kind.LEAF)
        while node in by_root:
            own = vertex[node]
            neighbours = (vertex[arg] for arg in args if precisions.get(arg) == precisions[node])
            other = next(
                (n for n in neighbours if n is not own and _only_edge(graph, n, own)), None
            )
            if other is None:
                break
            vertex.union(own, other)
            kept, gone = (own, other) if vertex[node] is own else (other, own)
            graph.add_edges_from([(n, kept) for n in graph.predecessors(gone) if n is not kept])
            graph.add_edges_from([(kept, n) for n in graph.successors(gone) if n is not kept])
            graph.remove_node(gone)
    regions: dict[Node, list[Composite]] = {}
    for composite in composites:
        regions.setdefault(vertex[composite.root], []).append(composite)
    return list(regions.values())


def _only_edge(graph: "nx.DiGraph[Node]", source: Node, sink: Node) -> bool:
    detours = (node for node in graph.successors(source) if node is not sink)
    return sink not in post_order(detours, operands=lambda node: list(graph.successors(node)))


def _borders(
    members: Iterable[Composite], users: Users, outputs: set[Node]
) -> tuple[list[Node], list[Node]]:
    inside = dict.fromkeys(node for member in members for node in member.nodes)
    args = dict.fromkeys(arg for node in inside for arg in node.args)
    inputs = [arg for arg in args if arg not in inside and not arg.is_constant]
    results = [n for n in inside if n in outputs or any(user not in inside for user in users[n])]
    return inputs, results


def extract(
    function: Function,
    users: Users,
    regions: Sequence[Sequence[Composite]],
    backend: str,
    precisions: Mapping[Node, str],
) -> Function:
    """Replaces each region's nodes with a call."""
    outputs = set(function.roots)
    calls: dict[Node, tuple[Sequence[Composite], list[Node], list[Node]]] = {}
    for members in regions:
        inputs, results = _borders(members, users, outputs)
        calls.update(dict.fromkeys(results, (members, inputs, results)))
    numbers = itertools.count()
    rebuilt: dict[Node, Node] = {}
    for node in post_order(
        function.roots, operands=lambda n: calls[n][1] if n in calls else n.args
    ):
        if node not in calls:
            rebuilt[node] = node.with_args(*(rebuilt[arg] for arg in node.args))
        elif node not in rebuilt:
            members, inputs, results = calls[node]
            outlined = _outline(members, inputs, results)
            region = Region(f"{backend}{next(numbers)}", backend, precisions[node], *outlined)
            args = tuple(rebuilt[value] for value in inputs)
            for index, result in enumerate(results):
                operands = (*args, rebuilt[results[0]]) if index else args
                op = RegionResult(region, index)
                rebuilt[result] = Node(op, operands, result.type, result.name, result.origins)
    return function.rebuilt(rebuilt)


def _outline(
    members: Sequence[Composite], inputs: list[Node], results: list[Node]
) -> tuple[Function, tuple[Composite, ...]]:
    copies = {value: Node(Input(), (), value.type, f"in{n}") for n, value in enumerate(inputs)}
    for node in (node for member in members for node in member.nodes):
        copies[node] = node.with_args(*(copies.get(arg, arg) for arg in node.args))
    body = Function(
        [copies[value] for value in inputs], {f"out{n}": copies[r] for n, r in enumerate(results)}
    )
    moved = (evolve(member, nodes=tuple(copies[n] for n in member.nodes)) for member in members)
    return body, tuple(moved)
