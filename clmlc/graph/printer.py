"""Prints graphs in the manner of Relay's text format."""

import json
import re
from collections.abc import Mapping, Sequence

import attrs

from clmlc.graph.core import Function, Group, Input, Kind, Node, Op
from clmlc.graph.regions import Region, RegionResult, regions_of
from clmlc.text import escape_controls


def format_function(function: Function) -> str:
    printer = _Printer()
    header = printer.header(function)
    body = [printer.binding(node) for node in function.nodes() if printer.has_line(node)]
    lines = [header, *(f"  {line}" for line in body), printer.footer(function)]
    return "\n".join([*map(_format_region, regions_of(function)), *lines])


def format_reasons(reasons: Mapping[str, str]) -> str:
    """Comments to follow a function."""
    lines = (f"\n// {_quote(name)} stays on OpenCL. {why}" for name, why in reasons.items())
    return escape_controls("".join(lines))


def _format_region(region: Region) -> str:
    printer = _Printer()
    lines = [f"{printer.header(region.body, region.name)}  // {region.precision}"]
    for composite in region.composites:
        constants = [n for n in composite.inputs if printer.has_line(n) and n not in printer.labels]
        lines += [f"  {printer.binding(node)}" for node in constants]
        lines.append(f"  {region.backend}.{composite.name} {{")
        lines += [*(f"    {printer.binding(node)}" for node in composite.nodes), "  }"]
    return "\n".join([*lines, printer.footer(region.body)])


def format_fused(
    function: Function,
    groups: Sequence[tuple[Group, Mapping[Node, str]]],
) -> str:
    """Each group comes with a note, such as the scope, on its inputs and its root."""
    printer = _Printer()
    lines = [*map(_format_region, regions_of(function)), printer.header(function)]
    for group, notes in groups:
        constants = [n for n in group.inputs if n.is_constant and n not in printer.labels]
        lines += [f"  {printer.binding(node)}" for node in constants]
        inputs = ", ".join(f"{printer.label(n)} @ {notes.get(n, 'unused')}" for n in group.inputs)
        lines.append(f"  fused({inputs}) {{")
        lines += [f"    {printer.binding(node)}" for node in group.nodes]
        lines.append(f"  }} -> {printer.label(group.root)} @ {notes.get(group.root, 'global')}")
    return "\n".join([*lines, printer.footer(function)])


class _Printer:
    def __init__(self) -> None:
        self.labels: dict[Node, str] = {}

    def label(self, node: Node) -> str:
        if node.is_literal:
            return str(node.value.reshape(())[()])
        if isinstance(node.op, Input):
            return f"%{_quote(node.name)}"
        return self.labels.setdefault(node, f"%{len(self.labels)}")

    def has_line(self, node: Node) -> bool:
        return not (node.is_literal or isinstance(node.op, Input))

    def header(self, function: Function, name: str = "main") -> str:
        return f"def @{name}({', '.join(f'{self.label(p)}: {p.type}' for p in function.params)}) {{"

    def footer(self, function: Function) -> str:
        results = (f"{_quote(name)}={self.label(n)}" for name, n in function.outputs.items())
        status = (f"  // status: {self.label(n)}" for n in function.roots[len(function.outputs) :])
        return f"  return {', '.join(results)}{''.join(status)}\n}}"

    def binding(self, node: Node) -> str:
        operands = [self.label(arg) for arg in node.args]
        if node.op.kind is not Kind.LEAF:
            operands += _attributes(node.op)
        names = node.origins or ((node.name,) if node.name else ())
        comment = f"  // {', '.join(map(_quote, names))}" if names else ""
        value = f"{node.op.name}({', '.join(operands)})"
        if isinstance(node.op, RegionResult) and node.op.index:
            value = f"result({operands[-1]}, {node.op.index})"
        return f"{self.label(node)}: {node.type} = {value}{comment}"


def _attributes(op: Op) -> list[str]:
    fields: Sequence[attrs.Attribute[object]] = getattr(op, "__attrs_attrs__", ())
    return [
        f"{field.name}={getattr(op, field.name)}"
        for field in fields
        if field.repr and getattr(op, field.name) != field.default
    ]


def _quote(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_/][\w./:]*", name, re.ASCII) else json.dumps(name)
