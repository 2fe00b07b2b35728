"""Chooses the type in which each tensor is stored."""

import difflib
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from clmlc.errors import OptionError
from clmlc.graph import Function, Group, Node, post_order
from clmlc.graph.identity import remembered
from clmlc.graph.quantized import quantized_of
from clmlc.graph.regions import RegionResult
from clmlc.ops.attention import Attention
from clmlc.ops.cast_and_select import Copy
from clmlc.ops.convolution import Filter
from clmlc.ops.matmul import MatMul
from clmlc.ops.overwrite import Overwrite
from clmlc.ops.sparse import SparseDense
from clmlc.passes.demands import sensitive
from clmlc.passes.ranges import SMALLEST_MASK, Ranges
from clmlc.passes.sampled_weights import sample_of
from clmlc.storage.words import SMALLEST_HALF

PRECISIONS = ("float32", "float16_acc32", "float16")
_MOST_SUGGESTIONS = 3
_MOST_FLUSHED = 2.0**-9
"""The share of a constant's norm that may be lost to flushing."""


def check_pins(functions: Iterable[Function], pins: Collection[str]) -> None:
    nodes = [node for function in functions for node in function.nodes()]
    names = dict.fromkeys(name for node in nodes for name in node.origins)
    for pin in pins:
        if pin in names:
            continue
        makers = [n.origins[-1] for n in nodes if n.name == pin and n.origins]
        close = makers or difflib.get_close_matches(str(pin), names, _MOST_SUGGESTIONS)
        hint = (
            f" Did you mean {' or '.join(map(repr, close[:_MOST_SUGGESTIONS]))}?" if close else ""
        )
        raise OptionError(
            f"keep_float32 names {pin!r}, but no node that computes anything has that name.{hint} "
            "The names are in the `nodes` of a module's steps."
        )


def storage_types(
    function: Function,
    precision: str,
    pins: Collection[str] = (),
    groups: Sequence[Group] = (),
    weight_pins: Collection[str] | None = None,
) -> dict[Node, str]:
    """Inputs and outputs keep the model's types, and so do values that a half cannot hold.

    With `weight_pins`, only those of the pins hold for the weights of layers.
    """
    if weight_pins is not None and set(weight_pins) != set(pins):
        own = storage_types(function, precision, weight_pins, groups)
        weights = {weight: own[weight] for _, weight in layer_weights(function)}
        return storage_types(function, precision, pins, groups) | weights
    nodes = list(dict.fromkeys([*function.params, *function.nodes()]))
    if precision == "float32":
        return {node: node.dtype for node in nodes}
    wide = _beyond_half(nodes) if function.halves is None else _not_among(function.halves, nodes)
    pinned = {node for node in nodes if any(name in pins for name in node.origins)}
    read = {arg for node in pinned for arg in node.args}
    for group in groups:
        if not pinned.isdisjoint(group.nodes):
            read.update(group.inputs)
            pinned.add(group.root)
    kept = wide | pinned | function_edges(function) | carriers(function)
    if precision == "float16" and function.halves is None:
        # Sums are half only where the operands are.
        products = (node for node in wide if isinstance(node.op, Filter | MatMul))
        read.update(arg for node in products for arg in node.args)
    for node in reversed(nodes):
        is_moved = node.op.is_view or isinstance(node.op, Copy)
        if is_moved and node in read:
            read.update(node.args)
    kept |= read
    for node in nodes:
        # An input is narrowed as it is packed, but a pin must outlast that.
        if isinstance(node.op, Copy) and node.args[0] in (
            kept if node.op.purpose == "copy" else pinned
        ):
            kept.add(node)
    return {n: "float16" if n.dtype == "float32" and n not in kept else n.dtype for n in nodes}


def layer_weights(function: Function) -> list[tuple[Node, Node]]:
    """Each convolution or matrix product, with a constant that it multiplies by."""
    layers = (node for node in function.nodes() if isinstance(node.op, Filter | MatMul))
    return [(layer, arg) for layer in layers for arg in layer.args if arg.is_constant]


def function_edges(function: Function) -> set[Node]:
    """What lies in the memory of an input, an output or a state, and so has the model's type."""
    written = (node for node in function.nodes() if isinstance(node.op, Overwrite))
    return {*function.params, *function.roots, *(n for w in written for n in (w, w.args[0]))}


def carriers(function: Function) -> set[Node]:
    """What takes a state to its next value through no layer. Rounding there adds up run by run."""

    def operands(node: Node) -> Sequence[Node]:
        if isinstance(node.op, Filter | MatMul | Attention | SparseDense | RegionResult):
            return ()
        return node.op.read(node.args) if isinstance(node.op, Overwrite) else node.args

    state = {param for param in function.params if param.name in function.state}
    updates, found = map(function.outputs.__getitem__, function.updates.values()), set[Node]()
    for node in post_order(updates, operands=operands):
        if any(arg in state or arg in found for arg in operands(node)):
            found.add(node)
    return found


def _not_among(halves: Collection[str], nodes: Sequence[Node]) -> set[Node]:
    matrices = {node for node in nodes if node.is_constant and node.type.rank > 1}
    unfit = _beyond_half([node for node in matrices if not quantized_of(node)])
    others = (node for node in nodes if node not in matrices and node.name not in halves)
    return unfit | {node for node in others if node.dtype == "float32"}


def _beyond_half(nodes: Sequence[Node]) -> set[Node]:
    ranges = Ranges(nodes)
    factors = {arg for node in nodes if node.op.name == "multiply" for arg in node.args}

    def fits(node: Node) -> bool:
        if not node.is_constant:
            return ranges[node].fits_half
        # Weights are summed, so the small ones hardly count. A factor stands alone.
        allowed = 0 if node in factors else _MOST_FLUSHED * ranges[node].typical
        return ranges[node].peak < SMALLEST_MASK and _flushed(node) <= allowed

    floats = (node for node in nodes if node.dtype == "float32")
    return {node for node in floats if not fits(node)} | sensitive(nodes, ranges)


@remembered
def _flushed(node: Node) -> float:
    """The root mean square of what flushing takes."""
    node = sample_of(node)
    lost = (piece[np.abs(piece) < SMALLEST_HALF].astype(float) for piece in node.pieces())
    return float(np.sqrt(sum(values @ values for values in lost) / max(node.type.size, 1)))
