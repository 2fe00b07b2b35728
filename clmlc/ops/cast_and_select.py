"""Choices, casts and copies, element by element.

Arithmetic and activations are rows of graph/elementwise_formulas.py.
"""

import numpy as np
from attrs import field, frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.expr import Expr, select
from clmlc.graph import Array, Node, Pointwise, TensorType, as_nodes
from clmlc.graph.type_rules import broadcast_shape, check, common_dtype


@frozen
class Where(Pointwise):
    name = "where"

    def infer(self, *types: TensorType) -> TensorType:
        check(self, types[0].dtype == "bool", "the condition must be bool")
        shape = broadcast_shape(self, *(type.shape for type in types))
        return TensorType(shape, common_dtype(self, types[1:]))

    def reference(self, *arrays: Array) -> ArrayLike:
        return np.where(arrays[0], arrays[1], arrays[2])

    def compute(self, *values: Expr) -> Expr:
        return select(*values)


@frozen
class Cast(Pointwise):
    name = "cast"
    dtype: str

    def infer(self, *types: TensorType) -> TensorType:
        return TensorType(types[0].shape, self.dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        return arrays[0].astype(self.dtype)

    def compute(self, *values: Expr) -> Expr:
        return expr.cast(values[0], self.dtype)


@frozen
class BitCast(Pointwise):
    name = "bitcast"
    dtype: str

    def infer(self, *types: TensorType) -> TensorType:
        dtypes = (types[0].dtype, self.dtype)
        same_width = len({np.dtype(dtype).itemsize for dtype in dtypes}) == 1
        check(self, same_width, f"{dtypes[0]} and {dtypes[1]} differ in width")
        check(self, not {"float16", "bool"} & {*dtypes}, "float16 and bool are not supported")
        return TensorType(types[0].shape, self.dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        return arrays[0].view(self.dtype)

    def compute(self, *values: Expr) -> Expr:
        return expr.reinterpret(values[0], self.dtype)


@frozen
class Copy(Pointwise):
    """The same values in another place. Only the compiler makes it.

    `purpose` is `pack` (into blocks of four), `output` or `copy` (into another scope).
    """

    purpose: str = field(repr=False)
    axis: int | None = None
    """The blocked axis of the result; None if it is flat."""

    @property
    def name(self) -> str:
        return self.purpose

    def infer(self, *types: TensorType) -> TensorType:
        return types[0]

    def reference(self, *arrays: Array) -> ArrayLike:
        return arrays[0]

    def compute(self, *values: Expr) -> Expr:
        return values[0]


def where(condition: Node, if_true: Node | ArrayLike, if_false: Node | ArrayLike) -> Node:
    return Where()(condition, *as_nodes(if_true, if_false))


def cast(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else Cast(dtype)(x)
