"""The register-tiled product that convolutions and matrix products share.

The result is a matrix of rows (pixels) by slices of four columns (output channels). An item keeps
a tile of it in registers while it walks the depth (input channels), four at a time. Where there are
too few tiles to fill the device, several items split the depth and add their parts in local memory.
"""

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from attrs import frozen

from clmlc.backends.cost.needs import Count, Needs
from clmlc.backends.opencl.joined_parts import copies_per_slice
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates import base
from clmlc.backends.opencl.templates.base import Choices, Config, Knobs, Template, ceil_div
from clmlc.backends.opencl.templates.sums import registers_for
from clmlc.backends.opencl.templates.tile import (
    DEEPEST_SPLIT,
    Problem,
    scales_the_sums,
    stage_bytes,
    stages_of,
)
from clmlc.backends.opencl.templates.traffic import Step, Traffic, reading, unpacking

_MOST_SUMS = 32
"""Vectors of sums in one item. More spill on every GPU."""
_MOST_SUMS_BY_DEFAULT = 20
_LEAST_STAGED_WORK = 2**25
"""Multiply-adds. A smaller product ends before its barriers could pay."""
_HIDDEN_WAITS = 2
"""A staged block is read while the one before it is multiplied, which hides about half the wait."""
_OPERATIONS_OF_A_TURN, _OPERATIONS_OF_A_SHARED_WRITE = 4, 24


@frozen
class Turns:
    """What an item does for each slice of the depth."""

    lefts: Traffic
    rights: Traffic
    waits: Count
    inputs: Count
    """The vectors of the left side that one turn reads."""


