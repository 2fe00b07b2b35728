"""A packed weight by one row, or a few, which is all bandwidth.

A turn reads several words before it needs any, and scales the sums of a block instead of its
weights. The sums are float32 in every precision. The words lie as the tiled product has them.
"""

import functools
import itertools
import math

import numpy as np
from attrs import evolve

from clmlc.backends.cost.needs import Count, Needs
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates import base
from clmlc.backends.opencl.templates.base import Choices, Config, Knobs
from clmlc.backends.opencl.templates.matmul import Lefts, MatrixProduct, result_axes
from clmlc.backends.opencl.templates.product import Tile, Turns
from clmlc.backends.opencl.templates.traffic import reading, unpacking
from clmlc.expr import Expr
from clmlc.graph import Index
from clmlc.storage.words import PackedWeight

_MOST_ROWS, _MOST_WORDS = 8, 8
_WAITS_FOR_MEMORY = 4
"""The rate of a wait is for what a cache has, and each word is read only once."""
_INPUTS_OF_A_READ = 8


class MatrixVector(MatrixProduct):
    name = "matvec"
    may_be_half = False

    def accepts(self, spec: KernelSpec) -> bool:
        if not super().accepts(spec) or (right := spec.anchor.args[1]) not in spec.packed_weights:
            return False
        packed = spec.packed_weights[right]
        has_sliced_blocks = _block(spec) % 4 == 0 and packed.axis == right.type.rank - 2
        return has_sliced_blocks and math.prod(result_axes(spec)[1]) <= _MOST_ROWS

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
        own = {name: self.knobs(spec)[name] for name in ("words", "ahead")}
        return [*super().shortlist(spec), *base.each_of(own)]

    def turns(self, spec: KernelSpec, config: Config, slices: Count) -> Turns:
        (left, right), packed = spec.anchor.args, _packed(spec)
        rows, width, length = config["tile_x"], config["tile_c"], config["words"] * packed.per_word
        depth = left.type.rank - 1
        lefts = reading(
            spec, left, depth, slices * rows, ((depth - 1, 1), None, (depth, length))
        )
        apart = (None, (packed.lane_axis, 4 * width), (packed.axis, length))
        rights = unpacking(spec, right, slices * 4 * width, apart, _INPUTS_OF_A_READ, False)
        # Reading ahead hides half of each wait, but not the first.
        waited = np.where(config["ahead"], slices / 2 + length / 4, slices)
        held = 2 * config["ahead"] * config["words"] * width
        return Turns(
            lefts, rights.of_weights(width), _WAITS_FOR_MEMORY * waited, rows * length / 16 + held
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

        def words(first: Expr) -> list[Expr]:
            starts = (first + n * _packed(kernel.spec).per_word for n in range(config["words"]))
            return [
                kernel.read_words4(right, (*batch, k, c)) for k in starts for c in tile.channels
            ]

        block = _block(kernel.spec)
        for slices in tile.over_depth(words if config["ahead"] else None):
            for _, same in itertools.groupby(slices, lambda own: own[0] // block):
                sharing = list(same)
                with tile.scaled_by(functools.partial(scales, sharing[0][0])):
                    for k, lanes in sharing:
                        tile.accumulate(lefts(k), lanes, functools.partial(steps, k))


def _packed(spec: KernelSpec) -> PackedWeight:
    return spec.packed_weights[spec.anchor.args[1]]


def _block(spec: KernelSpec) -> int:
    """The inputs that share a scale. If all do, a number that whole turns divide."""
    block, depth = _packed(spec).blocks[-2], spec.anchor.args[1].shape[-2]
    return block if block < depth else base.power_above(4 * depth)
