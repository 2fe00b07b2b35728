"""The operands of an attention kernel, and how its items divide the work."""

import numpy as np
from attrs import frozen

from clmlc.backends.cost.needs import Count
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates.base import Config, ceil_div
from clmlc.backends.opencl.templates.traffic import (
    pitch,
)
from clmlc.expr import Expr
from clmlc.graph import Index, Node
from clmlc.graph.types import broadcast_index, replace_at
from clmlc.ops.attention import key_axis, score_product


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
class TeamSizes:
    row_tiles: Count
    across: Count
    """The members that have different columns."""
    parts: Count
    column_tiles: Count
    block: Count
    """Keys."""
    shared: Count
    """The vectors of local memory for a team's weights. An odd number spreads teams over banks."""

    @classmethod
    def of(cls, spec: KernelSpec, config: Config) -> "TeamSizes":
        (rows, columns), team = spec.anchor.shape[-2:], config["team"]
        wanted = ceil_div(ceil_div(columns, 4), config["tile_c"])
        across = np.minimum(2 ** np.ceil(np.log2(wanted)), team)
        widest = np.where(across < team, config["tile_c"], 1)
        sizes = (
            ceil_div(rows, config["tile_x"]),
            across,
            team // across,
            np.ceil(wanted / across),
            4 * team,
            config["tile_x"] * widest * team + 1,
        )
        return cls(*(size if np.ndim(size) else int(size) for size in sizes))
