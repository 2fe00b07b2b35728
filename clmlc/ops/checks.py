"""What the type rules share."""

from collections.abc import Iterable

import numpy as np

from clmlc.errors import ModelError
from clmlc.graph import Index, Op, Shape, TensorType


def check(op: Op, condition: bool, problem: str) -> None:
    if not condition:
        raise ModelError(f"{op.name}: {problem}.")


def common_dtype(op: Op, types: Iterable[TensorType]) -> str:
    dtypes = sorted({type.dtype for type in types})
    check(op, len(dtypes) == 1, f"the operands mix {' and '.join(dtypes)}; cast them to one dtype")
    return dtypes[0]


def broadcast_shape(op: Op, *shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ModelError(f"{op.name}: the shapes {listed} do not broadcast.") from None
    except RuntimeError as error:
        raise ModelError(f"{op.name}: a tensor has too many axes ({error})") from None


def broadcast_index(index: Index, shape: Shape) -> Index:
    """The index into an operand of `shape`, for an index into the broadcast result."""
    trailing = index[len(index) - len(shape) :]
    return tuple(i * 0 if extent == 1 else i for i, extent in zip(trailing, shape, strict=True))


def replace_at(index: Index, axes: Iterable[int], values: Index) -> Index:
    changed = dict(zip(axes, values, strict=True))
    return tuple(changed.get(axis, coordinate) for axis, coordinate in enumerate(index))


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"Axis {axis} is out of range for a tensor of rank {rank}.")
    return int(axis) % rank
