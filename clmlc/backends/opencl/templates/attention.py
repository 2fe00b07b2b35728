"""Attention with a running softmax: its knobs, and what they ask of a device."""

import itertools

import numpy as np
from attrs import evolve

from clmlc.backends.cost.needs import Count, Needs
from clmlc.backends.opencl.kernel import Kernel
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates import base
from clmlc.backends.opencl.templates.attention_parts import Queries, ScoreProduct, TeamSizes
from clmlc.backends.opencl.templates.attention_writer import AttentionWriter, merge_parts
from clmlc.backends.opencl.templates.base import Choices, Config, Knobs, Template, ceil_div
from clmlc.backends.opencl.templates.sums import registers_for
from clmlc.backends.opencl.templates.traffic import (
    Traffic,
    has_lanes_along,
    reading,
    storing,
    writing,
)
from clmlc.graph import Input, Node, TensorType, post_order
from clmlc.ops.attention import Attention, Band
from clmlc.plan import round_up

_LARGEST_TEAM, _SLICES_A_LINE = 128, 8
_FEW_QUERIES, _MOST_PARTS, _SHORTEST_PART, _MOST_SHARERS = 8, 32, 32, 16
_OPERATIONS_OF_A_WEIGHT, _OPERATIONS_OF_A_TURN = 12, 4


