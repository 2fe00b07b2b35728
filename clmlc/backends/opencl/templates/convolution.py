"""Direct convolution on register tiles: general, 1x1 and transposed."""

import math

from clmlc import expr
from clmlc.backends.opencl.kernel import ALWAYS, Kernel
from clmlc.backends.opencl.spec import Site
from clmlc.backends.opencl.templates import base, product
from clmlc.backends.opencl.templates.base import Config, Knobs, ceil_div
from clmlc.backends.opencl.templates.product import Problem, ProductTemplate, Tile
from clmlc.backends.opencl.templates.windows import (
    LONGEST_UNROLLED_SIDE,
    spatial_tile,
    tap_loops,
    tile_knobs,
)
from clmlc.expr import Expr
from clmlc.graph import Index, Shape
from clmlc.ops.convolution import Conv, ConvTranspose, Filter

_CONSTANT_MEMORY_BYTES = 3584
"""Adreno keeps about this much constant memory on the chip."""


def filter_of(site: Site) -> Filter:
    assert isinstance(site.anchor.op, Filter)
    return site.anchor.op


class Convolution(ProductTemplate):
    name = "conv"
    op_type: type[Filter] = Conv

    def accepts(self, site: Site) -> bool:
        anchor = site.group.anchor
        if anchor is None or not isinstance(anchor.op, self.op_type) or not anchor.type.is_float:
            return False
        # The four outputs of a slice must read the same inputs.
        return anchor.op.groups == 1 or anchor.args[1].shape[0] // anchor.op.groups % 4 == 0

    def tile_knobs(self, site: Site) -> Knobs:
        return {**tile_knobs(site, 8), "unroll_taps": [0, 1]}

    def weight_choices(self, site: Site) -> list[str]:
        """`-last` puts the output slices last, for groups whose items differ in their slices."""
        choices = super().weight_choices(site)
        choices += [f"{choice}-last" for choice in choices]
        weight = site.anchor.args[1]
        small = weight.is_constant and weight.type.size * 4 <= _CONSTANT_MEMORY_BYTES
        return [*choices, "constant"] if small else choices

    def default_tiles(self, site: Site) -> list[Config]:
        width = filter_of(site).split(site.anchor.shape)[2][-1]
        tiles = product.row_tiles(width, self._widest_tile(site))
        return [{**tile, "tile_y": 1, "unroll_taps": 0} for tile in tiles]

    def allows(self, site: Site, config: Config) -> bool:
        return super().allows(site, config) and self._stays_in_group(site, config["tile_c"])

    def problem(self, site: Site, config: Config) -> Problem:
        weight = site.anchor.args[1]
        row_tiles, rows_per_item = self.rows(site, config)
        slices, taps = ceil_div(weight.shape[0], 4), math.prod(self.taps(site))
        return Problem(row_tiles, rows_per_item, slices, weight.shape[1], taps=taps)

    def rows(self, site: Site, config: Config) -> tuple[int, int]:
        """How many tiles of pixels there are, and how many pixels each has."""
        batch, _, space = filter_of(site).split(site.anchor.shape)
        tile = self.tile(site, config)
        return batch * math.prod(base.tile_counts(space, tile)), math.prod(tile)

    def tile(self, site: Site, config: Config) -> Shape:
        return spatial_tile(filter_of(site), config)

    def taps(self, site: Site) -> Shape:
        return site.anchor.args[1].shape[2:]

    def pixel(self, site: Site, config: Config, tile: Tile, number: Expr) -> tuple[Index, Expr]:
        """The batch and position of one pixel of the item's tile, and whether it exists."""
        batch, _, space = filter_of(site).split(site.anchor.shape)
        shape, sides = (batch, *space), (1, *self.tile(site, config))
        corner, offsets = base.tile_origin(tile.row, shape, sides), expr.unravel(number, sides)
        pixel = tuple(a + b for a, b in zip(corner, offsets, strict=True))
        return pixel, expr.all_of(map(expr.inside, pixel, shape))

    def under_tap(self, site: Site, position: Index, tap: Index) -> tuple[Index, Index, Expr]:
        """The input position and the position in the filter, and whether they count."""
        return filter_of(site).source(position, tap), tap, ALWAYS

    def generate(self, site: Site, config: Config) -> list[Kernel]:
        kernel, op, (data, weight) = Kernel(site), filter_of(site), site.anchor.args
        storage, _, last = config["weights"].partition("-")
        order = (1, *range(2, weight.type.rank), 0) if last else None
        site.pack_constant(weight, 0, storage == "texture", order)
        if storage == "constant":
            kernel.in_constant_memory.add(weight)

        problem = self.problem(site, config)
        tile = Tile(kernel, problem, config)
        numbers = map(expr.const, range(problem.rows_per_item))
        pixels = [self.pixel(site, config, tile, number)[0] for number in numbers]
        first = op.first_input(tile.channels[0], weight.type)
        spatial_axes = op.split(range(data.type.rank))[2]

        def accumulate(channel: Expr, lanes: int, turn: Index) -> None:
            rows = []
            for batch, *position in pixels:
                source, tap, counts = self.under_tap(site, tuple(position), turn)
                index = op.join(batch, first + channel, source)
                rows.append(kernel.read4(data, index, op.channel_axis, spatial_axes, counts))
            tile.accumulate(
                rows, lanes, lambda lane, out: kernel.read4(weight, (out, channel + lane, *tap), 0)
            )

        sides, unroll_all = self.tile(site, config), config.get("unroll_taps", 1)
        for channel, lanes in tile.over_depth():
            with tap_loops(kernel, self.taps(site), sides, unroll_all) as turns:
                for turn in turns:
                    accumulate(channel, lanes, turn)

        def write(number: Expr, channel: Expr, value: Expr | None, valid: Expr) -> None:
            (batch, *position), exists = self.pixel(site, config, tile, number)
            kernel.write(op.join(batch, channel, position), op.channel_axis, value, valid & exists)

        tile.finish(write)
        return [kernel]

    def _stays_in_group(self, site: Site, tile_c: int) -> bool:
        groups = filter_of(site).groups
        return groups == 1 or site.anchor.args[1].shape[0] // groups % (4 * tile_c) == 0

    def _widest_tile(self, site: Site) -> int:
        outputs, inputs = site.anchor.args[1].shape[:2]
        is_6xx = site.target.kind == "adreno" and site.target.model.startswith("6")
        # There, two slices under the longest unrolled row of taps spill.
        if is_6xx and inputs > 4 and self.taps(site)[-1] == LONGEST_UNROLLED_SIDE:
            return 1
        slices = ceil_div(outputs, 4)
        return 2 if slices > 1 and self._stays_in_group(site, 2) else 1


