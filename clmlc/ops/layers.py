"""Layers that are built from other ops."""

import math
from collections.abc import Sequence

from clmlc.errors import ModelError
from clmlc.graph import Node, elementwise
from clmlc.ops import movement, reduction
from clmlc.ops.cast_and_select import where
from clmlc.ops.normalization import normalize


def group_norm(x: Node, groups: int, epsilon: float) -> Node:
    """On (batch, channels, ...), without scale and bias."""
    if x.type.rank < 2 or groups < 1 or x.shape[1] % groups:
        raise ModelError(f"group_norm: the channels of {x.shape} do not form {groups} groups.")
    rows = movement.reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    return movement.reshape(normalize(rows, [2], epsilon), x.shape)


def log_sum_exp(x: Node, axes: Sequence[int] | None, keepdims: bool = False) -> Node:
    peak = reduction.reduce("max", x, axes, keepdims=True)
    shift = where(elementwise("isinf", peak), 0, peak)
    total = reduction.reduce("sum", elementwise("exp", x - shift), axes, keepdims)
    return elementwise("log", total) + movement.reshape(shift, total.shape)
