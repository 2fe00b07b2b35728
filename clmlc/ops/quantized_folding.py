"""Keeps a weight quantised through the ops that are folded into it.

A move acts on the codes, and on the grid of blocks; a factor on the scales and offsets alone. Where
an op cuts through blocks, they become smaller first.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from attrs import evolve, frozen

from clmlc.errors import ModelError
from clmlc.graph import Node, Shape, constant, lazy
from clmlc.graph.quantized import CODE_TYPES, Field, grid_of, quantized_of
from clmlc.ops.cast_and_select import Cast, cast
from clmlc.ops.movement import Concatenate, Reshape, Slice, Take, Transpose, reshape
from clmlc.ops.quantization import Dequantize, DequantizeBlocks

_FLOATS = ("float32", "float16")


@frozen
class Form:
    """The arguments of `Quantized`, as expressions of constants."""

    codes: Node
    scales: Node
    zeros: Node
    blocks: Shape
    offsets: Node | None = None
    given_field: Field | None = None

    def is_whole(self, axis: int) -> bool:
        return self.scales.shape[axis] == 1

    def changed(self, codes: Node, blocks: Sequence[int], move: Callable[[Node], Node]) -> "Form":
        scales, zeros = move(self.scales), move(self.zeros)
        offsets = self.offsets and move(self.offsets)
        return Form(codes, scales, zeros, tuple(blocks), offsets, self.given_field)

    def refined(self, axis: int, block: int) -> "Form":
        """No new block may lie in two of the old."""
        if block == self.blocks[axis]:
            return self
        old = constant(np.arange(0, self.codes.shape[axis], block) // self.blocks[axis])
        blocks = (*self.blocks[:axis], block, *self.blocks[axis + 1 :])
        return self.changed(self.codes, blocks, lambda grid: Take(axis)(grid, old))


def form_of(node: Node) -> Form | None:
    if (own := quantized_of(node)) is None:
        return None
    return Form(own.codes, own.scales, own.zeros, own.blocks, own.offsets, own.given_field)


def quantized_form(node: Node) -> Form | None:
    """Of a node whose operands are constants. None if floats are all that is left of it."""
    if node.dtype not in _FLOATS or node.type.size < 2:
        return None
    form = _form(node)
    return form if form and 2 * form.scales.type.size <= node.type.size else None


def _form(node: Node) -> Form | None:
    op, forms = node.op, list(map(form_of, node.args))
    if isinstance(op, Dequantize | DequantizeBlocks):
        return _dequantized(node)
    if isinstance(op, Concatenate):
        known = list(filter(None, forms))
        is_uniform = len(known) == len(forms) and len({form.codes.dtype for form in known}) == 1
        return _joined(known, op) if is_uniform else None
    if op.name == "multiply" and forms[1] and not forms[0]:
        return _scaled(forms[1], node, node.args[0])
    if not (forms and (form := forms[0])):
        return None
    if op.name in ("multiply", "divide"):
        return _scaled(form, node, node.args[1])
    if isinstance(op, Transpose):
        return form.changed(op(form.codes), [form.blocks[axis] for axis in op.axes], op)
    if isinstance(op, Slice):
        return _sliced(form, op)
    if isinstance(op, Take):
        return _taken(form, op, node.args[1])
    if isinstance(op, Reshape):
        return _reshaped(form, op)
    return form if isinstance(op, Cast) else None


def _dequantized(node: Node) -> Form | None:
    codes, scales, zeros = node.args
    for kind, values in (("scale", scales), ("zero point", zeros)):
        if not all(np.isfinite(piece).all() for piece in values.pieces()):
            raise ModelError(
                f"A {kind} of the quantised tensor {node.name or codes.name!r} is not finite. "
                "Quantise the model again, from finite weights."
            )
    if codes.dtype not in CODE_TYPES or codes.shape != node.shape:
        return None
    rank = node.type.rank
    if isinstance(node.op, DequantizeBlocks):
        blocks = tuple(map(min, node.op.blocks, node.shape))
    else:
        varying = np.broadcast_shapes(scales.shape, zeros.shape, (1,) * rank)
        blocks = tuple(extent // count for extent, count in zip(node.shape, varying, strict=True))
    grid = grid_of(node.shape, blocks)
    return Form(codes, _on_grid(scales, grid), _on_grid(zeros, grid), blocks)


def _on_grid(values: Node, grid: Shape) -> Node:
    if values.shape == grid:
        return cast(values, "float32")
    # A view, which takes no memory however many blocks there are.
    spread = np.broadcast_to(values.value.astype(np.float32), grid)
    return constant(lazy.Borrowed(spread) if lazy.is_worth_deferring(spread.size) else spread)


def _scaled(form: Form, node: Node, factor: Node) -> Form | None:
    if form.codes.shape != node.shape or 2 * factor.type.size > node.type.size:
        return None
    for axis, extent in enumerate(factor.shape, node.type.rank - factor.type.rank):
        form = form.refined(axis, 1) if extent > 1 else form
    factor = cast(factor, "float32")
    offsets = form.offsets and node.op(form.offsets, factor)
    return evolve(form, scales=node.op(form.scales, factor), offsets=offsets)


def _sliced(form: Form, op: Slice) -> Form:
    cells, blocks = [], []
    for axis, kept in enumerate(op.ranges):
        if form.is_whole(axis):
            cells.append(range(1))
            blocks.append(len(kept))
            continue
        block = math.gcd(form.blocks[axis], kept.start) if kept.step == 1 else 1
        form = form.refined(axis, block)
        cells.append(kept if block == 1 else range(kept.start // block, -(-kept.stop // block)))
        blocks.append(block)
    return form.changed(op(form.codes), blocks, Slice(tuple(cells)))


def _taken(form: Form, op: Take, indices: Node) -> Form:
    ones = (1,) * indices.type.rank
    if form.is_whole(op.axis):
        own, picks = indices.shape, constant(np.zeros(ones, np.int32))
    else:
        form, own, picks = form.refined(op.axis, 1), ones, indices
    blocks = (*form.blocks[: op.axis], *own, *form.blocks[op.axis + 1 :])
    return form.changed(op(form.codes, indices), blocks, lambda grid: op(grid, picks))


def _joined(forms: list[Form], op: Concatenate) -> Form:
    for axis in range(len(forms[0].blocks)):
        sizes = [form.blocks[axis] for form in forms if not form.is_whole(axis)]
        sizes += (form.codes.shape[axis] for form in forms[: -1 if axis == op.axis else 1])
        is_ragged = axis != op.axis and len(sizes) > 1
        block = math.gcd(*sizes[: len(sizes) - is_ragged])
        forms = [form.refined(axis, block) for form in forms] if block else forms
    parts = zip(*((form.codes, form.scales, form.zeros) for form in forms), strict=True)
    codes, scales, zeros = (op(*nodes) for nodes in parts)
    offsets, fields = None, {form.given_field for form in forms}
    if any(form.offsets for form in forms):
        nought = constant(0, "float32")
        offsets = op(*(form.offsets or _on_grid(nought, form.scales.shape) for form in forms))
    field = fields.pop() if len(fields) == 1 else None
    return Form(codes, scales, zeros, forms[0].blocks, offsets, field)


def _reshaped(form: Form, op: Reshape) -> Form:
    """In each run of axes, a block becomes one range of row-major positions."""
    source, blocks = form.codes.shape, [1] * len(op.shape)
    counts, picks = [], []
    for own, other in lazy.matching_runs(op.shape, source):
        axes = [axis for axis in range(len(source))[other] if source[axis] > 1]
        last = max((axis for axis in axes if not form.is_whole(axis)), default=axes[0])
        for axis in axes[: axes.index(last)]:
            form = form.refined(axis, 1)
        if last != axes[0]:
            form = form.refined(last, math.gcd(form.blocks[last], source[last]))
        length = math.prod(form.blocks[other])
        blocks[own] = _blocks_within(length, op.shape[own])
        counts.append(math.prod(form.scales.shape[other]))
        picks.append(np.arange(0, math.prod(source[other]), math.prod(blocks[own])) // length)

    def move(grid: Node) -> Node:
        grid = reshape(grid, counts)
        for axis, old in enumerate(picks):
            grid = grid if len(old) == counts[axis] else Take(axis)(grid, constant(old))
        return reshape(grid, grid_of(op.shape, tuple(blocks)))

    return form.changed(op(form.codes), blocks, move)


def _blocks_within(length: int, shape: Shape) -> list[int]:
    """The largest that are a range of row-major positions, and whose size divides `length`."""
    blocks = [1] * len(shape)
    for axis in reversed(range(len(shape))):
        is_outermost = math.prod(shape[:axis]) == 1
        blocks[axis] = min(length, shape[axis]) if is_outermost else math.gcd(length, shape[axis])
        if blocks[axis] < shape[axis]:
            break
        length //= shape[axis]
    return blocks
