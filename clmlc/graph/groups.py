"""The nodes that run as one kernel."""

from collections.abc import Mapping, Sequence

from attrs import frozen

from clmlc.graph.core import Kind, Node, post_order
from clmlc.graph.function import Function
from clmlc.graph.printer import Printer, definitions


@frozen(eq=False)
class Group:
    """The nodes of one fused kernel. The last is the root."""

    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    """The tensors that it reads, in TVM's order of arguments."""
    also_stored: tuple[Node, ...] = ()

    @property
    def results(self) -> tuple[Node, ...]:
        """The nodes that are seen from outside."""
        return (*self.also_stored, self.root)

    @property
    def source(self) -> Node:
        """The node whose elements a kernel's items make."""
        return self.anchor or self.results[0]

    def behind(self, result: Node) -> list[Node]:
        """The members that compute one of them, in order."""
        return post_order([result], lambda node: node not in self.nodes)

    @property
    def root(self) -> Node:
        return self.nodes[-1]

    @property
    def anchor(self) -> Node | None:
        """The op that owns the kernel's loops. An anchor before it is computed as it is read."""
        anchors = (n for n in reversed(self.nodes) if n.op.kind in (Kind.ANCHOR, Kind.OPAQUE))
        return next(anchors, None)

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for node in self.nodes for name in node.origins))

    @property
    def op_names(self) -> tuple[str, ...]:
        """Leaves out the copy that makes an output flat, unless that is all there is."""
        names = tuple(node.op.name for node in self.nodes)
        return tuple(name for name in names if name != "output") or names


def format_fused(
    function: Function,
    groups: Sequence[tuple[Group, Mapping[Node, str]]],
) -> str:
    """Each group comes with a note, such as the scope, on its inputs and its root."""
    printer = Printer()
    lines = [*definitions(function.nodes()), printer.header(function.params)]
    for group, notes in groups:
        constants = [n for n in group.inputs if n.is_constant and n not in printer.labels]
        lines += [f"  {printer.binding(node)}" for node in constants]
        inputs = ", ".join(f"{printer.label(n)} @ {notes.get(n, 'unused')}" for n in group.inputs)
        lines.append(f"  fused({inputs}) {{")
        lines += [f"    {printer.binding(node)}" for node in group.nodes]
        results = (f"{printer.label(n)} @ {notes.get(n, 'global')}" for n in group.results)
        lines.append(f"  }} -> {', '.join(results)}")
    return "\n".join([*lines, printer.footer(function.outputs, function.roots)])