class RunningSoftmax(Template):
    name = "attention"

    def accepts(self, spec: KernelSpec) -> bool:
        return spec.group.anchor is not None and isinstance(spec.anchor.op, Attention)

    def knobs(self, spec: KernelSpec) -> Knobs:
        queries, product = Queries.of(spec), ScoreProduct.of(spec)
        rows, columns, keys = queries.rows, spec.anchor.shape[-1], spec.anchor.args[0].shape[-1]
        threads, widest = spec.target.max_threads, ceil_div(max(keys, columns), 4)
        teams = base.powers_to(min(base.power_above(max(widest, 4)), threads, _LARGEST_TEAM))
        is_short = queries.count <= _FEW_QUERIES
        parts = min(keys // _SHORTEST_PART, _MOST_PARTS) if is_short and spec.has_room_for(2) else 1
        shares = min(product.depth // 4, _MOST_SHARERS) if product and is_short else 1
        return {
            "tile_x": list(range(1, min(rows, 8) + 1)),
            "tile_c": list(range(1, min(ceil_div(columns, 4), 4) + 1)),
            "team": [team for team in teams if team != 2],
            "group_rows": base.powers_to(min(base.power_above(rows), threads)),
            "unroll": [1, 2, 4] if is_short else [1, 2],
            "sharers": base.powers_to(shares),
            "parts": base.powers_to(parts),
        }

    def shortlist(self, spec: KernelSpec) -> list[Choices]:
        knobs, largest = self.knobs(spec), base.largest_usual_group(spec)
        unroll = knobs["unroll"][-1] if spec.target.profile.hardware.unrolled_sums else 1
        triples = itertools.product(knobs["team"], knobs["group_rows"], knobs["sharers"])
        groups = tuple(own for own in triples if own[0] * own[1] <= largest and own[2] <= own[0])
        others = {name: knobs[name] for name in ("tile_x", "tile_c", "parts")}
        tiles = base.each_of({**others, "unroll": [unroll]})
        return [*tiles, (("team", "group_rows", "sharers"), groups)]

    def allows(self, spec: KernelSpec, config: Config) -> Count:
        team, sharers = config["team"], config["sharers"]
        sizes = TeamSizes.of(spec, config, Queries.of(spec))
        fits = _local_bytes(config, sizes) <= spec.target.local_bytes
        fits = fits & ((sharers == 1) | (4 * sharers <= team))
        return fits & (team * config["group_rows"] <= spec.target.max_threads)

    def without_cooperation(self, config: Config) -> Config:
        return {**base.with_small_tile(config), "team": 1, "sharers": 1}

    def place(self, spec: KernelSpec, config: Config) -> KernelSpec:
        spec, parts = super().place(spec, config), config.get("parts", 1)
        if parts == 1:
            return spec
        *rows, columns = spec.anchor.shape
        nodes = tuple(
            Node(Input(), (), TensorType((parts, *rows, n), "float32"), spec.anchor.name + suffix)
            for suffix, n in (("/sums", round_up(columns, 4)), ("/statistics", 2))
        )
        return evolve(spec.with_temporaries(*nodes), own=nodes)

    def needs(self, spec: KernelSpec, config: Config) -> list[Needs]:
        config = {"sharers": 1, "parts": 1, **config}
        queries, product = Queries.of(spec), ScoreProduct.of(spec)
        sizes, parts, sharers = (
            TeamSizes.of(spec, config, queries),
            config["parts"],
            config["sharers"],
        )
        rows, slices, team = config["tile_x"], config["tile_c"], config["team"]
        walked = _keys_walked(spec, rows * config["group_rows"] / queries.heads)
        blocks = ceil_div(walked, sizes.block * parts)
        scored = blocks * ceil_div(product.depth, 4 * sharers) if product else 0
        mixed, is_split = blocks * ceil_div(sizes.across, sharers), sizes.along > 1
        traffic = _outside_the_product(spec, config, sizes, blocks, mixed)
        traffic += _scoring(spec, product, config, scored) if product else Traffic((), 0)
        shares = is_split * ceil_div(rows * slices, sizes.along)
        waits = (scored + mixed) / config["unroll"]
        adding = (sharers > 1) * blocks * rows * sharers
        softmax = blocks * rows * (5 * _OPERATIONS_OF_A_WEIGHT + sizes.scorers + 4 * slices)
        pooling = (blocks + 1) * rows * (1 + sizes.scorers / 4) + is_split * 2 * rows * slices
        barriers = (2 + (sharers > 1)) * blocks + 2 + shares * sizes.along / 8
        main = Needs(
            (team, sizes.row_tiles, parts * sizes.matrices),
            (team, config["group_rows"], 1),
            traffic.accesses,
            multiply_adds=16 * rows * (scored + mixed * slices),
            operations=traffic.operations + softmax + 4 * adding + waits * _OPERATIONS_OF_A_TURN,
            waits=1 + blocks + waits + shares,
            registers=registers_for(rows * (slices + 2), rows + 4, np.maximum(2, slices), False),
            local_bytes=_local_bytes(config, sizes),
            local_accesses=(team > 1) * ((blocks + mixed / 2) * rows + (pooling + adding) / 2),
            barriers=(team > 1) * barriers,
        )
        return [main, _merging(spec)] if spec.own else [main]

    def generate(self, spec: KernelSpec, config: Config) -> list[Kernel]:
        if not spec.own:
            return [AttentionWriter(Kernel(spec), config).write()]
        first = Kernel(spec, "attention_parts", writes_root=False)
        return [AttentionWriter(first, config).write(), merge_parts(Kernel(spec))]


def _merging(spec: KernelSpec) -> Needs:
    sums, statistics = spec.own
    parts, last = sums.shape[0], spec.anchor.type.rank - 1
    traffic = reading(spec, sums, last + 1, parts, [(last + 1, 4)])
    traffic += reading(spec, statistics, None, 2 * parts, [None])
    traffic += writing(spec, last, 1, [(last, 4)])
    items = sums.type.size // parts // 4
    return Needs(
        (items,),
        (base.fixed_group(spec, items),),
        traffic.accesses,
        operations=traffic.operations + parts * _OPERATIONS_OF_A_WEIGHT,
        waits=3 if spec.target.profile.hardware.unrolled_sums else 1 + 2 * parts,
    )


def _local_bytes(config: Config, sizes: TeamSizes) -> Count:
    rows, team = config["tile_x"], config["team"]
    of_team = 16 * (sizes.shared + (config["sharers"] > 1) * rows * team) + 4 * rows * sizes.scorers
    return (team > 1) * config["group_rows"] * of_team


def _keys_walked(spec: KernelSpec, rows: Count) -> Count:
    """By a work-group of so many rows, on average."""
    scores = spec.anchor.args[0]
    queries, keys = scores.shape[-2:]
    if not isinstance(op := scores.op, Band):
        return keys
    if op.before is not None and op.after is not None:
        return np.clip(op.before + op.after + rows, 1, keys)
    is_open = op.before is None and op.after is None
    return keys if is_open else np.minimum(max(keys - queries / 2, keys / 2) + rows / 2, keys)


def _outside_the_product(
    spec: KernelSpec, config: Config, sizes: TeamSizes, blocks: Count, quads: Count
) -> Traffic:
    """The masks, the values and the result."""
    (scores, value), product = spec.anchor.args, ScoreProduct.of(spec)
    key, column, last = (node.type.rank - 1 for node in (scores, value, spec.anchor))
    rows, slices, given = config["tile_x"], config["tile_c"], product.node if product else None
    masks = reading(spec, scores, key, blocks * rows, ((key, 4), (key - 1, rows)), given=given)
    # Where few members have different columns, the next ones are at other keys.
    apart = 4 * np.maximum(_SLICES_A_LINE / sizes.across, 1)
    values = reading(spec, value, column, quads * 4 * slices, ((column, apart), None))
    values = _as_far_as_filled(spec, value, values)
    steps, count = ((last, 4), (last - 1, rows)), rows * slices / sizes.along
    if spec.own:
        return masks + values + storing(spec, spec.own[0], last + 1, count, [(last + 1, 4), None])
    return masks + values + writing(spec, last, count, steps)


def _scoring(spec: KernelSpec, product: ScoreProduct, config: Config, turns: Count) -> Traffic:
    queries, keys, rows = product.queries, product.keys, config["tile_x"]
    is_staggered = product.is_staggered(spec)
    apart = ((queries.depth_axis, 4) if is_staggered else None, (queries.token_axis, rows))
    traffic = reading(spec, queries.node, queries.depth_axis, turns * rows, apart)
    axis = keys.token_axis if has_lanes_along(spec, keys.node, keys.token_axis) else keys.depth_axis
    # Sharers read neighbouring slices of one key.
    apart_in_depth = np.where(config["sharers"] > 1, 4, 8)
    step = (keys.depth_axis, apart_in_depth) if is_staggered else (keys.token_axis, 4)
    of_keys = reading(spec, keys.node, axis, 4 * turns, (step, None))
    return traffic + _as_far_as_filled(spec, keys.node, of_keys)


def _as_far_as_filled(spec: KernelSpec, node: Node, traffic: Traffic) -> Traffic:
    """A cache is read up to a position, and may hold both the keys and the values."""
    scores = spec.anchor.args[0]
    if not isinstance(scores.op, Band) or all(x.is_constant for x in scores.args[1:]):
        return traffic
    views = post_order([node], operands=lambda n: n.args[:1] * (n in spec.group.nodes))
    share = min(view.type.size for view in views) / views[0].type.size
    share *= float(_keys_walked(spec, scores.shape[-2])) / scores.shape[-1]
    return evolve(
        traffic, accesses=tuple(evolve(a, size=int(a.size * share)) for a in traffic.accesses)
    )
