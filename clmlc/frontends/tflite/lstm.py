"""Converters for the fused LSTM ops. A step has one product for all of its gates."""

from collections.abc import Callable

from clmlc.errors import ModelError
from clmlc.frontends.tflite.model import Quantization
from clmlc.frontends.tflite.quantization import snap, to_real, to_stored
from clmlc.frontends.tflite.recurrent import (
    Layer,
    activated,
    both_ways,
    counted,
    grid_of,
    has,
    matrix,
    run,
)
from clmlc.frontends.tflite.registry import TfliteNode, converts
from clmlc.graph import Node, elementwise
from clmlc.ops import movement
from clmlc.ops.matmul import matmul
from clmlc.ops.normalization import normalize

_INPUT, _FORGET, _CELL, _OUTPUT = range(4)
# Places among an op's inputs. Most start a run with one place for each gate.
_WEIGHTS, _RECURRENT, _BIASES, _PROJECTION, _PROJECTION_BIAS = 1, 5, 12, 16, 17
_PEEPHOLES = {_INPUT: 9, _FORGET: 10, _OUTPUT: 11}
_STATE, _NORMS = 18, 20
_BACKWARD_OFFSET, _BIDIRECTIONAL_STATE, _AUXILIARY, _AUXILIARY_WEIGHTS = 17, 35, 39, 40
_NORM_EPSILON = 1e-8
_INTERMEDIATES = 5
_INTEGER_GATE_LIMIT = 8
_NORM_BIAS_STEP = 2**-10
_Totals = dict[int, Node]
"""By gate, before its activation."""


class _Cell:
    """One direction in float. Its weights lie `offset` places later than those of a lone one."""

    def __init__(self, node: TfliteNode, state: int, offset: int = 0) -> None:
        self._node, self._state, self._offset = node, state, offset
        # Without weights of its own, the input gate admits what the forget gate drops.
        self._gates = range(_INPUT if has(node, offset + _WEIGHTS) else _FORGET, _OUTPUT + 1)
        self._has_norms = state == _STATE and has(node, _NORMS + _FORGET)
        self._projects = has(node, offset + _PROJECTION)

    def layer(self, x: Node, auxiliary_weights: int | None = None) -> Layer:
        node, offset, gates = self._node, self._offset, self._gates
        inputs = matmul(x, matrix(node, [offset + _WEIGHTS + gate for gate in gates]))
        if auxiliary_weights and has(node, auxiliary_weights + _FORGET):
            inputs += matmul(node[_AUXILIARY], matrix(node, [auxiliary_weights + g for g in gates]))
        if not self._has_norms:
            inputs += movement.concatenate([self._bias(gate) for gate in gates], 0)
        cells, (width, mix) = inputs.shape[-1] // len(gates), self._recurrence()
        # A peephole shows the output gate the new cell, so that gate has to wait for it.
        waits = has(node, offset + _PEEPHOLES[_OUTPUT])
        early, project = self._finisher(gates[:-1] if waits else gates), self._projection()
        late = self._finisher(gates[-1:])

        def step(now: Node, hidden: Node, cell: Node) -> list[Node]:
            parts = movement.split(mix(hidden) + now, [cells] * len(gates), -1)
            totals = dict(zip(gates, parts, strict=True))
            totals |= early(totals, cell)
            kept = elementwise("sigmoid", totals[_FORGET])
            admitted = elementwise("sigmoid", totals[_INPUT]) if _INPUT in gates else 1 - kept
            cell = self._stored_cell(kept * cell + admitted * self._activated(totals[_CELL]))
            shown = elementwise("sigmoid", (late(totals, cell) if waits else totals)[_OUTPUT])
            return [project(shown * self._activated(cell)), cell]

        return Layer(self._saturated(inputs), {self._state: width, self._state + 1: cells}, step)

    def _finisher(self, gates: range) -> Callable[[_Totals, Node], _Totals]:
        """What adds the peepholes' view of a cell to these gates, and normalises them together."""
        node, places = self._node, {gate: self._offset + n for gate, n in _PEEPHOLES.items()}
        peepholes = {gate: node.weights(n) for gate, n in places.items() if has(node, n)}

        def peeping(totals: _Totals, cell: Node) -> _Totals:
            return {
                g: totals[g] + peepholes[g] * cell if g in peepholes else totals[g] for g in gates
            }

        if not self._has_norms:
            return peeping
        scale = movement.stack([node[_NORMS + gate] for gate in gates], 0)
        bias = movement.stack([self._bias(gate) for gate in gates], 0)

        def normalised(totals: _Totals, cell: Node) -> _Totals:
            rows = movement.stack([*peeping(totals, cell).values()], 1)
            rows = normalize(rows, [2], _NORM_EPSILON) * scale + bias
            return {gate: movement.pick(rows, 1, row) for row, gate in enumerate(gates)}

        return normalised

    def _recurrence(self) -> tuple[int, Callable[[Node], Node]]:
        """The width of the output, and what the last output adds to the gates."""
        places = [self._offset + _RECURRENT + gate for gate in self._gates]
        ranks = {self._node[place].type.rank for place in places}
        if len(ranks) > 1:
            raise ModelError("Its recurrent weights must be all diagonal, or all full.")
        weights, width = matrix(self._node, places), self._node[places[0]].shape[-1]
        if ranks == {1}:
            return width, lambda hidden: movement.tile(hidden, (1, len(places))) * weights
        return width, lambda hidden: matmul(hidden, weights)

    def _projection(self) -> Callable[[Node], Node]:
        if not self._projects:
            return lambda x: x
        node, place = self._node, self._offset + _PROJECTION_BIAS
        weights, limit = matrix(node, [self._offset + _PROJECTION]), node.option("ProjClip")
        if not has(node, place):
            return lambda x: _clipped(matmul(x, weights), limit)
        return lambda x: _clipped(matmul(x, weights) + node[place], limit)

    def _bias(self, gate: int) -> Node:
        return self._node[self._offset + _BIASES + gate]

    def _saturated(self, inputs: Node) -> Node:
        return inputs

    def _activated(self, x: Node) -> Node:
        return activated(self._node, x)

    def _stored_cell(self, cell: Node) -> Node:
        return _clipped(cell, self._node.option("CellClip"))


