"""Reads what a tensor's integers stand for: scales by tensor, by channel or by block."""

import math
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from clmlc.errors import ModelError
from clmlc.frontends.tflite.model import Blocks, Quantization, Tensor, limits_of
from clmlc.frontends.tflite.schema import member, numbers, schema
from clmlc.graph.quantized import grid_of


def with_scales(tensor: Tensor, table: Any, tensors: Sequence[Tensor]) -> Tensor:
    """Bad scales block only the ops that need this tensor. `tensors` are those of its subgraph."""
    if table is None or tensor.problem:
        return tensor
    try:
        if not table.DetailsType():
            return evolve(tensor, quantization=_by_channel(tensor, table))
        return evolve(tensor, blocks=_by_block(tensor, table, tensors))
    except ModelError as error:
        problem = f"The quantised tensor {tensor.name!r} {error}"
        return evolve(tensor, value=None, problem=problem, is_variable=False)


def _by_channel(tensor: Tensor, table: Any) -> Quantization | None:
    scales, shape = numbers(table, "Scale") if "int" in tensor.dtype else (), tensor.shape
    if not any(scales):
        return None
    # Old converters give a bias the axis of its filter.
    axis = table.QuantizedDimension() if len(scales) > 1 and len(shape) > 1 else 0
    if len(scales) > 1 and not (0 <= axis < len(shape) and len(scales) == shape[axis]):
        raise ModelError(f"has {len(scales):,} scales for axis {axis} of the shape {shape}.")
    if bad := [scale for scale in scales if not 0 <= scale < math.inf]:
        raise ModelError(f"has the scale {bad[0]:g}, which is negative or not finite.")
    zero_points = numbers(table, "ZeroPoint") or (0,)
    if len(zero_points) not in (1, len(scales)):
        raise ModelError(f"has {len(zero_points):,} zero points for {len(scales):,} scales.")
    least, greatest = limits_of(tensor.stored_type)
    if bad := [zero for zero in zero_points if not least <= zero <= greatest]:
        raise ModelError(
            f"has the zero point {bad[0]}, but {tensor.stored_type} is from {least} to {greatest}."
        )
    zero_points *= len(scales) // len(zero_points)
    return Quantization(tensor.dtype, (least, greatest), scales, zero_points, axis)


def _by_block(tensor: Tensor, table: Any, tensors: Sequence[Tensor]) -> Blocks:
    if table.DetailsType() != schema.QuantizationDetails.BlockwiseQuantization:
        raise ModelError("is not quantised by tensor, by channel or by block, as it must be.")
    if tensor.value is None or "int" not in tensor.dtype or not min(tensor.shape, default=0):
        raise ModelError("is in blocks, so it must be a constant array of integers.")
    if table.Details() is None:
        raise ModelError("is in blocks, but states no size for them.")
    details, rank = member(table.Details(), "BlockwiseQuantization"), len(tensor.shape)
    # The reader may be older than this field.
    stated = numbers(details, "BlockShape") if hasattr(details, "BlockShape") else ()
    sizes = stated or (*(1,) * (rank - 1), details.BlockSize())
    if len(sizes) != rank or min(sizes) < 1:
        raise ModelError(f"has the shape {tensor.shape}, which has no blocks of {sizes}.")
    grid = grid_of(tensor.shape, sizes)

    def parameter(kind: str, index: int, *dtypes: str) -> Tensor:
        found = tensors[index] if 0 <= index < len(tensors) else None
        if not found or found.value is None or not any(name in found.dtype for name in dtypes):
            wanted = " or ".join(f"{name}s" for name in dtypes)
            raise ModelError(f"has its {kind} in tensor {index}, which is no constant of {wanted}.")
        if not stated and math.prod(found.shape) == math.prod(grid):
            return evolve(found, shape=grid)
        pairs = zip(found.shape, grid, strict=False)
        if not stated or len(found.shape) != rank or any(n not in (1, m) for n, m in pairs):
            raise ModelError(
                f"has the shape {tensor.shape} and blocks of {sizes}, which take {grid} {kind}, "
                f"not {found.shape}."
            )
        return found

    # With only a block size, a writer may leave the zero points unset, which reads as tensor 0.
    has_zeros = details.ZeroPoints() not in ((-1,) if stated else (-1, 0))
    return Blocks(
        sizes,
        parameter("scales", details.Scales(), "float"),
        parameter("zero points", details.ZeroPoints(), "float", "int") if has_zeros else None,
    )