class PointwiseConvolution(Convolution):
    """A 1x1 filter shares no reads between pixels, so a tile need not keep to a row."""

    name = "conv_1x1"

    def accepts(self, site: Site) -> bool:
        return super().accepts(site) and math.prod(self.taps(site)) == 1

    def tile_knobs(self, site: Site) -> Knobs:
        return {"tile_x": list(range(1, min(self._pixels(site), 8) + 1))}

    def default_tiles(self, site: Site) -> list[Config]:
        tiles = product.row_tiles(self._pixels(site), self._widest_tile(site))
        slices = ceil_div(site.anchor.args[1].shape[0], 4)
        if site.anchor.args[0] in site.stored or slices > 8:
            return tiles
        # Each tile of outputs computes the fused input again, so there is only one.
        return [{"tile_x": min(x, self._pixels(site)), "tile_c": slices} for x in (8 // slices, 1)]

    def tile(self, site: Site, config: Config) -> Shape:
        return self.taps(site)

    def rows(self, site: Site, config: Config) -> tuple[int, int]:
        return ceil_div(self._pixels(site), config["tile_x"]), config["tile_x"]

    def pixel(self, site: Site, config: Config, tile: Tile, number: Expr) -> tuple[Index, Expr]:
        batch, _, space = filter_of(site).split(site.anchor.shape)
        row, exists = tile.interleaved_row(number, self._pixels(site))
        return expr.unravel(row, (batch, *space)), exists

    def _pixels(self, site: Site) -> int:
        return site.anchor.type.size // site.anchor.args[1].shape[0]


class TransposedConvolution(Convolution):
    """The pixels of a tile lie a stride apart, so they share their taps and skip the same zeros."""

    name = "conv_transpose"
    op_type = ConvTranspose

    def taps(self, site: Site) -> Shape:
        return self._op(site).live_taps(site.anchor.args[1].shape[2:])

    def rows(self, site: Site, config: Config) -> tuple[int, int]:
        shape, sides = self._lattice(site, config)
        return math.prod(base.tile_counts(shape, sides)), math.prod(sides)

    def pixel(self, site: Site, config: Config, tile: Tile, number: Expr) -> tuple[Index, Expr]:
        op, (shape, sides) = self._op(site), self._lattice(site, config)
        corner, offsets = base.tile_origin(tile.row, shape, sides), expr.unravel(number, sides)
        batch, *cell = (a + b for a, b in zip(corner, offsets, strict=True))
        phases, steps = cell[: len(op.strides)], cell[len(op.strides) :]
        position = [s * stride + p for p, s, stride in zip(phases, steps, op.strides, strict=True)]
        space = op.split(site.anchor.shape)[2]
        return (batch, *position), expr.all_of(map(expr.inside, position, space))

    def under_tap(self, site: Site, position: Index, tap: Index) -> tuple[Index, Index, Expr]:
        op, (data, weight) = self._op(site), site.anchor.args
        return op.live_tap(position, tap, op.split(data.shape)[2], weight.shape[2:])

    def _lattice(self, site: Site, config: Config) -> tuple[Shape, Shape]:
        """The pixels as (batch, *phases, *steps), and the tile on those axes."""
        op = self._op(site)
        batch, _, space = op.split(site.anchor.shape)
        shape = (batch, *op.strides, *base.tile_counts(space, op.strides))
        return shape, (1, *(1 for _ in op.strides), *self.tile(site, config))

    def _op(self, site: Site) -> ConvTranspose:
        assert isinstance(site.anchor.op, ConvTranspose)
        return site.anchor.op
