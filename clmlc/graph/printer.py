"""Prints nodes in the manner of Relay's text format."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

import attrs

from clmlc.graph.core import Input, Kind, Node, Op
from clmlc.text import escape_controls


def definitions(nodes: Iterable[Node]) -> list[str]:
    """The functions that these nodes call."""
    return [text for node in nodes if (text := node.op.definition())]


def format_reasons(reasons: Mapping[str, str]) -> str:
    """Comments to follow a function."""
    lines = (f"\n// {_quote(name)} stays on OpenCL. {why}" for name, why in reasons.items())
    return escape_controls("".join(lines))


class Printer:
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

    def header(self, params: Iterable[Node], name: str = "main") -> str:
        return f"def @{name}({', '.join(f'{self.label(p)}: {p.type}' for p in params)}) {{"

    def footer(self, outputs: Mapping[str, Node], roots: Sequence[Node]) -> str:
        results = (f"{_quote(name)}={self.label(n)}" for name, n in outputs.items())
        status = (f"  // status: {self.label(n)}" for n in roots[len(outputs) :])
        return f"  return {', '.join(results)}{''.join(status)}\n}}"

    def binding(self, node: Node) -> str:
        operands = [self.label(arg) for arg in node.args]
        if node.op.kind is not Kind.LEAF:
            operands += _attributes(node.op)
        names = node.origins or ((node.name,) if node.name else ())
        comment = f"  // {', '.join(map(_quote, names))}" if names else ""
        return f"{self.label(node)}: {node.type} = {node.op.format_call(operands)}{comment}"


def _attributes(op: Op) -> list[str]:
    fields: Sequence[attrs.Attribute[object]] = getattr(op, "__attrs_attrs__", ())
    return [
        f"{field.name}={getattr(op, field.name)}"
        for field in fields
        if field.repr and getattr(op, field.name) != field.default
    ]


def _quote(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_/][\w./:]*", name, re.ASCII) else json.dumps(name)
