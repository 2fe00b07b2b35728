"""Attention in one kernel: its knobs, and what they ask of a device."""

import itertools
import math

import numpy as np

from clmlc.backends.cost.needs import Count, Needs
from clmlc.backends.opencl.kernel import Kernel
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates import base
from clmlc.backends.opencl.templates.attention_parts import ScoreProduct, TeamSizes
from clmlc.backends.opencl.templates.attention_writer import AttentionWriter
from clmlc.backends.opencl.templates.base import Choices, Config, Knobs, Template, ceil_div
from clmlc.backends.opencl.templates.sums import registers_for
from clmlc.backends.opencl.templates.traffic import (
    Traffic,
    has_lanes_along,
    reading,
    writing,
)
from clmlc.ops.attention import Attention, Band

_LARGEST_TEAM, _SLICES_A_LINE = 128, 8
_OPERATIONS_OF_A_WEIGHT, _OPERATIONS_OF_A_TURN = 12, 4


class RunningSoftmax(Template):
    name = "attention"

    def accepts(self, spec: KernelSpec) -> bool:
        return spec.group.anchor is not None and isinstance(spec.anchor.op, Attention)

    def knobs(self, spec: KernelSpec) -> Knobs:
        (rows, columns), keys = spec.anchor.shape[-2:], spec.anchor.args[0].shape[-1]
        threads, widest = spec.target.max_threads, ceil_div(max(keys, columns), 4)
        teams = base.powers_to(min(base.power_above(max(widest, 4)), threads, _LARGEST_TEAM))
        return {
            "tile_x": list(range(1, min(rows, 8) + 1)),
            "tile_c": list(range(1, min(ceil_div(columns, 4), 4) + 1)),
            "team": [team for team in teams if team != 2],
            "group_rows": base.powers_to(min(base.power_above(rows), threads)),
            "unroll": [1, 2],
        }

    def shortlist(self, spec: KernelSpec) -> list[Choices]:
        knobs, largest = self.knobs(spec), base.largest_usual_group(spec)
        unroll = 2 if spec.target.profile.hardware.unrolled_sums else 1
        pairs = itertools.product(knobs["team"], knobs["group_rows"])
        groups = tuple(pair for pair in pairs if math.prod(pair) <= largest)
        tiles = {"tile_x": knobs["tile_x"], "tile_c": knobs["tile_c"], "unroll": [unroll]}
        return [*base.each_of(tiles), (("team", "group_rows"), groups)]

    def allows(self, spec: KernelSpec, config: Config) -> Count:
        fits = _local_bytes(spec, config) <= spec.target.local_bytes
        return fits & (config["team"] * config["group_rows"] <= spec.target.max_threads)

    def without_cooperation(self, config: Config) -> Config:
        return {**base.with_small_tile(config), "team": 1}

    def needs(self, spec: KernelSpec, config: Config) -> list[Needs]:
        sizes, product = TeamSizes.of(spec, config), ScoreProduct.of(spec)
        rows, slices, team = config["tile_x"], config["tile_c"], config["team"]
        blocks = ceil_div(_keys_walked(spec, rows * config["group_rows"]), sizes.block)
        scored = blocks * ceil_div(product.depth, 4) if product else 0
        mixed, is_split = blocks * sizes.across, sizes.parts > 1
        traffic = _outside_the_product(spec, config, blocks, product)
        traffic += _scoring(spec, product, config, scored) if product else Traffic((), 0)
        shares = is_split * ceil_div(rows * slices, sizes.parts)
        waits = (scored + mixed) / config["unroll"]
        softmax = blocks * rows * (5 * _OPERATIONS_OF_A_WEIGHT + team + 4 * slices)
        pooling = (blocks + 1) * rows * (1 + team / 4) + is_split * 2 * rows * slices
        return [
            Needs(
                (team, sizes.row_tiles, math.prod(spec.anchor.shape[:-2]) * sizes.column_tiles),
                (team, config["group_rows"], 1),
                traffic.accesses,
                multiply_adds=16 * rows * (scored + mixed * slices),
                operations=traffic.operations + softmax + waits * _OPERATIONS_OF_A_TURN,
                waits=1 + blocks + waits + shares,
                registers=registers_for(
                    rows * (slices + 2), rows + 4, np.maximum(2, slices), False
                ),
                local_bytes=_local_bytes(spec, config),
                local_accesses=(team > 1) * ((blocks + mixed / 2) * rows + pooling / 2),
                barriers=(team > 1) * (2 * blocks + 2 + shares * sizes.parts / 8),
            )
        ]

    def generate(self, spec: KernelSpec, config: Config) -> list[Kernel]:
        return [AttentionWriter(Kernel(spec), config).write()]


def _local_bytes(spec: KernelSpec, config: Config) -> Count:
    of_team = 16 * TeamSizes.of(spec, config).shared + 4 * config["tile_x"] * config["team"]
    return (config["team"] > 1) * config["group_rows"] * of_team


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
    spec: KernelSpec, config: Config, blocks: Count, product: ScoreProduct | None
) -> Traffic:
    """The masks, the values and the result."""
    (scores, value), sizes = spec.anchor.args, TeamSizes.of(spec, config)
    key, column, last = (node.type.rank - 1 for node in (scores, value, spec.anchor))
    rows, slices, given = config["tile_x"], config["tile_c"], product.node if product else None
    masks = reading(spec, scores, key, blocks * rows, ((key, 4), (key - 1, rows)), given=given)
    # Where few members have different columns, the next ones are at other keys.
    apart = 4 * np.maximum(_SLICES_A_LINE / sizes.across, 1)
    values = reading(
        spec, value, column, blocks * sizes.across * 4 * slices, ((column, apart), None)
    )
    steps = ((last, 4), (last - 1, rows))
    return masks + values + writing(spec, last, rows * slices / sizes.parts, steps)


def _scoring(spec: KernelSpec, product: ScoreProduct, config: Config, turns: Count) -> Traffic:
    queries, keys, rows = product.queries, product.keys, config["tile_x"]
    is_staggered = product.is_staggered(spec)
    apart = ((queries.depth_axis, 4) if is_staggered else None, (queries.token_axis, rows))
    traffic = reading(spec, queries.node, queries.depth_axis, turns * rows, apart)
    axis = keys.token_axis if has_lanes_along(spec, keys.node, keys.token_axis) else keys.depth_axis
    step = (keys.depth_axis, 8) if is_staggered else (keys.token_axis, 4)
    return traffic + reading(spec, keys.node, axis, 4 * turns, (step, None))
