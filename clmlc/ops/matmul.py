"""The matrix product."""

from attrs import frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.expr import Expr
from clmlc.graph import Array, Index, Kind, Node, Op, Operand, Prologue, TensorType
from clmlc.graph.type_rules import broadcast_shape, check, common_dtype
from clmlc.graph.types import broadcast_index
from clmlc.ops.movement import squeeze, unsqueeze


@frozen
class MatMul(Op):
    """(..., M, K) by (..., K, N), broadcasting the leading axes. Transposes fuse into its reads."""

    name = "matmul"
    kind = Kind.ANCHOR
    prologue = Prologue.VIEWS

    def infer(self, *types: TensorType) -> TensorType:
        left, right = types
        fits = min(left.rank, right.rank) >= 2 and left.shape[-1] == right.shape[-2]
        check(self, fits, f"{left.shape} cannot be multiplied by {right.shape}")
        check(self, left.dtype != "bool", "cast bool to a number")
        batch = broadcast_shape(self, left.shape[:-2], right.shape[:-2])
        return TensorType((*batch, left.shape[-2], right.shape[-1]), common_dtype(self, types))

    def reference(self, *arrays: Array) -> ArrayLike:
        return arrays[0] @ arrays[1]

    def lower(self, index: Index, *operands: Operand) -> Expr:
        left, right = operands
        left_batch, right_batch = (broadcast_index(index[:-2], x.shape[:-2]) for x in operands)

        def product(k: Index) -> Expr:
            return left[*left_batch, index[-2], k[0]] * right[*right_batch, k[0], index[-1]]

        return expr.reduce("sum", "k", left.shape[-1:], product)


def matmul(left: Node, right: Node) -> Node:
    """As in NumPy, either side may be a vector."""
    if left.type.rank == 1:
        product = matmul(unsqueeze(left, [0]), right)
        return squeeze(product, [-1 if right.type.rank == 1 else -2])
    if right.type.rank == 1:
        return squeeze(matmul(left, unsqueeze(right, [1])), [-1])
    return MatMul()(left, right)