class ProductTemplate(Template):
    @abstractmethod
    def problem(self, spec: KernelSpec, config: Config) -> Problem: ...

    @abstractmethod
    def tile_knobs(self, spec: KernelSpec) -> Knobs:
        """The knobs that shape the rows of a tile."""

    @abstractmethod
    def turns(self, spec: KernelSpec, config: Config, slices: Count) -> Turns:
        """The reads of an item that walks so many slices."""

    @abstractmethod
    def writes(self, spec: KernelSpec, config: Config, count: Count) -> Traffic: ...

    def weight_choices(self, spec: KernelSpec) -> list[str]:
        return ["buffer"]

    def default_weights(self, spec: KernelSpec) -> list[str]:
        return ["buffer"]

    def knobs(self, spec: KernelSpec) -> Knobs:
        tiles = self.tile_knobs(spec)
        finest = self.problem(spec, {name: values[0] for name, values in tiles.items()})
        threads, columns = spec.target.max_threads, finest.batches * finest.slices
        return {
            **tiles,
            "tile_c": list(range(1, min(finest.slices, 8) + 1)),
            "split": base.powers_to(min(finest.whole_turns, threads, DEEPEST_SPLIT)),
            "group_rows": base.powers_to(min(base.power_above(finest.row_tiles), threads)),
            "group_columns": base.powers_to(min(base.power_above(columns), threads)),
            "rounds": [1, 2, 4],
            "unroll": [1, 2, 4],
            "weights": self.weight_choices(spec),
            "stage": [0, *base.powers_to(min(finest.depth // 4, 8))[1:]],
        }

    def shortlist(self, spec: KernelSpec) -> list[Choices]:
        knobs, hardware = self.knobs(spec), spec.target.profile.hardware
        ones = {name: values[0] for name, values in knobs.items()}

        def tiles_with(name: str, side: int) -> int:
            problem = self.problem(spec, config := {**ones, name: side})
            return problem.row_tiles * problem.column_tiles(config)

        # A longer side that makes no fewer tiles only overhangs.
        sides = {
            name: tuple(sorted({tiles_with(name, n): n for n in knobs[name][9::-1]}.values()))
            for name in knobs
            if name.startswith("tile") or name == "quads"
        }
        unrolled = hardware.unrolled_sums if self.problem(spec, ones).taps == 1 else 0
        spreads = {name: tuple(knobs[name]) for name in ("split", "group_rows", "group_columns")}
        others: Knobs = {"unroll_taps": [0]} if "unroll_taps" in knobs else {}
        finest = self.problem(spec, ones)
        work = finest.row_tiles * finest.column_tiles(ones) * 4 * finest.depth * finest.taps
        deepest = hardware.deepest_stage * (work >= _LEAST_STAGED_WORK)
        others["stage"] = [slices for slices in knobs["stage"] if slices <= deepest]
        return [
            ((*sides, "rounds", "unroll"), _tiles(unrolled, *sides.values())),
            (tuple(spreads), _groups(base.largest_usual_group(spec), *spreads.values())),
            *base.each_of({**others, "weights": self.default_weights(spec)}),
        ]

    def allows(self, spec: KernelSpec, config: Config) -> Count:
        problem = self.problem(spec, config)
        sums = problem.rows_per_item * config["tile_c"]
        items = config["group_rows"] * config["group_columns"] * config["split"]
        chunk, rest = divmod(sums, config["rounds"])
        can_add_parts = (rest == 0) & (items * chunk * 16 <= spec.target.local_bytes)
        fits = (sums <= _MOST_SUMS) & (items <= spec.target.max_threads)
        is_one_tile = (problem.row_tiles == 1) & (config["group_rows"] == 1)
        fits = fits & ((config["split"] <= DEEPEST_SPLIT) | is_one_tile)
        if config.get("stage"):
            across, sets = config["group_columns"], problem.batches * problem.groups
            is_even = (sets == 1) | (problem.column_tiles(config) / sets % across == 0)
            fits = fits & is_even & (np.minimum(config["group_rows"], across) >= 4)
            fits = fits & (stage_bytes(problem, config) <= spec.target.local_bytes)
            fits = fits & (problem.depth >= 4 * config["stage"] * config["split"])
        return fits & ((config["split"] == 1) | can_add_parts)

    def needs(self, spec: KernelSpec, config: Config) -> list[Needs]:
        problem, split, rounds = self.problem(spec, config), config["split"], config["rounds"]
        sums, a_turn = problem.rows_per_item * config["tile_c"], problem.slices_a_turn
        slices = ceil_div(problem.depth, 4 * a_turn * split) * a_turn
        group, is_split = (config["group_rows"], config["group_columns"], split), split > 1
        turns = self.turns(spec, config, slices)
        traffic, inputs = turns.lefts + turns.rights, turns.inputs
        waits = turns.waits / np.minimum(config["unroll"] * a_turn, slices)
        staged_bytes = staged_accesses = blocks = 0
        if stage := config.get("stage"):
            left, right = stages_of(problem, config)
            blocks = ceil_div(slices, stage) * problem.taps
            slices, waits = ceil_div(slices, stage) * stage, 1 + blocks / _HIDDEN_WAITS
            traffic = turns.lefts.shared(blocks * left.reads / (turns.inputs * turns.waits))
            traffic += turns.rights.shared(right.reads / math.prod(right.shape))
            inputs = problem.rows_per_item + 2 * (left.reads + right.reads)
            staged_accesses = blocks * sum(s.reads + math.prod(s.shape) / 2 for s in (left, right))
            staged_bytes = stage_bytes(problem, config)
        traffic += self.writes(spec, config, sums / split)
        index_work = waits * _OPERATIONS_OF_A_TURN
        adding = is_split * (4 * sums + sums / split * _OPERATIONS_OF_A_SHARED_WRITE)
        shares = rounds * ceil_div(sums // rounds, split)
        copies = copies_per_slice(spec.group) * sums / split
        return [
            Needs(
                (problem.row_tiles, problem.column_tiles(config), split),
                group,
                traffic.accesses,
                multiply_adds=slices * min(problem.depth, 4) * problem.taps * sums * 4,
                in_half=spec.priced_in_half,
                operations=traffic.operations + index_work + adding,
                waits=waits + 1 + is_split * shares + copies,
                registers=registers_for(sums, inputs, config["tile_c"], spec.priced_in_half),
                local_bytes=np.maximum(
                    is_split * math.prod(group) * (sums // rounds) * 16, staged_bytes
                ),
                local_accesses=is_split * 2 * sums + staged_accesses,
                barriers=is_split * (2 * rounds - 1 + shares * split / 8) + 2 * blocks,
            )
        ]

    def without_cooperation(self, config: Config) -> Config:
        """With a small tile, for want of registers is what makes a driver refuse the group."""
        return {**base.with_small_tile(config), "tile_c": 1, "split": 1, "stage": 0}


def reading_weights(spec: KernelSpec, count: Count, axis: int, steps: Sequence[Step]) -> Traffic:
    """`count` times `Tile.weights`, which are four along `axis`.

    One read serves a slice. But the rates of buffers hold some of the arithmetic that follows a
    read, so from a buffer each vector is priced with one, of a word or of a scale.
    """
    weight = spec.anchor.args[1]
    if not (packed := spec.packed_weights.get(weight)):
        return reading(spec, weight, axis, count, steps)
    run = 4 if spec.tensors[packed.words].placement.is_image else 1 + packed.has_blocks
    return unpacking(spec, weight, count, steps, run, not scales_the_sums(spec))


@functools.cache
def _tiles(unrolled_sums: int, *sides: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """The last side is the slices. Each tile comes with rounds and an unrolling that suit it."""
    tiles = []
    for *pixels, slices in itertools.product(*sides):
        sums, takes_all = math.prod(pixels) * slices, slices == sides[-1][-1]
        if sums <= _MOST_SUMS_BY_DEFAULT and (slices <= 4 or takes_all):
            unroll = min(base.power_below(unrolled_sums / sums), 4)
            rounds = (1, 2) if sums >= 6 and sums % 2 == 0 else (1,)
            tiles += [(*pixels, slices, count, unroll) for count in rounds]
    return tuple(tiles)


@functools.cache
def _groups(largest: int, *sides: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    groups = [group for group in itertools.product(*sides) if math.prod(group) <= largest]
    least = min(max(math.prod(group) for group in groups if group[0] == 1), 32)
    return tuple(group for group in groups if math.prod(group) >= least)
