"""Converters for RNN, GRU and LSTM. One product serves all inputs; the steps are unrolled."""

from collections.abc import Callable, Sequence

from attrs import frozen

from clmlc.errors import ModelError, unknown
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.graph import Node, constant, elementwise
from clmlc.ops import gather, movement
from clmlc.ops.cast_and_select import where
from clmlc.ops.gather import reverse_sequences
from clmlc.ops.matmul import matmul

Activation = Callable[[Node], Node]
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
    "softsign": ((), lambda x: x / (1 + elementwise("abs", x))),
    "affine": ((1, 0), lambda x, a, b: x * a + b),
    "scaledtanh": ((1, 1), lambda x, a, b: elementwise("tanh", x * b) * a),
    "hardsigmoid": ((0.2, 0.5), lambda x, *p: elementwise("hard_sigmoid", x, parameters=p)),
    "leakyrelu": ((0.01,), lambda x, *p: elementwise("leaky_relu", x, parameters=p)),
    "elu": ((1,), lambda x, *p: elementwise("elu", x, parameters=p)),
    "thresholdedrelu": ((1,), lambda x, a: where(elementwise("greater", x, a), x, 0)),
}


def _activations(node: OnnxNode, directions: int) -> list[Activation]:
    given = [iter(node.attribute(f"activation_{name}", [])) for name in ("alpha", "beta")]

    def activation(name: str) -> Activation:
        if name not in _ACTIVATIONS:
            raise ModelError(unknown("activation", name, _ACTIVATIONS))
        defaults, function = _ACTIVATIONS[name]
        parameters = [
            next(values, default) for values, default in zip(given, defaults, strict=False)
        ]
        return lambda x: function(x, *parameters)

    names = node.attribute("activations", _DEFAULT_ACTIVATIONS[node.op_type] * directions)
    return [activation(name.decode().lower()) for name in names]


def _parts(x: Node, count: int) -> list[Node]:
    return movement.split(x, [x.shape[-1] // count] * count, -1)


@frozen
class _Cell:
    """One direction of a layer. A step takes the projected input and the state."""

    node: OnnxNode
    weights: Node
    """(hidden, gates * hidden)"""
    bias: Node
    peepholes: Node | None
    activations: Sequence[Activation]

    def _activate(self, number: int, x: Node) -> Node:
        if (bound := self.node.attribute("clip", None)) is not None:
            x = elementwise("clip", x, parameters=(-bound, bound))
        return self.activations[number](x)

    def rnn(self) -> Callable[..., list[Node]]:
        return lambda x, h: [self._activate(0, matmul(h, self.weights) + x + self.bias)]

    def gru(self) -> Callable[..., list[Node]]:
        size = self.weights.shape[0]
        gate_weights, own_weights = movement.split(self.weights, [2 * size, size], -1)
        gate_bias, own_bias = movement.split(self.bias, [2 * size, size], -1)

        def step(x: Node, h: Node) -> list[Node]:
            gate_input, own_input = movement.split(x, [2 * size, size], -1)
            if self.node.attribute("linear_before_reset", 0):
                mixed, own = movement.split(
                    matmul(h, self.weights) + self.bias, [2 * size, size], -1
                )
                update, reset = _parts(self._activate(0, mixed + gate_input), 2)
                own = own * reset
            else:
                gates = self._activate(0, matmul(h, gate_weights) + gate_bias + gate_input)
                update, reset = _parts(gates, 2)
                own = matmul(h * reset, own_weights) + own_bias
            return [(1 - update) * self._activate(1, own + own_input) + update * h]

        return step

    def lstm(self) -> Callable[..., list[Node]]:
        peepholes = _parts(self.peepholes, 3) if self.peepholes else []

        def gate(number: int, total: Node, c: Node) -> Node:
            return self._activate(0, total + peepholes[number] * c if peepholes else total)

        def step(x: Node, h: Node, c: Node) -> list[Node]:
            i, o, f, candidate = _parts(matmul(h, self.weights) + self.bias + x, 4)
            admitted = gate(0, i, c)
            kept = 1 - admitted if self.node.attribute("input_forget", 0) else gate(2, f, c)
            c = kept * c + admitted * self._activate(1, candidate)
            return [gate(1, o, c) * self.activations[2](c), c]

        return step


@converts("RNN", "GRU", "LSTM", remark="[Unrolled](onnx.md#control-flow)")
def _recurrent(node: OnnxNode) -> list[Node]:
    def time_major(x: Node) -> Node:
        return movement.move_axis(x, 1, 0) if node.attribute("layout", 0) else x

    x, lengths, size = time_major(node[0]), node.optional(4), node[2].shape[-1]
    directions = _DIRECTIONS[node.attribute("direction", "forward")]
    (steps, batch, _), activations = x.shape, _activations(node, len(directions))
    node.context.unroll(steps * len(directions) * NODES_PER_STEP)
    if lengths:
        node.guards.between(lengths, 0, steps, "A sequence's length")
    if lengths and (known := node.evaluate(lengths)) is not None and (known == steps).all():
        lengths = None
    zero, per_direction = constant(0, x.dtype), len(_DEFAULT_ACTIVATIONS[node.op_type])

    def given(position: int, *shape: int) -> Node:
        return node.optional(position) or movement.broadcast_to(zero, (len(directions), *shape))

    initial = [
        time_major(node[n]) if node.optional(n) else given(n, batch, size)
        for n in ((5, 6) if node.op_type == "LSTM" else (5,))
    ]
    results = []
    for number, backwards in enumerate(directions):
        own, recurrent = (movement.transpose(movement.pick(node[n], 0, number)) for n in (1, 2))
        own_bias, bias = _parts(movement.pick(given(3, 2 * own.shape[1]), 0, number), 2)
        peepholes = movement.pick(node[7], 0, number) if node.optional(7) else None
        cell = _Cell(node, recurrent, bias, peepholes, activations[number * per_direction :])
        step = {"RNN": cell.rnn, "GRU": cell.gru, "LSTM": cell.lstm}[node.op_type]()
        state = [movement.pick(value, 0, number) for value in initial]
        results.append(_unroll(step, matmul(x, own) + own_bias, state, lengths, backwards))
    history, *final = (movement.stack(parts, -3) for parts in zip(*results, strict=True))
    if node.attribute("layout", 0):
        history = movement.move_axis(history, 2, 0)
    return [history, *map(time_major, final)]


def _unroll(
    step: Callable[..., list[Node]],
    x: Node,
    state: list[Node],
    lengths: Node | None,
    backwards: bool,
) -> list[Node]:
    """The hidden state at every time, then the last state."""

    def in_order(values: Node) -> Node:
        if not backwards:
            return values
        return reverse_sequences(values, lengths, 1, 0) if lengths else movement.flip(values, [0])

    x, history = in_order(x), []
    ends = lengths and movement.unsqueeze(lengths, [1])
    is_live = ends and elementwise("less", gather.iota(x.shape, 0, ends.dtype), ends)
    for time in range(x.shape[0]):
        updated = step(gather.at_step(x, 0, time), *state)
        if is_live:
            live = gather.at_step(is_live, 0, time)
            updated = [where(live, new, old) for new, old in zip(updated, state, strict=True)]
        state = updated
        history.append(state[0])
    hidden = movement.stack(history, 0)
    if not ends or not is_live:
        return [in_order(hidden), *state]
    has_steps = elementwise("greater", ends, 0)
    return [where(is_live, in_order(hidden), 0), *(where(has_steps, s, 0) for s in state)]
