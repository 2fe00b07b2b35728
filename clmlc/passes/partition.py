"""Cuts a graph into regions for another backend. docs/backends.md describes the steps."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import networkx as nx
from attrs import evolve, field, frozen
from attrs.validators import is_callable

from clmlc.errors import OptionError
from clmlc.graph import Function, Input, Kind, Node, post_order
from clmlc.graph.patterns import Chain, Link, match
from clmlc.graph.regions import Composite, Region, RegionResult

Check = Callable[[Composite], str | None]
"""Says why the backend cannot take a composite, or nothing."""
Users = Mapping[Node, Sequence[Node]]


def _chain(links: Link | Iterable[Link]) -> Chain:
    chain = (links,) if isinstance(links, Link) else tuple(links)
    if not chain or not all(isinstance(link, Link) for link in chain):
        raise OptionError(f"A pattern needs one link or more, such as is_op makes, not {links!r}.")
    return chain


@frozen
class Pattern:
    """A chain of links. Its matches, which `check` can refuse, are composites of this name."""

    name: str
    links: Chain = field(converter=_chain)
    check: Check = field(default=lambda composite: None, validator=is_callable())


@frozen
class Rules:
    """What a backend takes. The first pattern that matches and passes its check wins."""

    backend: str
    patterns: tuple[Pattern, ...]
    borders: str
    precision_of: Callable[[Composite], str]
    """Only composites of one precision share a region."""


@frozen(eq=False)
class Candidate:
    """As large a region as the patterns allow."""

    region: Region
    inputs: tuple[Node, ...]
    results: tuple[Node, ...]
    """Both are nodes of the whole function."""


Chooser = Callable[[Function, Candidate], Mapping[int, str]]
"""Which of a candidate's composites stay out, by their positions, and why."""


class PartitionedFunction(Function):
    """A function that calls regions. `reasons` says, by node name, why the others stay out."""

    def __init__(self, function: Function, reasons: Mapping[str, str]) -> None:
        super().__init__(function.params, function.outputs)
        self.status, self.state, self.halves = function.status, function.state, function.halves
        self.reasons = dict(reasons)


def partition(function: PartitionedFunction, rules: Rules, choose: Chooser) -> PartitionedFunction:
    """The reasons of earlier backends are kept for the nodes that this one leaves too."""
    users: dict[Node, list[Node]] = function.users()
    outputs = set(function.roots)
    composites, refused = merge_composites(users, outputs, rules)
    precisions = {composite.root: rules.precision_of(composite) for composite in composites}
    for members in grow_regions(users, composites, precisions):
        left_out = choose(function, _candidate(members, users, outputs, rules))
        refused.update((node, why) for n, why in left_out.items() for node in members[n].nodes)
    kept = [composite for composite in composites if composite.root not in refused]
    regions = grow_regions(users, kept, {c.root: precisions[c.root] for c in kept})
    reasons: dict[str, str] = {}
    for node in filter(refused.__contains__, users):
        for name in node.origins or (node.name,):
            start = f"{earlier};" if (earlier := function.reasons.get(name)) else f"{node.op.name}:"
            reasons.setdefault(name, f"{start} {refused[node]}")
    return PartitionedFunction(extract(function, users, regions, rules), reasons)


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
        for pattern in rules.patterns:
            if not (nodes := match(pattern.links, node, next_of)):
                continue
            composite = Composite(pattern.name, nodes)
            if not (why := pattern.check(composite)):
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
    function: Function, users: Users, regions: Sequence[Sequence[Composite]], rules: Rules
) -> Function:
    """Replaces each region's nodes with a call."""
    outputs = set(function.roots)
    candidates = (_candidate(members, users, outputs, rules) for members in regions)
    calls = {result: call for call in candidates for result in call.results}
    numbers = itertools.count()
    rebuilt: dict[Node, Node] = {}
    for node in post_order(
        function.roots, operands=lambda n: calls[n].inputs if n in calls else n.args
    ):
        if node not in calls:
            rebuilt[node] = node.with_args(*(rebuilt[arg] for arg in node.args))
        elif node not in rebuilt:
            call = calls[node]
            region = evolve(call.region, name=f"{rules.backend}{next(numbers)}")
            args = tuple(rebuilt[value] for value in call.inputs)
            for index, result in enumerate(call.results):
                operands = (*args, rebuilt[call.results[0]]) if index else args
                op = RegionResult(region, index)
                rebuilt[result] = Node(op, operands, result.type, result.name, result.origins)
    return function.rebuilt(rebuilt)


def _candidate(
    members: Sequence[Composite], users: Users, outputs: set[Node], rules: Rules
) -> Candidate:
    inputs, results = _borders(members, users, outputs)
    copies = {value: Node(Input(), (), value.type, f"in{n}") for n, value in enumerate(inputs)}
    for node in (node for member in members for node in member.nodes):
        copies[node] = node.with_args(*(copies.get(arg, arg) for arg in node.args))
    body = Function(
        [copies[value] for value in inputs], {f"out{n}": copies[r] for n, r in enumerate(results)}
    )
    moved = (evolve(member, nodes=tuple(copies[n] for n in member.nodes)) for member in members)
    precision = rules.precision_of(members[0])
    region = Region(rules.backend, rules.backend, precision, body, tuple(moved), rules.borders)
    return Candidate(region, tuple(inputs), tuple(results))
