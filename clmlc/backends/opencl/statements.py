"""The lines of a kernel's body, and the names that are visible in its open blocks."""

import itertools
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager

from clmlc.expr import INDEX, Expr

_FROM_MEMORY = {"load", "texel", "lane", "loop_var", "reduce", "reduce_first", "branch"}


class Statements:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: ChainMap[Expr, str] = ChainMap()
        self._counter = itertools.count()
        self._variable_depths: dict[str, int] = {}
        self._loop_starts: dict[int, int] = {}
        """The first line of each open loop, by the depth of the block around it."""

    @property
    def depth(self) -> int:
        return len(self._names.maps)

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._counter)}"

    def declare(self, variable: str) -> None:
        """Promises that a variable keeps its value from here to the end of the block."""
        self._variable_depths[variable] = self.depth

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        self._variable_depths = {v: d for v, d in self._variable_depths.items() if d <= self.depth}
        self.line("}")

    @contextmanager
    def loop_block(self, counter: str, header: str, unroll: int) -> Iterator[None]:
        self._loop_starts[self.depth] = len(self.lines)
        if unroll:
            self.line(f"#pragma unroll {unroll}")
        with self.block(header):
            self.declare(counter)
            yield
        del self._loop_starts[self.depth]

    def define(self, value: Expr, kind: str, text: str) -> str:
        """Names a value, outside every loop that it does not depend on.

        Mesa's Adreno compiler leaves index arithmetic in the loop where it finds it.
        """
        name, depth = self.fresh("t"), self.home_depth(value)
        position = self._loop_starts.get(depth, len(self.lines))
        self.lines.insert(position, f"{'  ' * depth}const {kind} {name} = {text};")
        self._loop_starts = {d: n + (n >= position) for d, n in self._loop_starts.items()}
        self._names.maps[-depth][value] = name
        return name

    def home_depth(self, value: Expr) -> int:
        """The depth just outside the outermost loop that `value` can leave, else the current."""
        earliest = self._earliest_depth(value)
        return min((depth for depth in self._loop_starts if depth >= earliest), default=self.depth)

    def _earliest_depth(self, value: Expr) -> int:
        if value.op == "const":
            return 1
        for depth, names in enumerate(reversed(self._names.maps), 1):
            if value in names:
                return depth
        if value.op == "var":
            return self._variable_depths.get(value.value, self.depth)
        if value.op in _FROM_MEMORY or value.dtype not in (INDEX, "bool"):
            return self.depth
        return max(map(self._earliest_depth, value.args))
