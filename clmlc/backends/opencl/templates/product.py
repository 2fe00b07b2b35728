"""The register-tiled product that convolutions and matrix products share.

The result is a matrix of rows (pixels) by slices of four columns (output channels). An item keeps
a tile of it in registers while it walks the depth (input channels), four at a time. Where there are
too few tiles to fill the device, several items split the depth and add their parts in local memory.
"""

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
from attrs import frozen

from clmlc import expr
from clmlc.backends.cost.needs import Count, Needs
from clmlc.backends.opencl.joined_parts import copies_per_slice
from clmlc.backends.opencl.kernel import Kernel
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.templates import base
from clmlc.backends.opencl.templates.base import Choices, Config, Knobs, Template, ceil_div
from clmlc.backends.opencl.templates.staging import Stage, StagedOperand, StagedWords, in_squares
from clmlc.backends.opencl.templates.sums import Sums, registers_for, vector_named
from clmlc.backends.opencl.templates.traffic import Step, Traffic, reading, unpacking
from clmlc.expr import Expr
from clmlc.expr.vectors import vectorize
from clmlc.graph import Index
from clmlc.graph.types import replace_at

Slices = Sequence[tuple[Expr, int]]
"""Of the depth: the first input channel of each, and how many it has."""

_DEEPEST_SPLIT = 64
"""NVIDIA allows no more along the third axis of a work-group. One tile of rows needs only two."""
_MOST_SUMS = 32
"""Vectors of sums in one item. More spill on every GPU."""
_MOST_SUMS_BY_DEFAULT = 20
_LEAST_STAGED_WORK = 2**25
"""Multiply-adds. A smaller product ends before its barriers could pay."""
_DEEP = 256
"""After sums of so many terms, a loop over the tile costs next to nothing."""
_HIDDEN_WAITS = 2
"""A staged block is read while the one before it is multiplied, which hides about half the wait."""
_OPERATIONS_OF_A_TURN, _OPERATIONS_OF_A_SHARED_WRITE = 4, 24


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

    groups: int = 1
    """Sets of columns with left-hand sides of their own."""
    slices_a_turn: int = 1
    """Of the depth."""

    @property
    def whole_turns(self) -> int:
        return self.depth // (4 * self.slices_a_turn)

    def column_tiles(self, config: Config) -> int:
        return self.batches * ceil_div(self.slices, config["tile_c"])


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
            "split": base.powers_to(min(finest.whole_turns, threads, _DEEPEST_SPLIT)),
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
        fits = fits & ((config["split"] <= _DEEPEST_SPLIT) | is_one_tile)
        if config.get("stage"):
            across, sets = config["group_columns"], problem.batches * problem.groups
            is_even = (sets == 1) | (problem.column_tiles(config) / sets % across == 0)
            fits = fits & is_even & (np.minimum(config["group_rows"], across) >= 4)
            fits = fits & (_stage_bytes(problem, config) <= spec.target.local_bytes)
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
            left, right = _stages(problem, config)
            blocks = ceil_div(slices, stage) * problem.taps
            slices, waits = ceil_div(slices, stage) * stage, 1 + blocks / _HIDDEN_WAITS
            traffic = turns.lefts.shared(blocks * left.reads / (turns.inputs * turns.waits))
            traffic += turns.rights.shared(right.reads / math.prod(right.shape))
            inputs = problem.rows_per_item + 2 * (left.reads + right.reads)
            staged_accesses = blocks * sum(s.reads + math.prod(s.shape) / 2 for s in (left, right))
            staged_bytes = _stage_bytes(problem, config)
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


def scales_the_sums(spec: KernelSpec) -> bool:
    """Whether the weight is packed with one scale for each output, which can wait to the end.

    Half sums of codes would overflow.
    """
    packed = spec.packed_weights.get(spec.anchor.args[1])
    return bool(packed and packed.scales and not (packed.has_blocks or spec.computes_in_half))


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


def _stages(problem: Problem, config: Config) -> tuple[Stage, Stage]:
    """Of the left side, by row and slice; of the right, by slice, lane and column."""
    slices, down, across = config["stage"], config["group_rows"], config["group_columns"]
    left = Stage((problem.rows_per_item, slices), down, across)
    return left, Stage((slices, 4, config["tile_c"]), across, down)


def _stage_bytes(problem: Problem, config: Config) -> Count:
    return 16 * config["split"] * sum(stage.cells for stage in _stages(problem, config))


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


