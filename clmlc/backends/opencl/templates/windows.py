"""Depthwise convolution and pooling: an item makes a few neighbouring pixels of one slice."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from clmlc import expr
from clmlc.backends.opencl.kernel import Kernel
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates import base
from clmlc.backends.opencl.templates.base import Config, Knobs, Template
from clmlc.backends.opencl.templates.sums import Sums
from clmlc.expr import Expr
from clmlc.graph import Index, Shape
from clmlc.ops.convolution import Conv
from clmlc.ops.pooling import Pool
from clmlc.ops.window import WindowOp

LONGEST_UNROLLED_SIDE = 7


def window_of(spec: KernelSpec) -> WindowOp:
    assert isinstance(spec.anchor.op, WindowOp)
    return spec.anchor.op


def spatial_tile(op: WindowOp, config: Config) -> Shape:
    rank = len(op.strides)
    return ((1,) * rank + (config["tile_y"], config["tile_x"]))[-rank:]


def tile_knobs(spec: KernelSpec, longest: int) -> Knobs:
    """Tiles no larger than the result."""
    height, width = (1, *window_of(spec).split(spec.anchor.shape)[2])[-2:]
    return {
        "tile_x": list(range(1, min(width, longest) + 1)),
        "tile_y": list(range(1, min(height, longest) + 1)),
    }


@contextmanager
def tap_loops(kernel: Kernel, taps: Shape, tile: Shape, unroll_all: bool) -> Iterator[list[Index]]:
    """Loops over some axes of a window, and gives the taps to write out inside those loops.

    The axis with the longest tile is written out, since there neighbouring taps share reads.
    """
    favoured = max(
        range(len(taps)), key=lambda axis: (tile[axis] > 1 < taps[axis], tile[axis], axis)
    )
    with ExitStack() as loops:
        choices: list[Sequence[Expr]] = []
        for axis, count in enumerate(taps):
            if count <= LONGEST_UNROLLED_SIDE and (unroll_all or axis == favoured):
                choices.append([expr.const(tap) for tap in range(count)])
            else:
                choices.append([loops.enter_context(kernel.loop(f"tap{axis}", count, unroll=1))])
        yield list(itertools.product(*choices))


def _tile_numbers(spec: KernelSpec, config: Config) -> list[Expr]:
    return list(map(expr.const, range(math.prod(spatial_tile(window_of(spec), config)))))


class _WindowTemplate(Template):
    def knobs(self, spec: KernelSpec) -> Knobs:
        return {**tile_knobs(spec, 4), "group": base.group_sizes(spec)}

    def pixels(self, kernel: Kernel, config: Config) -> Callable[[Expr], tuple[Index, Expr]]:
        """Gives, for a number in this item's tile, the index and whether it exists."""
        op, shape = window_of(kernel.spec), kernel.spec.anchor.shape
        sides = spatial_tile(op, config)
        tile = op.join(1, 4, sides)
        items = math.prod(base.tile_counts(shape, tile))
        (item,) = kernel.grid({"item": items}, [config["group"]])
        batch, channel, corner = op.split(base.tile_origin(item, shape, tile))

        def pixel(number: Expr) -> tuple[Index, Expr]:
            position = [a + b for a, b in zip(corner, expr.unravel(number, sides), strict=True)]
            exists = expr.all_of(map(expr.inside, position, op.split(shape)[2]))
            return op.join(batch, channel, position), exists

        return pixel

    def default_tile(self, spec: KernelSpec) -> dict[str, int]:
        """2x2 pixels, or fewer where the device would idle or a stride leaves little to share."""
        op, texels = window_of(spec), base.ceil_div(spec.anchor.type.size, 4)
        knobs = tile_knobs(spec, 2)
        pixels = min(texels // spec.items_to_fill, 4 if max(op.strides) == 1 else 2)
        return {
            "tile_x": knobs["tile_x"][-1] if pixels >= 4 else 1,
            "tile_y": knobs["tile_y"][-1] if pixels >= 2 else 1,
            "group": base.default_group(spec, texels),
        }


class Pooling(_WindowTemplate):
    name = "pool"

    def accepts(self, spec: KernelSpec) -> bool:
        return spec.group.anchor is not None and isinstance(spec.anchor.op, Pool)

    def default(self, spec: KernelSpec) -> Config:
        return {**self.default_tile(spec), "tile_x": 1}

    def generate(self, spec: KernelSpec, config: Config) -> list[Kernel]:
        kernel = Kernel(spec)
        # Small windows are unrolled, so the pixels of a tile share their reads.
        for index, exists in map(self.pixels(kernel, config), _tile_numbers(spec, config)):
            kernel.write(index, window_of(spec).channel_axis, valid=exists)
        return [kernel]


class Depthwise(_WindowTemplate):
    name = "depthwise"

    def accepts(self, spec: KernelSpec) -> bool:
        anchor = spec.group.anchor
        if anchor is None or not isinstance(anchor.op, Conv) or not anchor.type.is_float:
            return False
        return anchor.args[1].shape[:2] == (anchor.op.groups, 1)

    def knobs(self, spec: KernelSpec) -> Knobs:
        storage = ["texture", "buffer"] if spec.uses_textures else ["buffer"]
        return {**super().knobs(spec), "weights": storage, "unroll_taps": [0, 1]}

    def default(self, spec: KernelSpec) -> Config:
        taps = math.prod(spec.anchor.args[1].shape[2:])
        weights = self.knobs(spec)["weights"][0]
        return {**self.default_tile(spec), "weights": weights, "unroll_taps": int(taps <= 9)}

    def generate(self, spec: KernelSpec, config: Config) -> list[Kernel]:
        kernel, op, (data, weight) = Kernel(spec), window_of(spec), spec.anchor.args
        spec.pack_constant(weight, 0, config["weights"] == "texture")
        pixel = self.pixels(kernel, config)
        pixels = list(map(pixel, _tile_numbers(spec, config)))
        sums = Sums(kernel, len(pixels))
        spatial_axes = op.split(range(data.type.rank))[2]
        tile, zero = spatial_tile(op, config), expr.const(0)
        with tap_loops(kernel, weight.shape[2:], tile, config["unroll_taps"]) as taps:
            for tap in taps:
                for number, (index, _) in enumerate(pixels):
                    batch, channel, position = op.split(index)
                    source = op.join(batch, channel, op.source(position, tap))
                    value = kernel.read4(data, source, op.channel_axis, spatial_axes)
                    factor = kernel.read4(weight, (channel, zero, *tap), 0)
                    sums.add(number, sums.operand(value), sums.operand(factor))

        def write(number: Expr, value: Expr | None = None) -> None:
            index, exists = pixel(number)
            kernel.write(index, op.channel_axis, value, exists)

        sums.redo_overflows(write)
        for number in range(len(pixels)):
            write(expr.const(number), sums.result(number))
        return [kernel]
