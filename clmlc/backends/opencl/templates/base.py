"""What a template is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from clmlc import expr
from clmlc.backends.opencl.kernel import Kernel
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.expr import Expr
from clmlc.graph import Index, Shape

Config = Mapping[str, Any]
"""A value, a number or a word, for each knob of a template."""
Knobs = dict[str, Sequence[Any]]


class Template(ABC):
    """Owns a loop nest, and touches tensors only through the hooks of `Kernel`."""

    name: str

    @abstractmethod
    def accepts(self, spec: KernelSpec) -> bool: ...

    @abstractmethod
    def knobs(self, spec: KernelSpec) -> Knobs:
        """The values that each knob can take."""

    @abstractmethod
    def default(self, spec: KernelSpec) -> Config: ...

    @abstractmethod
    def generate(self, spec: KernelSpec, config: Config) -> list[Kernel]:
        """The kernels to launch, in order. It may change where the spec's constants are stored."""

    def is_preferred(self, spec: KernelSpec) -> bool:
        """False leaves what it accepts to the next template, unless tuning chooses this."""
        return True

    def allows(self, spec: KernelSpec, config: Config) -> bool:
        """Whether these values of the knobs go together."""
        return True

    def without_cooperation(self, config: Config) -> Config:
        """A config whose kernels run in work-groups of any size, on the same tensors."""
        return config


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def power_below(value: float) -> int:
    """The largest power of two that is at most `value`, or 1."""
    return 1 << max(int(value), 1).bit_length() - 1


def power_above(value: float) -> int:
    return power_below(2 * value - 1)


def powers_to(limit: int) -> list[int]:
    return [1 << exponent for exponent in range(max(limit, 1).bit_length())]


def group_sizes(spec: KernelSpec) -> list[int]:
    return powers_to(spec.target.max_threads)[-4:]


def default_group(spec: KernelSpec, items: int) -> int:
    return min(128, power_below(spec.target.max_threads), power_above(items))


def tile_counts(shape: Shape, tile: Shape) -> Shape:
    return tuple(map(ceil_div, shape, tile))


def tile_origin(item: Expr, shape: Shape, tile: Shape) -> Index:
    """The first index of one tile, of those that cover `shape` in row-major order."""
    tiles = expr.unravel(item, tile_counts(shape, tile))
    return tuple(position * side for position, side in zip(tiles, tile, strict=True))