class _IntegerCell(_Cell):
    """With int8 data and an int16 cell. Its state stays on the grids of LiteRT's fixed point."""

    def __init__(self, node: TfliteNode) -> None:
        super().__init__(node, _STATE)
        intermediates = node.operator.intermediates
        types = [grid_of(node, position).dtype for position in (0, _STATE, _STATE + 1)]
        hidden = intermediates[-1].quantization if len(intermediates) == _INTERMEDIATES else None
        if types != ["int8", "int8", "int16"] or hidden is None:
            raise ModelError(
                "A quantised LSTM must have int8 data, an int16 cell and five intermediate "
                "tensors. Convert it with the default int8 scheme, or in float."
            )
        self._hidden, self._output = hidden, grid_of(node, _STATE)

    def _projection(self) -> Callable[[Node], Node]:
        node, hidden, output = self._node, self._hidden, self._output
        if not self._projects:
            return lambda x: _reread(x, hidden, output)
        weights, scales = matrix(node, [_PROJECTION]), grid_of(node, _PROJECTION).scales
        has_bias = has(node, _PROJECTION_BIAS)
        bias = counted(node, _PROJECTION_BIAS, *scales, *hidden.scales) if has_bias else 0
        # LiteRT clips the stored integers, whatever their zero point.
        (scale,), (zero,), limit = output.scales, output.zero_points, node.option("ProjClip")
        steps = int(min(limit / scale, output.limits[1])) if limit > 0 else 0
        ends = ((-steps - zero) * scale, (steps - zero) * scale)

        def project(x: Node) -> Node:
            y = snap(matmul(snap(x, hidden, False), weights) + bias, output, False)
            return elementwise("clip", y, parameters=ends) if steps else y

        return project

    def _bias(self, gate: int) -> Node:
        node = self._node
        if self._has_norms:
            scales = (*grid_of(node, _NORMS + gate).scales, _NORM_BIAS_STEP)
        else:
            scales = (*grid_of(node, _WEIGHTS + gate).scales, *grid_of(node, 0).scales)
        return counted(node, _BIASES + gate, *scales)

    def _saturated(self, inputs: Node) -> Node:
        """LiteRT holds them in an int16 before it adds the recurrent product."""
        return inputs if self._has_norms else _clipped(inputs, _INTEGER_GATE_LIMIT)

    def _activated(self, x: Node) -> Node:
        return elementwise("tanh", x)

    def _stored_cell(self, cell: Node) -> Node:
        return snap(super()._stored_cell(cell), grid_of(self._node, _STATE + 1), False)


def _clipped(x: Node, limit: float) -> Node:
    return elementwise("clip", x, parameters=(-limit, limit)) if limit > 0 else x


def _reread(real: Node, written: Quantization, read: Quantization | None) -> Node:
    """LiteRT copies the integers from one tensor to another, even if their scales differ."""
    return (
        snap(real, written, False) if read == written else to_real(to_stored(real, written), read)
    )


@converts("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", activates=True)
def _lstm(node: TfliteNode) -> Node | list[Node]:
    if node.option("KernelType"):
        return _basic_lstm(node)
    if not node.grid(0):
        return run(node, _Cell(node, _STATE).layer(node[0]))
    outputs = run(node, _IntegerCell(node).layer(node[0]))
    return _reread(outputs, grid_of(node, _STATE), node.operator.outputs[0].quantization)


@converts("BIDIRECTIONAL_SEQUENCE_LSTM", activates=True)
def _bidirectional_lstm(node: TfliteNode) -> list[Node]:
    if node.grid(0):
        raise ModelError("Its input must be float, as in LiteRT.")

    def layer(backwards: bool, x: Node) -> Layer:
        cell = _Cell(node, _BIDIRECTIONAL_STATE + 2 * backwards, _BACKWARD_OFFSET * backwards)
        return cell.layer(x, _AUXILIARY_WEIGHTS + 4 * backwards)

    return both_ways(node, _AUXILIARY, _AUXILIARY_WEIGHTS + _FORGET, layer)


def _basic_lstm(node: TfliteNode) -> list[Node]:
    """One matrix for the input and the last output. Its scratch tensors are results too."""
    if node.grid(0):
        raise ModelError("The basic kernel is supported only in float.")
    joined = movement.concatenate([node[0], node[1]], -1)
    totals = matmul(joined, matrix(node, [2])) + node[3]
    admit, candidate, keep, show = movement.split(totals, [node[4].shape[-1]] * 4, -1)
    admitted, kept, shown = (elementwise("sigmoid", gate) for gate in (admit, keep, show))
    cell = kept * node[4] + admitted * elementwise("tanh", candidate)
    output = shown * elementwise("tanh", cell)
    for position, value in ((1, output), (4, cell)):
        if (tensor := node.operator.inputs[position]) and tensor.is_variable:
            node.keep(position, value)
    return [output, cell, joined, totals]
