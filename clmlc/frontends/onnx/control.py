"""Converters for If, Loop and Scan. Plans have no branches, so these are inlined and unrolled."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx

from clmlc.errors import ModelError
from clmlc.frontends.onnx.registry import OnnxNode, Subgraph, Value, as_padded, as_tensor, converts
from clmlc.graph import Node, constant, elementwise
from clmlc.ops import gather, movement
from clmlc.ops.lengths import Padded, choose

Values = Sequence[Value | None]
_REMARK = "[Unrolled](onnx.md#control-flow)"


def _same_types(first: Values, second: Values, has_lengths: bool = False) -> bool:
    def same(a: Value | None, b: Value | None) -> bool:
        if isinstance(a, Node) and isinstance(b, Node) and not has_lengths:
            return a.type == b.type
        is_tensor = isinstance(a, Node | Padded) and isinstance(b, Node | Padded)
        return is_tensor and as_padded(a).rank == as_padded(b).rank

    return all(same(a, b) for a, b in zip(first, second, strict=True))


def _choose(condition: Node, if_true: Values, if_false: Values) -> list[Value]:
    scalar, pairs = movement.reshape(condition, ()), zip(if_true, if_false, strict=True)
    chosen = (choose(scalar, as_padded(a), as_padded(b)) for a, b in pairs)
    return [x if x.lengths else x.data for x in chosen]


@converts(
    "If", remark="[Runs both branches](onnx.md#control-flow) unless the condition is constant"
)
def _if(node: OnnxNode) -> Values:
    def branch(taken: bool) -> Values:
        return node.subgraph(node.attribute("then_branch" if taken else "else_branch"))([])

    if node.evaluate(node[0]) is None:
        with node.guards.only_if(node[0]):
            if_true = branch(True)
        with node.guards.only_if(elementwise("logical_not", node[0])):
            if_false = branch(False)
        if _same_types(if_true, if_false, node.context.measures.scalars(node[0]) is not None):
            return _choose(node[0], if_true, if_false)
    return branch(node.static(node[0], "Its branches differ in shape, so the condition").item())


class _Body:
    """The body of a loop, which counts what it unrolls."""

    def __init__(self, node: OnnxNode) -> None:
        self.graph: onnx.GraphProto = node.attribute("body")
        self._run: Subgraph = node.subgraph(self.graph)
        self._context = node.context
        self._cost = 0

    def __call__(self, inputs: Values, counts: Node | bool = True) -> Values:
        """A turn that does not count cannot fail."""
        before = self._context.unrolled
        self._context.unroll(max(len(self.graph.node), 1))
        with self._context.guards.only_if(counts):
            results = self._run(inputs)
        self._cost = self._context.unrolled - before
        return results

    def expect_turns(self, count: int) -> None:
        """Refuses now if that many more turns like the last would pass the limit."""
        self._context.expect_unrolling(count * self._cost)


def _stacked(parts: Values, axis: int, count: int) -> Node:
    """Without turns, `parts` holds a trial that gives the type."""
    return movement.slice_axes(movement.stack([*map(as_tensor, parts)], axis), {axis: slice(count)})


@converts("Loop", remark=_REMARK)
def _loop(node: OnnxNode) -> Values:
    body, state = _Body(node), node.inputs[2:]
    limit = node.constant(0).item() if node.optional(0) else None
    goes_on = node.optional(1) or constant(True)
    has_history = any(node.proto.output[len(state) :])
    turns: list[Values] = []
    for turn in itertools.count() if limit is None else range(limit):
        known = node.evaluate(goes_on)
        if known is None and (limit is None or has_history):
            node.static(goes_on, "The condition sets its number of turns, so it")
        if known is not None and not known.item():
            break
        counts = goes_on if known is None else True
        condition, *results = body([constant(turn, "int64"), goes_on, *state], counts)
        updated, condition = results[: len(state)], as_tensor(condition)
        if known is None:
            # Every turn runs, and those after the last change nothing.
            if not _same_types(updated, state, node.context.measures.scalars(goes_on) is not None):
                node.static(goes_on, "Its state changes in shape, so the condition")
            updated = [*_choose(goes_on, updated, state)]
            condition = elementwise("logical_and", goes_on, condition)
        may_stop = condition is not goes_on and not condition.is_constant
        if limit is not None and not (may_stop and node.evaluate(condition) is not None):
            stops = condition.is_constant and not condition.value.item()
            body.expect_turns(0 if stops else limit - turn - 1)
        turns.append(results[len(state) :])
        state, goes_on = updated, condition
    if not has_history:
        return state
    samples = turns or [body([constant(0, "int64"), goes_on, *state], False)[1 + len(state) :]]
    return [*state, *(_stacked(parts, 0, len(turns)) for parts in zip(*samples, strict=True))]


@converts("Scan", remark=_REMARK)
def _scan(node: OnnxNode) -> Values:
    if node.opset >= 9:
        return _scan_over(node, node.operands, "scan_input_directions")
    # Opset 8 has a batch axis in front of everything.
    if node.optional(0):
        raise ModelError("Its sequence_lens is not supported. Export it with opset 9 or later.")
    batches = [
        _scan_over(node, [movement.pick(x, 0, batch) for x in node.operands], "directions")
        for batch in range(node[1].shape[0])
    ]
    return [_stacked(parts, 0, len(batches)) for parts in zip(*batches, strict=True)]


def _scan_over(node: OnnxNode, inputs: Sequence[Node], directions: str) -> Values:
    def settings(name: str, count: int) -> list[int]:
        return node.attribute(name, [0] * count)

    body, scanned = _Body(node), node.attribute("num_scan_inputs")
    state: Values = inputs[:-scanned]
    sides = zip(inputs[-scanned:], settings("scan_input_axes", scanned), strict=True)
    sources = [movement.move_axis(x, axis, 0) for x, axis in sides]
    backwards, count = settings(directions, scanned), sources[0].shape[0]
    if any(x.shape[0] != count for x in sources):
        raise ModelError(f"Its inputs differ in length: {[x.shape[0] for x in sources]}.")
    turns = []
    for turn in range(count):
        steps = (count - 1 - turn if back else turn for back in backwards)
        results = body(
            [*state, *(gather.at_step(x, 0, n) for x, n in zip(sources, steps, strict=True))]
        )
        body.expect_turns(count - 1 - turn)
        state = results[: len(state)]
        turns.append(results[len(state) :])
    if not turns:
        zeros = [constant(np.broadcast_to(np.zeros((), x.dtype), x.shape[1:])) for x in sources]
        turns.append(body([*state, *zeros], False)[len(state) :])
    histories = zip(
        zip(*turns, strict=True),
        settings("scan_output_axes", len(turns[0])),
        settings("scan_output_directions", len(turns[0])),
        strict=True,
    )
    return [*state, *(_stacked(p[::-1] if back else p, axis, count) for p, axis, back in histories)]
