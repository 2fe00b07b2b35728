"""`weights=`: chooses the float weights to quantise. docs/quantisation.md has the rules."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from attrs import evolve, frozen

from clmlc.graph import Function, Node, Pointwise
from clmlc.graph.quantized import quantized_of
from clmlc.ops.convolution import Filter
from clmlc.ops.matmul import MatMul
from clmlc.ops.movement import Reshape, Take, Transpose
from clmlc.passes.quantizing.formulas import is_formula
from clmlc.passes.quantizing.rounding import CODE_RANGES, quantized

STORAGES = tuple(CODE_RANGES)
_FEWEST_WEIGHTS, _FEWEST_CHANNELS = 1024, 4
_FEWEST_TERMS, _NARROWEST_TABLE = 8, 16
"""Fewer terms fill no word. A narrower table holds boxes, colours or coordinates."""

_Users = Mapping[Node, Sequence[Node]]


@frozen(eq=False)
class Choice:
    """For one weight, and the layers that sum along the same axis of it."""

    weight: Node
    layers: tuple[Node, ...]
    quantized: Node | None = None
    reason: str = ""
    """Why it is left alone."""

    def rebuilt_layers(self) -> Iterator[tuple[Node, Node]]:
        new = {self.weight: self.quantized or self.weight}
        for layer in self.layers:
            yield layer, layer.with_args(*(new.get(arg, arg) for arg in layer.args))


def quantize_weights(function: Function, storage: str, pins: Collection[str]) -> Function:
    return with_choices(function, choose(function, storage, pins))


def with_choices(function: Function, choices: Iterable[Choice]) -> Function:
    return function.substituted(dict(pair for own in choices for pair in own.rebuilt_layers()))


def choose(function: Function, storage: str, pins: Collection[str]) -> list[Choice]:
    """In the order of their first layers."""
    users, roots = function.users(), set(function.roots)
    readers: dict[tuple[Node, int, int], list[Node]] = defaultdict(list)
    for node in users:
        if use := _weight_of(node):
            readers[use].append(node)
    choices = []
    for (weight, summed, channel), layers in readers.items():
        reason = _objection(weight, summed, channel, users, roots, pins)
        rounded = None if reason else quantized(weight, summed, channel, storage)
        if rounded:
            rounded = evolve(rounded, name=weight.name, origins=weight.origins)
        reason = "" if rounded else reason or "not finite"
        choices.append(Choice(weight, tuple(layers), rounded, reason))
    return choices


def _weight_of(layer: Node) -> tuple[Node, int, int] | None:
    """With the axis along which blocks lie, and that of the output channels or a table's rows."""
    if not (layer.type.is_float and isinstance(layer.op, Filter | MatMul | Take)):
        return None
    left, right = layer.args
    if left.is_constant == right.is_constant:
        return None
    weight = left if left.is_constant else right
    last = weight.type.rank - 1
    if isinstance(layer.op, Take):
        return (left, last, layer.op.axis) if weight is left and layer.op.axis < last else None
    if isinstance(layer.op, Filter):
        return (right, 1, 0) if weight is right else None
    return (left, last, last - 1) if weight is left else (right, last - 1, last)


def _objection(
    weight: Node,
    summed: int,
    channel: int,
    users: _Users,
    roots: Collection[Node],
    pins: Collection[str],
) -> str:
    """What keeps one reader in floats keeps them all, since the floats are stored anyway."""
    if quantized_of(weight):
        return "quantised by the model"
    is_table = any(isinstance(user.op, Take) for user in users[weight])
    is_thin = weight.shape[summed] < (_NARROWEST_TABLE if is_table else _FEWEST_TERMS)
    if is_thin or weight.shape[channel] < _FEWEST_CHANNELS or weight.type.size < _FEWEST_WEIGHTS:
        return "too small to gain"
    kernels = (node for user in users[weight] for node in _with_tail(user, users))
    if any(name in pins for node in (weight, *kernels) for name in node.origins):
        return "pinned"
    if weight in roots or not all(map(_weight_of, users[weight])):
        return "read by another op too"
    return "not trained" if is_formula(weight, summed, channel) else ""


def _with_tail(layer: Node, users: _Users) -> Iterator[Node]:
    """A pin holds for a whole kernel, and there are no kernels yet."""
    yield layer
    while len(readers := set(users[layer])) == 1:
        (user,) = readers
        is_fused = isinstance(user.op, Pointwise | Reshape | Transpose)
        if not is_fused or user.type.size != layer.type.size:
            return
        yield (layer := user)
