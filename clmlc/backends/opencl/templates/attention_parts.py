"""The operands of an attention kernel, and how its items divide the work."""

import math

import numpy as np
from attrs import frozen

from clmlc import expr
from clmlc.backends.cost.needs import Count
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates.base import Config, ceil_div
from clmlc.backends.opencl.templates.traffic import pitch
from clmlc.expr import Expr
from clmlc.graph import Index, Node, Shape
from clmlc.graph.types import broadcast_index, replace_at
from clmlc.ops.attention import Band, key_axis, product_behind, score_product
from clmlc.ops.cast_and_select import Cast
from clmlc.ops.movement import any_index, depends, source_index

_MOST_ROWS = 8
"""Of a tile. So many queries already share each key."""


@frozen
class Factor:
    """The queries or the keys, as an operand of their product."""

    node: Node
    token_axis: int
    depth_axis: int

    def index(self, of_product: Index, depth: Expr) -> Index:
        batch = broadcast_index(of_product[:-2], self.node.shape[:-2])
        return replace_at((*batch, *of_product[-2:]), [self.depth_axis], (depth,))


@frozen
class ScoreProduct:
    node: Node
    queries: Factor
    keys: Factor

    @classmethod
    def of(cls, spec: KernelSpec) -> "ScoreProduct | None":
        """None if another kernel stores it."""
        scores = spec.anchor.args[0]
        product = score_product(scores)
        if product is None or product not in spec.group.nodes:
            return None
        left, right = product.args
        rows = Factor(left, left.type.rank - 2, left.type.rank - 1)
        columns = Factor(right, right.type.rank - 1, right.type.rank - 2)
        return cls(product, *((rows, columns) if key_axis(scores) == -1 else (columns, rows)))

    def is_staggered(self, spec: KernelSpec) -> bool:
        """Rows of keys start in the same bank of a cache, so members start at different depths."""
        return pitch(spec, self.keys.node, self.keys.depth_axis) == 1

    @property
    def depth(self) -> int:
        return self.node.args[0].shape[-1]


@frozen
class Queries:
    """As the rows of matrices. Where they are few, heads that have the same keys share a matrix."""

    batches: Shape
    count: int
    heads: int

    @classmethod
    def of(cls, spec: KernelSpec) -> "Queries":
        *batches, count, _ = spec.anchor.shape
        if not (batches and count < _MOST_ROWS and (product := ScoreProduct.of(spec))):
            return cls(tuple(batches), count, 1)
        sizes = (n for n in range(batches[-1], 1, -1) if batches[-1] % n == 0)
        heads = next((n for n in sizes if _have_the_same_keys(spec, product, n)), 1)
        return cls((*batches[:-1], batches[-1] // heads), count, heads)

    @property
    def rows(self) -> int:
        return self.count * self.heads

    def index(self, batch: Index, row: Expr) -> Index:
        """Of the result, but for its last axis."""
        query, head = expr.unravel(expr.clamp(row, self.rows), (self.count, self.heads))
        return (*batch[:-1], *(last * self.heads + head for last in batch[-1:]), query)


def _have_the_same_keys(spec: KernelSpec, product: ScoreProduct, heads: int) -> bool:
    """And the same values and band, in each run of so many heads."""
    scores, value = spec.anchor.args
    *outer, count, queries, columns = spec.anchor.shape
    shape = (*outer, count // heads, heads, queries, scores.shape[-1], columns, product.depth)
    *batch, run, head, query, key, column, depth = any_index(shape)
    own = (*batch, run * heads + head)
    found = product_behind(scores, (*broadcast_index(own, scores.shape[:-2]), query, key))
    assert found
    reads = [
        (product.keys.node, product.keys.index(found[1], depth)),
        (value, (*broadcast_index(own, value.shape[:-2]), key, column)),
        *(
            (x, broadcast_index(own, x.shape))
            for x in scores.args[1:]
            if isinstance(scores.op, Band)
        ),
    ]
    return not any(depends(_behind_views(spec, *read), head) for read in reads)


def _behind_views(spec: KernelSpec, node: Node, index: Index) -> Index:
    while node in spec.group.nodes and (node.op.is_view or isinstance(node.op, Cast)):
        node, index = node.args[0], source_index(node, index)
    return index


@frozen
class TeamSizes:
    row_tiles: Count
    across: Count
    """The members that have different columns."""
    along: Count
    """The sets of those, which have different keys."""
    column_tiles: Count
    matrices: Count
    """Sets of work-groups, in each part of the keys."""
    scorers: Count
    """The sets of members that score four keys together."""
    block: Count
    """Keys."""
    shared: Count
    """The vectors of local memory for a team's weights. An odd number spreads teams over banks."""

    @classmethod
    def of(cls, spec: KernelSpec, config: Config, queries: Queries) -> "TeamSizes":
        team = config["team"]
        wanted = ceil_div(ceil_div(spec.anchor.shape[-1], 4), config["tile_c"])
        across = np.minimum(2 ** np.ceil(np.log2(wanted)), team)
        widest = np.where(across < team, config["tile_c"], 1)
        column_tiles, scorers = np.ceil(wanted / across), team // config["sharers"]
        sizes = (
            ceil_div(queries.rows, config["tile_x"]),
            across,
            team // across,
            column_tiles,
            math.prod(queries.batches) * column_tiles,
            scorers,
            4 * scorers,
            config["tile_x"] * widest * team + 1,
        )
        return cls(*(size if np.ndim(size) else int(size) for size in sizes))
