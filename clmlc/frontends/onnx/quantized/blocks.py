"""Converters for onnxruntime's ops on weights that are packed in blocks."""

import math

import numpy as np
from attrs import evolve

from clmlc.errors import ModelError
from clmlc.frontends.onnx.quantized.grids import (
    Grid,
    blocks_along,
    in_blocks,
    require_finite,
    scale_at,
    zero_at,
)
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.frontends.weight_files import Unpacked, unpack_bits
from clmlc.graph import Node, Shape, constant
from clmlc.graph.quantized import grid_of
from clmlc.graph.type_rules import normalize_axis
from clmlc.ops import gather, movement
from clmlc.ops.cast_and_select import cast
from clmlc.ops.derived import derived, folded
from clmlc.ops.matmul import matmul

_PACKED = "[Weights stay packed](onnx.md#quantised-models)"
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
)  # fmt: skip
_CODEBOOKS = {0: (*_FP4, *(-value for value in _FP4)), 1: _NF4}


def _bits(node: OnnxNode) -> int:
    if (bits := int(node.attribute("bits", 4))) not in (2, 4, 8):
        raise ModelError(f"Its bits must be 2, 4 or 8, not {bits}.")
    return bits


def _unpacked(node: OnnxNode, packed: Node, bits: int, count: int, what: str) -> Node:
    """The first so many values of each row of bytes, whose lowest bits come first."""
    if packed.dtype != "uint8":
        raise ModelError(f"Its packed {what} must be uint8, not {packed.dtype}.")
    if bits < 8:
        known = folded(packed) or constant(node.static(packed, f"Its packed {what}"))
        if known.lazy:
            packed = derived(cast(constant(Unpacked(known.lazy, f"uint{bits}")), "uint8"))
        else:
            packed = constant(unpack_bits(known.value, f"uint{bits}"))
    return movement.slice_axes(packed, {-1: slice(count)})


def _shaped(values: Node, shape: Shape, what: str) -> Node:
    """They may also be flat, or have their last axes joined."""
    fits = values.type.rank == 1 or values.shape[:1] == shape[:1]
    if not fits or values.type.size != math.prod(shape):
        raise ModelError(
            f"Its attributes ask for {what} of the shape {shape}, not {values.shape}. "
            "Check its sizes and block_size."
        )
    return movement.reshape(values, shape)


