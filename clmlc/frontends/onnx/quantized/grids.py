"""Reads and checks the scales and zero points of a tensor, and applies them."""

from collections.abc import Iterator

import numpy as np
from attrs import evolve, frozen

from clmlc.errors import ModelError
from clmlc.frontends.onnx.registry import OnnxNode
from clmlc.frontends.onnx.stand_ins import NARROW_INTEGERS, stand_in
from clmlc.graph import Array, Node, Shape, constant, elementwise
from clmlc.graph.quantized import CODE_TYPES, grid_of
from clmlc.graph.type_rules import normalize_axis
from clmlc.ops import movement
from clmlc.ops.cast_and_select import cast
from clmlc.ops.derived import folded
from clmlc.ops.quantization import dequantize, dequantize_blocks, quantize
from clmlc.ops.statics import Statics

_AGAIN = "Quantise the model again."


@frozen
class Grid:
    """A scale and a zero point, which broadcast, or else are one for each block."""

    scale: Node
    zero: Node
    blocks: Shape | None = None

    def real(self, x: Node) -> Node:
        """In float32."""
        scale, zero = cast(self.scale, "float32"), self.zero
        if _is_look_up(x):
            # As floats the table is a packed weight. As integers it would take a byte for each.
            table, indices = x.args
            if self.blocks is None and all(p.is_literal for p in (self.scale, zero)):
                return x.op(evolve(self.real(table), name=table.name), indices)
            codes = dequantize(table, constant(1, "float32"), constant(0, x.dtype))
            x, zero = x.op(evolve(codes, name=table.name), indices), cast(zero, "float32")
        if self.blocks is None:
            return dequantize(x, scale, zero)
        return dequantize_blocks(x, scale, zero, self.blocks)

    def steps(self, x: Node) -> Node:
        """In the zero point's dtype."""
        if self.blocks is not None:
            return self._steps_in_blocks(x, self.blocks)
        if (dtype := self.zero.dtype) not in NARROW_INTEGERS:
            return quantize(x, self.scale, self.zero)
        low, high = NARROW_INTEGERS[dtype]
        steps = quantize(x, self.scale, cast(self.zero, stand_in(dtype)))
        return cast(elementwise("minimum", elementwise("maximum", steps, low), high), dtype)

    def _steps_in_blocks(self, x: Node, blocks: Shape) -> Node:
        """Each block gets an axis of its own, so that no scale is repeated."""
        axis = int(np.argmax(blocks))
        extent, block = x.shape[axis], blocks[axis]
        whole = movement.pad_axis(x, axis, (0, -extent % block))
        apart = movement.reshape(whole, (*x.shape[:axis], -1, block, *x.shape[axis + 1 :]))
        scale, zero = (
            movement.unsqueeze(p, [axis + 1]) if p.shape else p for p in (self.scale, self.zero)
        )
        steps = movement.reshape(Grid(scale, zero).steps(apart), whole.shape)
        return movement.slice_axes(steps, {axis: slice(extent)})


def _is_look_up(x: Node) -> bool:
    """Whether it is rows that the data picks from a constant table of codes."""
    if not isinstance(x.op, movement.Take) or stand_in(x.dtype) not in CODE_TYPES:
        return False
    table, indices = x.args
    return table.is_constant and table.type.rank > 1 and not Statics().is_static(indices)


def scale_at(node: OnnxNode, position: int, divides: bool = False) -> Node:
    """Weights may have a scale of either sign, or of zero. What divides data may not."""
    scale = node[position]
    if "float" not in scale.dtype:
        raise ModelError(f"Its scale must be a float, not {scale.dtype}.")
    require_finite(node, scale, "scale")
    if divides and any((piece <= 0).any() for piece in _known_pieces(node, scale)):
        raise ModelError(f"It divides by a scale that is zero or negative. {_AGAIN}")
    return scale


def zero_at(node: OnnxNode, position: int, dtype: str) -> Node:
    """For values of this dtype."""
    zero = node.optional(position) or constant(np.zeros((), dtype))
    if zero.dtype != dtype:
        raise ModelError(f"Its zero point is {zero.dtype}, but the quantised values are {dtype}.")
    return zero


