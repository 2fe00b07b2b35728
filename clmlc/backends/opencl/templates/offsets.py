"""The offsets of a packed weight, for a product that scales the sums of its blocks."""

import functools
import operator
from collections.abc import Sequence

from clmlc import expr
from clmlc.backends.opencl.templates.tile import Tile
from clmlc.expr import Expr
from clmlc.expr.vectors import vectorize
from clmlc.graph import Index


def add_offsets(tile: Tile, start: Index, slices: Sequence[tuple[Sequence[Expr], int]]) -> None:
    """For slices of one block, from `start` on: the inputs of each row, and how many are real."""
    kernel, weight = tile.kernel, tile.kernel.spec.anchor.args[1]
    if not kernel.spec.packed_weights[weight].offsets:
        return
    totals = []
    for row in range(len(slices[0][0])):
        inputs = (expr.lane(rows[row], lane) for rows, lanes in slices for lane in range(lanes))
        totals.append(vectorize([functools.reduce(operator.add, inputs)] * 4))
    tile.accumulate(totals, 1, lambda _, column: kernel.read_offsets4(weight, (*start, column)))