def _packed_zeros(node: OnnxNode, grid: Shape, bits: int) -> Node:
    """Each row of them is padded to whole bytes."""
    if (zeros := node.optional(3)) is None:
        return constant(2 ** (bits - 1), "uint8")
    rows = _shaped(zeros, (*grid[:-1], -(-grid[-1] * bits // 8)), "zero points")
    return _unpacked(node, rows, bits, grid[-1], "zero points")


def _matrix_shape(node: OnnxNode) -> tuple[int, int]:
    outputs, depth = node.attribute("N"), node.attribute("K")
    if min(outputs, depth) < 1:
        raise ModelError(f"Its N and K must be positive, not {outputs} and {depth}.")
    return outputs, depth


def _named(weights: Node, stored: Node, dtype: str) -> Node:
    """The weights keep the name that they have in the file."""
    return evolve(cast(weights, dtype), name=stored.name)


@converts("com.microsoft.MatMulNBits", remark=_PACKED)
def _matmul_nbits(node: OnnxNode) -> Node:
    node.allow_only(6, "K", "N", "accuracy_level", "bits", "block_size", "weight_prepacked")
    if node.attribute("weight_prepacked", 0):
        raise ModelError("Its weights are laid out for CUDA. Export them without weight_prepacked.")
    # The level is the least accuracy that will do, and floats are enough for each.
    if (level := node.attribute("accuracy_level", 0)) not in range(5):
        raise ModelError(f"Its accuracy_level must be from 0 to 4, not {level}.")
    x, shape, bias = node[0], _matrix_shape(node), node.optional(5)
    if x.shape[-1:] != shape[1:]:
        raise ModelError(f"Its K is {shape[1]}, but its input has the shape {x.shape}.")
    if node[1].type.size:
        x, weights = _nbits_factors(node, x, shape)
        product = matmul(x, _named(movement.transpose(weights), node[1], x.dtype))
    else:
        # Empty weights stand for a projection that is left out.
        product = movement.broadcast_to(constant(0, x.dtype), (*x.shape[:-1], shape[0]))
    return product if bias is None else product + _shaped(bias, shape[:1], "a bias")


def _nbits_factors(node: OnnxNode, x: Node, shape: tuple[int, int]) -> tuple[Node, Node]:
    """The input, and the weights as (N, K)."""
    bits, size = _bits(node), node.attribute("block_size")
    grid = grid_of(shape, blocks := blocks_along(shape, 1, size))
    if size * bits % 8:
        raise ModelError(f"Its block_size of {size} does not fill whole bytes with {bits} bits.")
    stored = _shaped(node[1], (*grid, size * bits // 8), "weights")
    codes = _unpacked(node, movement.flatten(stored, 1), bits, shape[1], "weights")
    scales, zeros = _shaped(scale_at(node, 2), grid, "scales"), node.optional(3)
    if zeros is not None and "float" in zeros.dtype:
        require_finite(node, zeros, "zero point")
        zeros = _shaped(zeros, grid, "zero points")
    else:
        zeros = _packed_zeros(node, grid, bits)
    if node.optional(4) is None:
        return x, Grid(scales, zeros, blocks).real(codes)
    if node[4].shape not in (shape[1:], (grid[1] * size,)):
        raise ModelError(f"Its g_idx must have {shape[1]} values, not the shape {node[4].shape}.")
    groups = node.constant(4)[: shape[1]]
    if groups.min() < 0 or groups.max() >= grid[1]:
        raise ModelError(f"Its g_idx is out of range: it must be from 0 to {grid[1] - 1}.")
    order, places = np.argsort(groups, kind="stable"), np.arange(shape[1])
    if (groups[order] != places // size).any():
        # Groups of unequal sizes form no blocks, so each weight gets its own scale.
        scales, zeros = (
            gather.take(p, constant(groups), 1) if p.shape else p for p in (scales, zeros)
        )
        blocks = (1, 1)
    elif (order != places).any():
        x, codes = (gather.take(y, constant(order, "int32"), -1) for y in (x, codes))
    return x, Grid(scales, zeros, blocks).real(codes)


@converts("com.microsoft.MatMulBnb4", remark="Its weights become floats")
def _matmul_bnb4(node: OnnxNode) -> Node:
    node.allow_only(3, "K", "N", "block_size", "quant_type", "training_mode", "transB")
    shape, kind = _matrix_shape(node), node.attribute("quant_type")
    if not node.attribute("transB", 1):
        raise ModelError("Its transB is 0, as in a backward pass. Export the model for inference.")
    if kind not in _CODEBOOKS:
        raise ModelError(f"Its quant_type must be 0 for FP4 or 1 for NF4, not {kind}.")
    count = math.prod(shape)
    pairs = _unpacked(node, _shaped(node[1], (-(-count // 2), 1), "weights"), 4, 2, "weights")
    # Here the high half of a byte comes first.
    codes = movement.reshape(movement.flip(pairs, [1]), [-1])
    levels = gather.take(constant(_CODEBOOKS[kind], "float32"), cast(codes, "int32"), 0)
    blocks = blocks_along((count,), 0, node.attribute("block_size"))
    scales = _shaped(scale_at(node, 2), grid_of((count,), blocks), "scales")
    flat = Grid(scales, constant(0, "float32"), blocks).real(
        movement.slice_axes(levels, {0: slice(count)})
    )
    weights = movement.transpose(movement.reshape(flat, shape))
    return matmul(node[0], _named(weights, node[1], node[0].dtype))


def gather_axis(node: OnnxNode) -> int:
    return normalize_axis(node.attribute("gather_axis", 0), node[0].type.rank)


@converts("com.microsoft.GatherBlockQuantized", remark=_PACKED)
def _gather_block_quantized(node: OnnxNode) -> Node:
    node.allow_only(4, "bits", "block_size", "gather_axis", "quantize_axis")
    codes, scales, size = node[0], scale_at(node, 2), node.attribute("block_size", 128)
    along = normalize_axis(node.attribute("quantize_axis", 1), codes.type.rank)
    if codes.dtype == "uint8":
        if (bits := _bits(node)) < 8 and along != codes.type.rank - 1:
            raise ModelError("Its values are packed in bytes, so quantize_axis must be the last.")
        codes = _unpacked(node, codes, bits, codes.shape[-1] * 8 // bits, "table")
        blocks = blocks_along(codes.shape, along, size)
        zeros = _packed_zeros(node, grid_of(codes.shape, blocks), bits)
    elif codes.dtype in ("int4", "uint4"):
        blocks, zeros = blocks_along(codes.shape, along, size), zero_at(node, 3, codes.dtype)
    elif codes.dtype.startswith(("float8", "float4")) and node.optional(3) is None:
        # Here a size of 0 is the whole axis, and a scale may serve all of another axis.
        blocks = blocks_along(codes.shape, along, size or codes.shape[along])
        sides = enumerate(zip(blocks, codes.shape, scales.shape, strict=True))
        blocks = tuple(n if count == 1 and a != along else block for a, (block, n, count) in sides)
        zeros = constant(0, "float32")
    else:
        raise ModelError(
            f"Its table is {codes.dtype}. It must be uint8, int4 or uint4, or else a float of 8 or "
            "4 bits with no zero points."
        )
    scales = in_blocks(scales, codes.shape, blocks, "scale")
    table = Grid(scales, in_blocks(zeros, codes.shape, blocks, "zero point"), blocks).real(codes)
    axis = gather_axis(node)
    indices = node.guards.indices(node[1], codes.shape[axis])
    return gather.take(_named(table, node[0], scales.dtype), indices, axis)