class Tile:
    """Writes the parts of the kernel that do not depend on what the rows and the depth mean."""

    def __init__(
        self, kernel: Kernel, problem: Problem, config: Config, may_be_half: bool = True
    ) -> None:
        self.kernel, self._problem, self._config = kernel, problem, config
        self._split, self._width = config["split"], config["tile_c"]
        columns = problem.column_tiles(config)
        extents = {"row": problem.row_tiles, "column": columns, "part": self._split}
        self._group = (config["group_rows"], config["group_columns"], self._split)
        self._staged = config.get("stage", 0)
        self._reads_steps = False
        cooperative = self._split > 1 or self._staged > 0
        if self._split > _DEEPEST_SPLIT:
            row = expr.const(extents.pop("row") - 1)
            column, self._part = kernel.grid(extents, self._group[1:], cooperative)
        else:
            row, column, self._part = kernel.grid(extents, self._group, cooperative)
        self._down, self._across = row % self._group[0], column % self._group[1]
        if self._staged:
            self._down, self._across = in_squares(self._down, self._across, self._group[0])
            row, column = (
                row // self._group[0] * self._group[0] + self._down,
                column // self._group[1] * self._group[1] + self._across,
            )
        self._position = self._across * self._group[0] + self._down
        self._exists = (row < problem.row_tiles) & (column < columns)
        self.row = expr.clamp(row, problem.row_tiles)
        per_batch = (problem.batches, columns // problem.batches)
        self.batch, self._column = expr.unravel(expr.clamp(column, columns), per_batch)
        self.sums = Sums(kernel, problem.rows_per_item * self._width, may_be_half)
        parts = (
            (self._split > 1) * math.prod(self._group) * len(self.sums.names) // config["rounds"]
        )
        if cells := max(parts, _stage_bytes(problem, config) // 16 if self._staged else 0):
            kernel.local_arrays.append(f"__local float4 shared[{cells}];")

    @property
    def channels(self) -> list[Expr]:
        """The first output channel of each slice, for reads."""
        return list(map(self._channel, range(self._width)))

    def _channel(self, number: Expr | int) -> Expr:
        return expr.clamp(self._column * self._width + number, self._problem.slices) * 4

    def weights(self, index: Index, axis: int) -> Expr:
        """Four of the anchor's, along `axis`, as the sums need them."""
        kernel, weight = self.kernel, self.kernel.spec.anchor.args[1]
        if scales_the_sums(kernel.spec):
            self._reads_steps = True
            return kernel.read_steps4(weight, index)
        return kernel.read4(weight, index, axis)

    def walk_stages(
        self,
        left: Callable[[Expr, Expr, Expr], Expr],
        right: Callable[[Expr, Expr, Expr], Expr],
    ) -> None:
        """If the config stages, this adds the whole slices and `over_depth` only the rest.

        `left(row of the tile, first input channel, tap)` and `right(input channel, first output
        channel, tap)` each give a vector.
        """
        if not (depth := self._staged):
            return
        kernel, problem, whole = self.kernel, self._problem, self._problem.depth // 4
        stages, sides = _stages(problem, self._config), (self._down, self._across)
        first = self._part * sum(stage.cells for stage in stages)
        lefts = StagedOperand("left", stages[0], first, *sides)
        is_packed = kernel.spec.anchor.args[1] in kernel.spec.packed_weights
        kind = StagedWords if is_packed else StagedOperand
        rights = kind("right", stages[1], first + stages[0].cells, *sides[::-1])
        shape = (ceil_div(whole, depth * self._split), problem.taps)
        with kernel.loop("block", math.prod(shape) + 1, unroll=1) as block:
            number, tap = expr.unravel(expr.clamp(block, math.prod(shape)), shape)
            start = (number * self._split + self._part) * depth

            def read_left(row: Expr, step: Expr) -> tuple[Expr, Expr]:
                return left(row, expr.clamp(start + step, whole) * 4, tap), start + step < whole

            def read_right(step: Expr, lane: Expr, column: Expr) -> tuple[Expr, Expr]:
                channel = expr.clamp(start + step, whole) * 4 + lane
                return right(channel, self._channel(column), tap), start + step < whole

            fetched = lefts.fetch(kernel, read_left), rights.fetch(kernel, read_right)
            unroll = self._config["unroll"]
            with kernel.only_if(block > 0), kernel.loop("step", depth, unroll=unroll) as step:
                rows = [lefts.read(kernel, row, step) for row in range(problem.rows_per_item)]
                self._add(rows, 4, lambda lane, column: rights.read(kernel, step, lane, column))
            kernel.line("barrier(CLK_LOCAL_MEM_FENCE);")
            # Without a condition, NVIDIA widens or unpacks before it multiplies, and so waits.
            with kernel.only_if(block < math.prod(shape)):
                lefts.publish(kernel, fetched[0])
                rights.publish(kernel, fetched[1])
            kernel.line("barrier(CLK_LOCAL_MEM_FENCE);")

    def interleaved_row(self, number: Expr, rows: int) -> tuple[Expr, Expr]:
        """One row of the tile, and whether it exists. Neighbouring items get neighbouring rows."""
        row = self.row + number * self._problem.row_tiles
        return expr.clamp(row, rows), row < rows

    def over_depth(self) -> Iterator[tuple[Expr, int]]:
        return itertools.chain.from_iterable(self.over_turns())

    def over_turns(self, ahead: Callable[[Expr], list[Expr]] | None = None) -> Iterator[Slices]:
        """Writes the loop. Yields the slices of a turn, and then those that are left.

        `ahead(first input channel)` lists the reads of a turn that the one before it is to start.
        """
        problem, unroll = self._problem, self._config["unroll"]
        length, turns = 4 * problem.slices_a_turn, problem.whole_turns
        if turns and not self._staged:
            ahead = ahead if turns > self._split else None
            held = self.kernel.hold(ahead(expr.clamp(self._part, turns) * length)) if ahead else []
            with self.kernel.loop("slice", turns, self._part, self._split, unroll) as turn:
                if ahead:
                    after = turn + self._split
                    reads = ahead(turn * length), ahead(expr.clamp(after, turns) * length)
                    self.kernel.pass_on(held, *reads, after < turns)
                yield [(turn * length + first, 4) for first in range(0, length, 4)]
        done = problem.depth // 4 * 4 if self._staged else turns * length
        if rest := range(done, problem.depth, 4):
            with self.kernel.only_if(self._part.equals(self._split - 1)):
                yield [(expr.const(first), min(problem.depth - first, 4)) for first in rest]

    @contextmanager
    def over_entries(self, start: Expr, end: Expr) -> Iterator[Expr]:
        """Like `over_depth`, for a range that is known only at run time."""
        with self.kernel.loop_between(
            "entry", end.high + 1, start + self._part, end, self._split, self._config["unroll"]
        ) as entry:
            yield entry

    def accumulate(
        self, rows: Sequence[Expr], lanes: int, right: Callable[[int, Expr], Expr]
    ) -> None:
        """`rows` hold `lanes` input channels each. `right(lane, channel)` gives four weights."""
        self._add(rows, lanes, lambda lane, column: right(lane, self._channel(column)))

    @contextmanager
    def scaled_by(self, scales: Callable[[Expr], Expr]) -> Iterator[None]:
        """What is accumulated inside counts `scales(first output channel)` times."""
        kernel, totals = self.kernel, self.sums
        factors = [kernel.code(scales(channel)) for channel in self.channels]
        self.sums = Sums(kernel, len(totals.names), False, kernel.fresh("block") + "_")
        yield
        for number, name in enumerate(self.sums.names):
            totals.add(number, name, factors[number % self._width])
        self.sums = totals

    def _add(self, rows: Sequence[Expr], lanes: int, right: Callable[[int, int], Expr]) -> None:
        sums = self.sums
        lefts = [sums.operand(row) for row in rows]
        for column in range(self._width):
            for lane in range(lanes):
                weights = sums.operand(right(lane, column))
                for row, left in enumerate(lefts):
                    sums.add(row * self._width + column, f"({left}).{'xyzw'[lane]}", weights)

    def finish(self, write: Callable[[Expr, Expr, Expr | None, Expr], None]) -> None:
        """Calls `write(row of the tile, first output channel, value, whether they exist)`."""

        def write_sum(number: Expr, value: Expr | None = None) -> None:
            position = self._column * self._width + number % self._width
            exists = self._exists & (position < self._problem.slices)
            channel = expr.clamp(position, self._problem.slices) * 4
            write(number // self._width, channel, self._scaled(value, channel), exists)

        if self._split > 1:
            self._add_parts(write_sum)
            return
        self.sums.redo_overflows(write_sum)
        if self.kernel.spec.has_long_tail and self._problem.depth * self._problem.taps >= _DEEP:
            self.sums.write_in_a_loop(write_sum)
            return
        for number in range(len(self.sums.names)):
            write_sum(expr.const(number), self.sums.result(number))

    def _scaled(self, total: Expr | None, channel: Expr) -> Expr | None:
        spec = self.kernel.spec
        if total is None or not self._reads_steps:
            return total
        weight = spec.anchor.args[1]
        origin = (expr.const(0),) * weight.type.rank
        index = replace_at(origin, [spec.packed_weights[weight].lane_axis], (channel,))
        scales = self.kernel.read_scales4(weight, index)
        return vectorize([expr.lane(total, n) * expr.lane(scales, n) for n in range(4)])

    def _add_parts(self, write: Callable[[Expr, Expr | None], None]) -> None:
        kernel, count = self.kernel, len(self.sums.names)
        chunk = count // self._config["rounds"]
        shape = (self._split, chunk, self._group[0] * self._group[1])

        def cell(part: Expr, number: Expr | int) -> str:
            return f"shared[{kernel.code(expr.ravel((part, number, self._position), shape))}]"

        for first in range(0, count, chunk):
            if first:
                kernel.line("barrier(CLK_LOCAL_MEM_FENCE);")
            for n in range(chunk):
                kernel.line(f"{cell(self._part, n)} = {kernel.code(self.sums.result(first + n))};")
            kernel.line("barrier(CLK_LOCAL_MEM_FENCE);")
            # The items that shared the depth now share the tile's sums.
            with (
                kernel.block(""),
                kernel.loop("share", chunk, self._part, self._split) as number,
            ):
                kernel.line("float4 total = (float4)(0);")
                with kernel.loop("other", self._split) as other:
                    kernel.line(f"total += {cell(other, number)};")
                if self.sums.in_half:
                    # As `Sums.redo_overflows`, but the item must still reach the barriers.
                    with kernel.rarely_if("overflowed(total)"):
                        write(number + first, None)
                with kernel.block("else") if self.sums.in_half else nullcontext():
                    write(number + first, vector_named("total"))
