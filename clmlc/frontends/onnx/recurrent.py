"""Converters for RNN, GRU and LSTM. One product serves all inputs; the steps are unrolled."""

from collections.abc import Callable

from clmlc.errors import ModelError, unknown
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.graph import Node, constant, elementwise
from clmlc.ops import movement
from clmlc.ops.activations import softsign
from clmlc.ops.cast_and_select import where
from clmlc.ops.matmul import matmul
from clmlc.ops.recurrent import Activation, Cell, parts_of, unroll

NODES_PER_STEP = 10
"""What one step in one direction counts against the limit on unrolling."""

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_DEFAULT_ACTIVATIONS = {
    "RNN": [b"Tanh"],
    "GRU": [b"Sigmoid", b"Tanh"],
    "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"],
}
# The defaults of alpha and beta, for the functions that take them, and the function.
_ACTIVATIONS: dict[str, tuple[tuple[float, ...], Callable[..., Node]]] = {
    "relu": ((), lambda x: elementwise("relu", x)),
    "tanh": ((), lambda x: elementwise("tanh", x)),
    "sigmoid": ((), lambda x: elementwise("sigmoid", x)),
    "softplus": ((), lambda x: elementwise("softplus", x)),
    "softsign": ((), softsign),
    "affine": ((1, 0), lambda x, a, b: x * a + b),
    "scaledtanh": ((1, 1), lambda x, a, b: elementwise("tanh", x * b) * a),
    "hardsigmoid": ((0.2, 0.5), lambda x, *p: elementwise("hard_sigmoid", x, parameters=p)),
    "leakyrelu": ((0.01,), lambda x, *p: elementwise("leaky_relu", x, parameters=p)),
    "elu": ((1,), lambda x, *p: elementwise("elu", x, parameters=p)),
    "thresholdedrelu": ((1,), lambda x, a: where(elementwise("greater", x, a), x, 0)),
}


def _activations(node: OnnxNode, kind: str, directions: int) -> list[Activation]:
    given = [iter(node.attribute(f"activation_{name}", [])) for name in ("alpha", "beta")]

    def activation(name: str) -> Activation:
        if name not in _ACTIVATIONS:
            raise ModelError(unknown("activation", name, _ACTIVATIONS))
        defaults, function = _ACTIVATIONS[name]
        parameters = [
            next(values, default) for values, default in zip(given, defaults, strict=False)
        ]
        return lambda x: function(x, *parameters)

    names = node.attribute("activations", _DEFAULT_ACTIVATIONS[kind] * directions)
    return [activation(name.decode().lower()) for name in names]


@converts("RNN", "GRU", "LSTM", remark="[Unrolled](onnx.md#control-flow)")
def _recurrent(node: OnnxNode) -> list[Node]:
    return unrolled(node, node.op_type)


def unrolled(node: OnnxNode, kind: str, rounded: Activation | None = None) -> list[Node]:
    """`rounded` is applied to the hidden state as each step reads it."""

    def time_major(x: Node) -> Node:
        return movement.move_axis(x, 1, 0) if node.attribute("layout", 0) else x

    x, lengths, size = time_major(node[0]), node.optional(4), node[2].shape[-1]
    directions = _DIRECTIONS[node.attribute("direction", "forward")]
    (steps, batch, _), activations = x.shape, _activations(node, kind, len(directions))
    node.context.unroll(steps * len(directions) * NODES_PER_STEP)
    if lengths:
        node.guards.between(lengths, 0, steps, "A sequence's length")
    if lengths and (known := node.evaluate(lengths)) is not None and (known == steps).all():
        lengths = None
    zero, per_direction = constant(0, x.dtype), len(_DEFAULT_ACTIVATIONS[kind])

    def given(position: int, *shape: int) -> Node:
        return node.optional(position) or movement.broadcast_to(zero, (len(directions), *shape))

    initial = [
        time_major(node[n]) if node.optional(n) else given(n, batch, size)
        for n in ((5, 6) if kind == "LSTM" else (5,))
    ]
    options = {name: node.attribute(name, 0) for name in ("linear_before_reset", "input_forget")}
    options["bound"] = node.attribute("clip", None)
    results = []
    for number, backwards in enumerate(directions):
        own, recurrent = (movement.transpose(movement.pick(node[n], 0, number)) for n in (1, 2))
        own_bias, bias = parts_of(movement.pick(given(3, 2 * own.shape[1]), 0, number), 2)
        peepholes = movement.pick(node[7], 0, number) if node.optional(7) else None
        cell = Cell(recurrent, bias, activations[number * per_direction :], peepholes, **options)
        step = {"RNN": cell.rnn, "GRU": cell.gru, "LSTM": cell.lstm}[kind]()
        step = _reading(rounded, step) if rounded else step
        state = [movement.pick(value, 0, number) for value in initial]
        results.append(unroll(step, matmul(x, own) + own_bias, state, lengths, backwards))
    history, *final = (movement.stack(parts, -3) for parts in zip(*results, strict=True))
    if node.attribute("layout", 0):
        history = movement.move_axis(history, 2, 0)
    return [history, *map(time_major, final)]


def _reading(rounded: Activation, step: Callable[..., list[Node]]) -> Callable[..., list[Node]]:
    return lambda x, hidden, *rest: step(x, rounded(hidden), *rest)
