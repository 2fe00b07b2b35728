"""A packed weight by one row, or a few, which is all bandwidth.

A turn reads several words before it needs any, and scales the sums of a block instead of its
weights. The sums are float32 in every precision. The words lie as the tiled product has them.

With `fused`, the items of a gated layer also compute its twin, and so read the row once for both.
"""

import functools
import itertools
import operator

import numpy as np
from attrs import evolve

from clmlc import expr
from clmlc.backends.cost.needs import Count, Needs
from clmlc.backends.opencl.gates import apart, twin_of, with_stored_twin
from clmlc.backends.opencl.kernel import Kernel
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates import base
from clmlc.backends.opencl.templates.base import Choices, Config, Knobs
from clmlc.backends.opencl.templates.matmul import (
    Lefts,
    MatrixProduct,
    has_few_packed_rows,
    is_float_product,
)
from clmlc.backends.opencl.templates.product import Turns
from clmlc.backends.opencl.templates.sparse import density_of
from clmlc.backends.opencl.templates.tile import Problem, Slices, Tile
from clmlc.backends.opencl.templates.traffic import Traffic, reading, unpacking
from clmlc.expr import Expr
from clmlc.expr.vectors import vectorize
from clmlc.graph import Index, Node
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
        return is_float_product(spec) and has_few_packed_rows(spec, _MOST_ROWS)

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
            **({"fused": [0, 1]} if twin_of(spec) else {}),
        }

    def shortlist(self, spec: KernelSpec) -> list[Choices]:
        knobs, unrolled = self.knobs(spec), spec.target.profile.hardware.unrolled_sums
        names, turns = ("tile_x", "tile_c", "words", "ahead"), []
        for rows, width, words, ahead in itertools.product(*(knobs[n] for n in names)):
            sums = rows * width * words * _packed(spec).per_word // 4
            if sums <= max(unrolled, _SUMS_OF_A_TURN) and width <= 2 and (unrolled or not ahead):
                unroll = min(base.power_below(unrolled / sums), 4)
                unrolls = dict.fromkeys([unroll, 1] if twin_of(spec) else [unroll])
                turns += [(rows, width, words, ahead, 1, n) for n in unrolls]
        # Fusing cost one Adreno 44% of its speed, so where registers are few only tuning does.
        fused = base.each_of({"fused": [0, 1] if unrolled else [0]}) if twin_of(spec) else []
        return [((*names, "rounds", "unroll"), tuple(turns)), *super().shortlist(spec)[1:], *fused]

    def allows(self, spec: KernelSpec, config: Config) -> Count:
        twice = {**config, "tile_c": (1 + config.get("fused", 0)) * config["tile_c"]}
        # Unrolled, the turns of two products were up to 8% slower over a whole model on an H100.
        is_lean = (config["unroll"] == 1) | (not config.get("fused"))
        return is_lean & super().allows(spec, config) & super().allows(spec, twice)

    def place(self, spec: KernelSpec, config: Config) -> KernelSpec:
        spec = super().place(spec, config)
        if not (twin := twin_of(spec)):
            return spec
        weight = twin.args[1]
        spec = spec.with_packed(weight, weight.type.rank - 1, config["weights"] == "texture")
        return spec if config["fused"] else with_stored_twin(spec)

    def problem(self, spec: KernelSpec, config: Config) -> Problem:
        slices = config.get("words", 1) * _packed(spec).per_word // 4
        return evolve(super().problem(spec, config), slices_a_turn=slices)

    def turns(self, spec: KernelSpec, config: Config, slices: Count) -> Turns:
        (left, right), packed = spec.anchor.args, _packed(spec)
        rows, width, length = config["tile_x"], config["tile_c"], config["words"] * packed.per_word
        depth = left.type.rank - 1
        lefts = reading(spec, left, depth, slices * rows, ((depth - 1, 1), None, (depth, length)))
        steps = (None, (packed.lane_axis, 4 * width), (packed.axis, length))
        rights = unpacking(spec, right, slices * 4 * width, steps, _INPUTS_OF_A_READ, False)
        scales = 16 * width * slices / np.minimum(length, _block(spec))
        scaling = Traffic((), scales * _OPERATIONS_OF_A_SCALE)
        # Reading ahead hides half of each wait, but not the first.
        waited = np.where(config["ahead"], slices / 2 + length / 4, slices)
        held = 2 * config["ahead"] * config["words"] * width
        rights = rights.of_weights(width) + scaling
        return Turns(
            lefts,
            rights + rights if config.get("fused") else rights,
            _WAITS_FOR_MEMORY * waited,
            rows * length / 16 + held,
        )

    def needs(self, spec: KernelSpec, config: Config) -> list[Needs]:
        """No compiler was seen to overlap the turns that it unrolls."""
        layers, found = apart(spec) if twin_of(spec) else [spec], []
        for layer in layers[config.get("fused", 0) :]:
            (needs,) = super().needs(layer, {**config, "unroll": 1})
            found.append(evolve(needs, in_half=False))
        return [_for_both(found[0], config)] if config.get("fused") else found

    def generate(self, spec: KernelSpec, config: Config) -> list[Kernel]:
        layers = apart(spec) if twin_of(spec) and not config["fused"] else [spec]
        return [self.fill(Kernel(layer), config) for layer in layers]

    def without_cooperation(self, config: Config) -> Config:
        return {**super().without_cooperation(config), "words": 1, "ahead": 0}

    def walk(self, tile: Tile, config: Config, lefts: Lefts, batch: Index) -> None:
        kernel, packed, block = tile.kernel, _packed(tile.kernel.spec), _block(tile.kernel.spec)

        def operands(first: Expr) -> list[Expr]:
            hooks = [kernel.read_steps4]
            # What serves a whole output is read once, before the loop.
            if packed.has_blocks:
                hooks += [kernel.read_scales4, *[kernel.read_offsets4] * bool(packed.offsets)]
            starts = [first + n * packed.per_word for n in range(config["words"])]
            places = itertools.product(tile.each_product(), hooks, starts, tile.channels)
            return [read(weight, (*batch, k, column)) for weight, read, k, column in places]

        for slices in tile.over_turns(operands if config["ahead"] else None):
            for _, same in itertools.groupby(slices, lambda own: own[0] // block):
                sharing = list(same)
                for weight in tile.each_product():
                    _add_block(tile, weight, batch, sharing, lefts)


def _add_block(tile: Tile, weight: Node, batch: Index, slices: Slices, lefts: Lefts) -> None:
    kernel, start = tile.kernel, (*batch, slices[0][0])

    def steps(k: Expr, lane: int, column: Expr) -> Expr:
        return kernel.read_steps4(weight, (*batch, k + lane, column))

    with tile.scaled_by(lambda column: kernel.read_scales4(weight, (*start, column))):
        for k, lanes in slices:
            tile.accumulate(lefts(k), lanes, functools.partial(steps, k))
    if kernel.spec.packed_weights[weight].offsets:
        # An offset counts once for each input of its block.
        inputs = (
            [expr.lane(row, n) for row in lefts(k)] for k, lanes in slices for n in range(lanes)
        )
        totals = [
            vectorize([functools.reduce(operator.add, row)] * 4)
            for row in zip(*inputs, strict=True)
        ]
        tile.accumulate(totals, 1, lambda _, column: kernel.read_offsets4(weight, (*start, column)))


def _for_both(needs: Needs, config: Config) -> Needs:
    """`turns` has counted the twin's reads. Its words arrive while the anchor's are in use."""
    return evolve(
        needs,
        multiply_adds=2 * needs.multiply_adds,
        registers=needs.registers + config["tile_c"] * (config["tile_x"] + config["words"] + 1.5),
        local_bytes=2 * needs.local_bytes,
        local_accesses=2 * needs.local_accesses,
    )


def has_one_row(spec: KernelSpec) -> bool:
    """And is this template's."""
    is_dense = spec.needs_kernel and is_float_product(spec) and density_of(spec) is None
    return is_dense and has_few_packed_rows(spec, 1)


def _packed(spec: KernelSpec) -> PackedWeight:
    return spec.packed_weights[spec.anchor.args[1]]


def _block(spec: KernelSpec) -> int:
    """The inputs that share a scale. If all do, a number that whole turns divide."""
    block, depth = _packed(spec).blocks[-2], spec.anchor.args[1].shape[-2]
    return block if block < depth else base.power_above(4 * depth)
