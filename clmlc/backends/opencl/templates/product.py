"""The register-tiled product that convolutions and matrix products share.

The result is a matrix of rows (pixels) by slices of four columns (output channels). An item keeps
a tile of it in registers while it walks the depth (input channels), four at a time. Where there are
too few tiles to fill the device, several items split the depth and add their parts in local memory.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from attrs import frozen

from clmlc import expr
from clmlc.backends.opencl.kernel import Kernel
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates import base
from clmlc.backends.opencl.templates.base import Config, Knobs, Template, ceil_div
from clmlc.backends.opencl.templates.sums import Sums, vector_named
from clmlc.expr import Expr

_FEW_TILES = 16
_DEEPEST_SPLIT = 64
"""NVIDIA allows no more along the third axis of a work-group."""
_MOST_SUMS = 16
"""Vectors of sums in one item. More spill on every GPU."""


@frozen
class Problem:
    """The sizes of a product, for one choice of tile."""

    row_tiles: int
    rows_per_item: int
    slices: int
    depth: int
    """Input channels."""
    batches: int = 1
    """Products with right-hand sides of their own."""
    taps: int = 1

    def column_tiles(self, config: Config) -> int:
        return self.batches * ceil_div(self.slices, config["tile_c"])


class ProductTemplate(Template):
    most_group_rows = 32
    """By default. Neighbouring rows of a blocked tensor are neighbours in memory."""

    @abstractmethod
    def problem(self, spec: KernelSpec, config: Config) -> Problem: ...

    @abstractmethod
    def tile_knobs(self, spec: KernelSpec) -> Knobs:
        """The knobs that shape the rows of a tile."""

    @abstractmethod
    def default_tiles(self, spec: KernelSpec) -> list[Config]:
        """Values for `tile_knobs` and `tile_c`, from the most to the least work per item."""

    def weight_choices(self, spec: KernelSpec) -> list[str]:
        return ["texture", "buffer"] if spec.uses_textures else ["buffer"]

    def knobs(self, spec: KernelSpec) -> Knobs:
        tiles = self.tile_knobs(spec)
        finest = self.problem(spec, {name: values[0] for name, values in tiles.items()})
        threads = spec.target.max_threads
        return {
            **tiles,
            "tile_c": list(range(1, min(finest.slices, 8) + 1)),
            "split": base.powers_to(min(finest.depth // 4, threads, _DEEPEST_SPLIT)),
            "group_rows": base.powers_to(min(base.power_above(finest.row_tiles), threads)),
            "group_columns": base.powers_to(min(base.power_above(finest.slices), threads)),
            "rounds": [1, 2, 4],
            "unroll": [1, 2, 4],
            "weights": self.weight_choices(spec),
        }

    def allows(self, spec: KernelSpec, config: Config) -> bool:
        sums = self.problem(spec, config).rows_per_item * config["tile_c"]
        items = config["group_rows"] * config["group_columns"] * config["split"]
        if config["split"] > 1:
            chunk, rest = divmod(sums, config["rounds"])
            if rest or items * chunk * 16 > spec.target.local_bytes:
                return False
        return sums <= _MOST_SUMS and items <= spec.target.max_threads

    def default(self, spec: KernelSpec) -> Config:
        """The largest tile that still fills the device once the depth is split."""
        for tile in self.default_tiles(spec):
            config, items = self._spread(spec, tile)
            if items >= spec.items_to_fill // 2:
                break
        return config

    def without_cooperation(self, config: Config) -> Config:
        return {**config, "split": 1}

    def _spread(self, spec: KernelSpec, tile: Config) -> tuple[Config, int]:
        """Completes a tile with a split and a work-group, and counts the items."""
        problem, target = self.problem(spec, tile), spec.target
        columns = problem.column_tiles(tile)
        tiles = problem.row_tiles * columns
        sums = problem.rows_per_item * tile["tile_c"]
        # Local memory limits the waves of an Adreno, so there the parts are added in two rounds.
        rounds = 2 if target.kind == "adreno" and sums >= 6 and sums % 2 == 0 else 1
        shared = min(target.max_threads, target.local_bytes * rounds // (16 * sums))
        shared = min(shared, 128) if target.kind == "adreno" else shared
        # A part must do enough work to pay for adding the parts.
        deepest = problem.depth // 4 // (1 if problem.taps > 1 or tiles < _FEW_TILES else 4)
        split = min(
            base.power_above(spec.items_to_fill / tiles), base.power_below(deepest), _DEEPEST_SPLIT
        )
        split = 1 if target.kind == "cpu" else min(split, base.power_below(shared / min(tiles, 4)))
        room = base.power_below(shared // split if split > 1 else min(target.max_threads, 128))
        rows = min(base.power_above(problem.row_tiles), room, self.most_group_rows)
        while rows > 4 and -problem.row_tiles % rows > problem.row_tiles / 6:
            rows //= 2
        config = {
            **tile,
            "split": split,
            "group_rows": rows,
            "group_columns": min(base.power_above(columns), room // rows),
            "rounds": rounds,
            "unroll": 2 if target.kind == "gpu" and problem.taps == 1 else 1,
            "weights": self.weight_choices(spec)[0],
        }
        return config, tiles * split


class Tile:
    """Writes the parts of the kernel that do not depend on what the rows and the depth mean."""

    def __init__(
        self, kernel: Kernel, problem: Problem, config: Config, may_be_half: bool = True
    ) -> None:
        self._kernel, self._problem, self._config = kernel, problem, config
        self._split, self._width = config["split"], config["tile_c"]
        columns = problem.column_tiles(config)
        extents = {"row": problem.row_tiles, "column": columns, "part": self._split}
        self._group = (config["group_rows"], config["group_columns"], self._split)
        row, column, self._part = kernel.grid(extents, self._group, cooperative=self._split > 1)
        self._position = column % self._group[1] * self._group[0] + row % self._group[0]
        self._exists = (row < problem.row_tiles) & (column < columns)
        self.row = expr.clamp(row, problem.row_tiles)
        per_batch = (problem.batches, columns // problem.batches)
        self.batch, self._column = expr.unravel(expr.clamp(column, columns), per_batch)
        self.sums = Sums(kernel, problem.rows_per_item * self._width, may_be_half)

    @property
    def channels(self) -> list[Expr]:
        """The first output channel of each slice, for reads."""
        slices = (self._column * self._width + n for n in range(self._width))
        return [expr.clamp(position, self._problem.slices) * 4 for position in slices]

    def interleaved_row(self, number: Expr, rows: int) -> tuple[Expr, Expr]:
        """One row of the tile, and whether it exists. Neighbouring items get neighbouring rows."""
        row = self.row + number * self._problem.row_tiles
        return expr.clamp(row, rows), row < rows

    def over_depth(self) -> Iterator[tuple[Expr, int]]:
        """Writes the loop. Yields the first input channel of a slice, and how many it has."""
        whole, rest = divmod(self._problem.depth, 4)
        if whole:
            unroll = self._config["unroll"]
            with self._kernel.loop("slice", whole, self._part, self._split, unroll) as position:
                yield position * 4, 4
        if rest:
            with self._kernel.only_if(self._part.equals(self._split - 1)):
                yield expr.const(whole * 4), rest

    @contextmanager
    def over_entries(self, start: Expr, end: Expr) -> Iterator[Expr]:
        """Like `over_depth`, for a range that is known only at run time."""
        first, last = self._kernel.code(start + self._part), self._kernel.code(end)
        header = f"for (int entry = {first}; entry < {last}; entry += {self._split})"
        with self._kernel.loop_block("entry", header, self._config["unroll"]):
            yield expr.variable("entry", end.high + 1)

    def accumulate(
        self, rows: Sequence[Expr], lanes: int, right: Callable[[int, Expr], Expr]
    ) -> None:
        """`rows` hold `lanes` input channels each. `right(lane, channel)` gives four weights."""
        sums = self.sums
        lefts = [sums.operand(row) for row in rows]
        for column, channel in enumerate(self.channels):
            for lane in range(lanes):
                weights = sums.operand(right(lane, channel))
                for row, left in enumerate(lefts):
                    sums.add(row * self._width + column, f"({left}).{'xyzw'[lane]}", weights)

    def finish(self, write: Callable[[Expr, Expr, Expr | None, Expr], None]) -> None:
        """Calls `write(row of the tile, first output channel, value, whether they exist)`."""

        def write_sum(number: Expr, value: Expr | None = None) -> None:
            position = self._column * self._width + number % self._width
            exists = self._exists & (position < self._problem.slices)
            write(
                number // self._width, expr.clamp(position, self._problem.slices) * 4, value, exists
            )

        if self._split > 1:
            self._add_parts(write_sum)
            return
        self.sums.redo_overflows(write_sum)
        for number in range(len(self.sums.names)):
            write_sum(expr.const(number), self.sums.result(number))

    def _add_parts(self, write: Callable[[Expr, Expr | None], None]) -> None:
        kernel, count = self._kernel, len(self.sums.names)
        chunk = count // self._config["rounds"]
        shape = (self._split, chunk, self._group[0] * self._group[1])

        def cell(part: Expr, number: Expr | int) -> str:
            return f"parts[{kernel.code(expr.ravel((part, number, self._position), shape))}]"

        kernel.local_arrays.append(f"__local float4 parts[{math.prod(shape)}];")
        for first in range(0, count, chunk):
            if first:
                kernel.line("barrier(CLK_LOCAL_MEM_FENCE);")
            for n in range(chunk):
                kernel.line(f"{cell(self._part, n)} = {kernel.code(self.sums.result(first + n))};")
            kernel.line("barrier(CLK_LOCAL_MEM_FENCE);")
            # The items that shared the depth now share the tile's sums.
            with kernel.block(""), kernel.loop("share", chunk, self._part, self._split) as number:
                kernel.line("float4 total = (float4)(0);")
                with kernel.loop("other", self._split) as other:
                    kernel.line(f"total += {cell(other, number)};")
                if self.sums.in_half:
                    # As `Sums.redo_overflows`, but the item must still reach the barriers.
                    with kernel.block("if (overflowed(total))"):
                        write(number + first, None)
                with kernel.block("else") if self.sums.in_half else nullcontext():
                    write(number + first, vector_named("total"))


def row_tiles(rows: int, slices: int) -> list[Config]:
    shapes = ((4, 2), (2, 2), (2, 1), (1, 1))
    return [{"tile_x": min(x, rows), "tile_c": min(c, slices)} for x, c in shapes]
