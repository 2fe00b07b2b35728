"""A packed weight by one row, or a few, which is all bandwidth.

A turn reads several words before it needs any, and scales the sums of a block instead of its
weights. The sums are float32 in every precision. The words lie as the tiled product has them.
"""

import functools
import itertools

import numpy as np
from attrs import evolve

from clmlc.backends.cost.needs import Count, Needs
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates import base
from clmlc.backends.opencl.templates.base import Choices, Config, Knobs
from clmlc.backends.opencl.templates.matmul import Lefts, MatrixProduct, has_few_packed_rows
from clmlc.backends.opencl.templates.offsets import add_offsets
from clmlc.backends.opencl.templates.product import Turns
from clmlc.backends.opencl.templates.tile import Problem, Tile
from clmlc.backends.opencl.templates.traffic import Traffic, reading, unpacking
from clmlc.expr import Expr
from clmlc.graph import Index
from clmlc.storage.words import PackedWeight

_MOST_ROWS, _MOST_WORDS = 8, 8
_WAITS_FOR_MEMORY = 4
"""The rate of a wait is for what a cache has, and each word is read only once."""
_INPUTS_OF_A_READ, _OPERATIONS_OF_A_SCALE = 8, 8
_SUMS_OF_A_TURN = 8
"""Vectors of sums times slices. Mesa spills on more, and copies what is read ahead."""


class MatrixVector(MatrixProduct):
    name = "matvec"
    may_be_half = False

    def accepts(self, spec: KernelSpec) -> bool:
        return super().accepts(spec) and has_few_packed_rows(spec, _MOST_ROWS)

    def competes(self, spec: KernelSpec) -> bool:
        return True

    def knobs(self, spec: KernelSpec) -> Knobs:
        packed = _packed(spec)
        words = base.powers_to(min(packed.words.shape[packed.axis], _MOST_WORDS))
        split = base.powers_to(min(packed.words.shape[packed.axis], spec.target.max_threads))
        return {
            **super().knobs(spec),
            "split": split,
            "stage": [0],
            "words": words,
            "ahead": [0, 1],
        }

    def shortlist(self, spec: KernelSpec) -> list[Choices]:
        knobs, unrolled = self.knobs(spec), spec.target.profile.hardware.unrolled_sums
        names, turns = ("tile_x", "tile_c", "words", "ahead"), []
        for rows, width, words, ahead in itertools.product(*(knobs[n] for n in names)):
            sums = rows * width * words * _packed(spec).per_word // 4
            if sums <= max(unrolled, _SUMS_OF_A_TURN) and width <= 2 and (unrolled or not ahead):
                unroll = min(base.power_below(unrolled / sums), 4)
                turns.append((rows, width, words, ahead, 1, unroll))
        return [((*names, "rounds", "unroll"), tuple(turns)), *super().shortlist(spec)[1:]]

    def problem(self, spec: KernelSpec, config: Config) -> Problem:
        slices = config.get("words", 1) * _packed(spec).per_word // 4
        return evolve(super().problem(spec, config), slices_a_turn=slices)

    def turns(self, spec: KernelSpec, config: Config, slices: Count) -> Turns:
        (left, right), packed = spec.anchor.args, _packed(spec)
        rows, width, length = config["tile_x"], config["tile_c"], config["words"] * packed.per_word
        depth = left.type.rank - 1
        lefts = reading(spec, left, depth, slices * rows, ((depth - 1, 1), None, (depth, length)))
        apart = (None, (packed.lane_axis, 4 * width), (packed.axis, length))
        rights = unpacking(spec, right, slices * 4 * width, apart, _INPUTS_OF_A_READ, False)
        scales = 16 * width * slices / np.minimum(length, _block(spec))
        scaling = Traffic((), scales * _OPERATIONS_OF_A_SCALE)
        # Reading ahead hides half of each wait, but not the first.
        waited = np.where(config["ahead"], slices / 2 + length / 4, slices)
        held = 2 * config["ahead"] * config["words"] * width
        return Turns(
            lefts,
            rights.of_weights(width) + scaling,
            _WAITS_FOR_MEMORY * waited,
            rows * length / 16 + held,
        )

    def needs(self, spec: KernelSpec, config: Config) -> list[Needs]:
        """No compiler was seen to overlap the turns that it unrolls."""
        launches = super().needs(spec, {**config, "unroll": 1})
        return [evolve(needs, in_half=False) for needs in launches]

    def without_cooperation(self, config: Config) -> Config:
        return {**super().without_cooperation(config), "words": 1, "ahead": 0}

    def walk(self, tile: Tile, config: Config, lefts: Lefts, batch: Index) -> None:
        kernel, right = tile.kernel, tile.kernel.spec.anchor.args[1]

        def steps(k: Expr, lane: int, column: Expr) -> Expr:
            return kernel.read_steps4(right, (*batch, k + lane, column))

        def scales(k: Expr, column: Expr) -> Expr:
            return kernel.read_scales4(right, (*batch, k, column))

        def operands(first: Expr) -> list[Expr]:
            packed = _packed(kernel.spec)
            hooks = [kernel.read_steps4]
            # What serves a whole output is read once, before the loop.
            if packed.has_blocks:
                hooks += [kernel.read_scales4, *[kernel.read_offsets4] * bool(packed.offsets)]
            starts = [first + n * packed.per_word for n in range(config["words"])]
            places = itertools.product(hooks, starts, tile.channels)
            return [read(right, (*batch, k, column)) for read, k, column in places]

        block = _block(kernel.spec)
        for slices in tile.over_turns(operands if config["ahead"] else None):
            for _, same in itertools.groupby(slices, lambda own: own[0] // block):
                sharing = list(same)
                with tile.scaled_by(functools.partial(scales, sharing[0][0])):
                    for k, lanes in sharing:
                        tile.accumulate(lefts(k), lanes, functools.partial(steps, k))
                add_offsets(tile, (*batch, sharing[0][0]), [(lefts(k), n) for k, n in sharing])


def _packed(spec: KernelSpec) -> PackedWeight:
    return spec.packed_weights[spec.anchor.args[1]]


def _block(spec: KernelSpec) -> int:
    """The inputs that share a scale. If all do, a number that whole turns divide."""
    block, depth = _packed(spec).blocks[-2], spec.anchor.args[1].shape[-2]
    return block if block < depth else base.power_above(4 * depth)
