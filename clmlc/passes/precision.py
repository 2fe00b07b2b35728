"""Chooses the type in which each tensor is stored."""

from collections.abc import Collection, Iterable

import numpy as np

from clmlc.errors import OptionError, unknown
from clmlc.graph import Function, Node
from clmlc.ops.elementwise import Copy

PRECISIONS = ("float32", "float16_acc32", "float16")
_HALF_MAX = float(np.finfo(np.float16).max)
_GROWING_OPS = {"sum", "prod", "exp", "power"}


def check_pins(function: Function, pins: Collection[str]) -> None:
    names = dict.fromkeys(name for node in function.nodes() for name in node.origins)
    for pin in pins:
        if pin not in names:
            raise OptionError(unknown("node in keep_float32", pin, names))


def storage_types(
    function: Function, precision: str, pins: Collection[str] = ()
) -> dict[Node, str]:
    """Inputs and outputs keep the model's types, and so do values that would overflow a half."""
    nodes = [*function.params, *function.nodes()]
    if precision == "float32":
        return {node: node.dtype for node in nodes}
    kept = _beyond_half(nodes) | {*function.params, *function.outputs.values()}
    for node in nodes:
        if any(name in pins for name in node.origins):
            kept |= {node, *node.args}
    return {n: "float16" if n.dtype == "float32" and n not in kept else n.dtype for n in nodes}


def _beyond_half(nodes: Iterable[Node]) -> set[Node]:
    wide: set[Node] = set()
    for node in nodes:
        if node.dtype != "float32":
            continue
        if node.is_constant:
            if node.type.size and max(node.value.max(), -node.value.min()) > _HALF_MAX:
                wide.add(node)
            continue
        is_square = node.op.name == "multiply" and node.args[0] is node.args[1]
        keeps_range = (
            node.op.is_view or isinstance(node.op, Copy) or node.op.name in ("mean", "add")
        )
        inherits = keeps_range and not wide.isdisjoint(node.args)
        if node.op.name in _GROWING_OPS or is_square or inherits:
            wide.add(node)
    return wide
