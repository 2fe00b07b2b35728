"""Constant matrices in compressed sparse rows (CSR), and the ops that read them."""

from collections.abc import Callable

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.expr import INDEX, Expr
from clmlc.graph import Array, Index, Kind, Node, Op, Operand, Prologue, TensorType, constant
from clmlc.graph.type_rules import check, common_dtype


@frozen(eq=False)
class Csr:
    """Row `r` has `data[indptr[r]:indptr[r + 1]]`, in the columns that `indices` has there."""

    data: Array
    indices: Array
    indptr: Array
    shape: tuple[int, int]

    @classmethod
    def from_entries(
        cls, rows: Array, columns: Array, data: Array, shape: tuple[int, int]
    ) -> "Csr":
        """Sorts the entries, and adds those in the same place."""
        places, merged = np.unique(rows.astype(np.int64) * shape[1] + columns, return_inverse=True)
        sums = np.bincount(merged, data, len(places)).astype(data.dtype)
        rows, columns = np.divmod(places, max(shape[1], 1))
        starts = np.searchsorted(rows, np.arange(shape[0] + 1))
        return cls(sums, columns.astype(np.int32), starts.astype(np.int32), shape)

    @classmethod
    def from_dense(cls, matrix: Array) -> "Csr":
        rows, columns = np.nonzero(matrix)
        return cls.from_entries(
            rows, columns, matrix[rows, columns], (len(matrix), matrix.shape[1])
        )

    @property
    def rows(self) -> Array:
        """The row of each entry."""
        return np.repeat(np.arange(self.shape[0]), np.diff(self.indptr))

    def operands(self) -> list[Node]:
        # A spare entry, since a kernel cannot take an empty buffer.
        data, indices = (np.pad(part, (0, 1)) for part in (self.data, self.indices))
        return [constant(data), constant(indices), constant(self.indptr)]


def _sum_over_row(row: Expr, csr: tuple[Operand, ...], term: Callable[[Expr, Expr], Expr]) -> Expr:
    """The sum of `term(column, value)` over the entries of a row."""
    data, indices, indptr = csr
    start, end = (expr.clamp(expr.cast(indptr[row + n,], INDEX), data.size) for n in (0, 1))

    def entry(turn: Expr) -> Expr:
        column = expr.clamp(expr.cast(indices[start + turn,], INDEX), 2**30)
        return term(column, data[start + turn,])

    return expr.reduce_first("sum", "entry", expr.maximum(end - start, 0), entry)


@frozen
class SparseDense(Op):
    """`data @ matrix.T`. After the data come the three arrays of a matrix of this shape."""

    name = "sparse_dense"
    kind = Kind.ANCHOR
    prologue = Prologue.VIEWS
    shape: tuple[int, int]

    def infer(self, *types: TensorType) -> TensorType:
        data = types[0]
        fits = data.rank >= 2 and data.shape[-1] == self.shape[1]
        check(
            self, fits, f"rows of {self.shape[1]} cannot be multiplied with those of {data.shape}"
        )
        return TensorType((*data.shape[:-1], self.shape[0]), common_dtype(self, types[:2]))

    def reference(self, *arrays: Array) -> ArrayLike:
        data, values, indices, indptr = arrays
        rows = map(slice, indptr, indptr[1:])
        return np.stack([data[..., indices[row]] @ values[row] for row in rows], -1)

    def lower(self, index: Index, *operands: Operand) -> Expr:
        data = operands[0]
        return _sum_over_row(index[-1], operands[1:], lambda k, value: data[*index[:-1], k] * value)


@frozen
class SparseToDense(Op):
    """Constant folding computes it, unless the result is large."""

    name = "sparse_to_dense"
    kind = Kind.ANCHOR
    shape: tuple[int, int]

    def infer(self, *types: TensorType) -> TensorType:
        return TensorType(self.shape, types[0].dtype)

    def reference(self, *arrays: Array) -> ArrayLike:
        values, indices, indptr = arrays
        dense = np.zeros(self.shape, values.dtype)
        dense[Csr(values, indices, indptr, self.shape).rows, indices[:-1]] = values[:-1]
        return dense

    def lower(self, index: Index, *operands: Operand) -> Expr:
        row, column = index
        return _sum_over_row(
            row, operands, lambda k, value: expr.select(k.equals(column), value, 0)
        )