def require_finite(node: OnnxNode, values: Node, what: str) -> None:
    if not all(np.isfinite(piece).all() for piece in _known_pieces(node, values)):
        raise ModelError(f"It has a {what} that is NaN or infinite. {_AGAIN}")


def _known_pieces(node: OnnxNode, values: Node) -> Iterator[Array]:
    known = folded(values) if node.context.is_static(values) and values.type.size else None
    return known.pieces() if known else iter(())


def along(values: Node, x: Node, axis: int | None, what: str) -> Node:
    """One value, or one for each position on the axis, shaped to broadcast against `x`."""
    if values.type.size == 1:
        return movement.reshape(values, ())
    if axis is None:
        raise ModelError(f"It takes one {what}, not a tensor of the shape {values.shape}.")
    axis = normalize_axis(axis, x.type.rank)
    if values.shape != (x.shape[axis],):
        raise ModelError(
            f"Axis {axis} of {x.shape} takes one {what} or {x.shape[axis]}, "
            f"not a tensor of the shape {values.shape}."
        )
    return movement.reshape(values, (x.shape[axis], *(1,) * (x.type.rank - axis - 1)))


def of_matrices(values: Node, x: Node, axis: int, what: str) -> Node:
    """The same for the rows (-2) or columns (-1) of a product's factor, which may be a batch."""
    if values.type.size == 1 or values.type.rank < 2:
        return along(values, x, axis if x.type.rank > 1 else None, what)
    wanted = list(x.shape)
    wanted[-3 - axis if x.type.rank > 1 else 0] = 1
    pairs = zip(values.shape[::-1], wanted[::-1], strict=False)
    if values.type.rank > x.type.rank or any(given not in (1, n) for given, n in pairs):
        raise ModelError(f"Its {what}s of the shape {values.shape} do not fit {tuple(wanted)}.")
    return values


def in_blocks(values: Node, shape: Shape, blocks: Shape, what: str) -> Node:
    """One value, or one for each block."""
    if values.shape == (grid := grid_of(shape, blocks)):
        return values
    if values.type.size == 1:
        return movement.reshape(values, ())
    raise ModelError(
        f"A tensor of the shape {shape} in blocks of {max(blocks)} takes {what}s of the shape "
        f"{grid}, not {values.shape}."
    )


def blocks_along(shape: Shape, axis: int, size: int) -> Shape:
    if not isinstance(size, int) or size < 1:
        raise ModelError(f"Its block_size must be a positive integer, not {size!r}.")
    axis = normalize_axis(axis, len(shape))
    return tuple(min(size, max(n, 1)) if other == axis else 1 for other, n in enumerate(shape))


def grid_for(x: Node, scale: Node, zero: Node, axis: int | None = None, block: int = 0) -> Grid:
    """Of the whole tensor, of each position on an axis, or of blocks along it."""
    if not block or axis is None:
        return Grid(along(scale, x, axis, "scale"), along(zero, x, axis, "zero point"))
    blocks = blocks_along(x.shape, axis, block)
    scale = in_blocks(scale, x.shape, blocks, "scale")
    return Grid(scale, in_blocks(zero, x.shape, blocks, "zero point"), blocks)


def real(node: OnnxNode, x: int, scale: int, zero: int, axis: int | None = None) -> Node:
    """A quantised input in float32. The arguments are places among the inputs."""
    pair = scale_at(node, scale), zero_at(node, zero, node[x].dtype)
    return grid_for(node[x], *pair, axis).real(node[x])


def real_matrices(node: OnnxNode, x: int, scale: int, zero: int, axis: int) -> Node:
    return Grid(
        of_matrices(scale_at(node, scale), node[x], axis, "scale"),
        of_matrices(zero_at(node, zero, node[x].dtype), node[x], axis, "zero point"),
    ).real(node[x])


def requantized(node: OnnxNode, result: Node, position: int, dtype: str) -> Node:
    """By the scale at this input, and the zero point after it. `dtype` is for want of one."""
    zero = node.optional(position + 1) or constant(np.zeros((), dtype))
    return grid_for(result, scale_at(node, position, divides=True), zero, 1).steps(result)
