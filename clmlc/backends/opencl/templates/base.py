"""What a template is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from attrs import evolve

from clmlc import expr
from clmlc.backends.cost.needs import Count, Needs
from clmlc.backends.opencl.kernel import Kernel
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.expr import Expr
from clmlc.graph import Index, Node, Shape
from clmlc.storage.tensors import stays_half

Config = Mapping[str, Any]
"""A value, a number or a word, for each knob of a template."""
Knobs = dict[str, Sequence[Any]]
Choices = tuple[tuple[str, ...], tuple[tuple[Any, ...], ...]]
"""The names of some knobs, and the combinations of their values."""

LAYOUT_KNOBS = ("weights", "side", "parts", "stage", "fused")
"""The knobs that `place` may read, or on which `needs` may branch."""


class Template(ABC):
    """Owns a loop nest, and touches tensors only through the hooks of `Kernel`.

    `allows` and `needs` answer for many configs at once: all but the layout knobs may be arrays.
    """

    name: str
    handicap = 1.0
    """Its estimates are ranked as if so many times longer, for a cost that is not one of time."""

    @abstractmethod
    def accepts(self, spec: KernelSpec) -> bool: ...

    @abstractmethod
    def knobs(self, spec: KernelSpec) -> Knobs:
        """The values that each knob can take."""

    @abstractmethod
    def needs(self, spec: KernelSpec, config: Config) -> list[Needs]:
        """For each kernel of `generate`."""

    @abstractmethod
    def generate(self, spec: KernelSpec, config: Config) -> list[Kernel]:
        """The kernels to launch, in order."""

    def place(self, spec: KernelSpec, config: Config) -> KernelSpec:
        """The spec that `needs` and `generate` get: constants as stored, and any temporaries."""
        halves = [
            evolve(tensor, placement=evolve(tensor.placement, dtype="float16"))
            for node, tensor in spec.tensors.items()
            if is_widened_on_reading(spec, node)
        ]
        for weight, packed in spec.packed_weights.items():
            # As a matrix product has them, so that a tied table is stored once.
            order = (1, 0) if (weight.type.rank, packed.lane_axis) == (2, 0) else None
            spec = spec.with_packed(weight, packed.lane_axis, spec.target.textures, order)
        return spec.with_tensors(*halves) if halves else spec

    def shortlist(self, spec: KernelSpec) -> list[Choices]:
        """The default takes one combination from each. Of equal estimates, the first wins."""
        return each_of(self.knobs(spec))

    def competes(self, spec: KernelSpec) -> bool:
        """False makes it the default only where no other template accepts the layer."""
        return True

    def allows(self, spec: KernelSpec, config: Config) -> Count:
        """Whether these values of the knobs go together."""
        return True

    def without_cooperation(self, config: Config) -> Config:
        """A config whose kernels run in work-groups of any size, on the same tensors."""
        return config


def is_widened_on_reading(spec: KernelSpec, node: Node) -> bool:
    return spec.precision == "float32" and stays_half(node, spec.target)


def each_of(knobs: Mapping[str, Sequence[Any]]) -> list[Choices]:
    return [((name,), tuple((value,) for value in values)) for name, values in knobs.items()]


def with_small_tile(config: Config) -> Config:
    limits = {"tile_x": 2, "tile_y": 1, "unroll": 1}
    return {
        **config,
        **{name: min(config[name], n) for name, n in limits.items() if name in config},
    }


def ceil_div(value: Count, divisor: Count) -> Count:
    if isinstance(value, np.ndarray) or isinstance(divisor, np.ndarray):
        # NumPy's floor division takes ten times as long.
        return np.ceil(value / divisor)
    return -(-value // divisor)


def power_below(value: float) -> int:
    """The largest power of two that is at most `value`, or 1."""
    return 1 << max(int(value), 1).bit_length() - 1


def power_above(value: float) -> int:
    return power_below(2 * value - 1)


def powers_to(limit: int) -> list[int]:
    return [1 << exponent for exponent in range(max(limit, 1).bit_length())]


def group_sizes(spec: KernelSpec) -> list[int]:
    return powers_to(spec.target.max_threads)


def largest_usual_group(spec: KernelSpec) -> int:
    return min(spec.target.max_threads, spec.target.profile.hardware.largest_group)


def usual_groups(spec: KernelSpec) -> list[int]:
    """The sizes that a default may have."""
    largest = largest_usual_group(spec)
    return [size for size in (128, 64, 256, 32) if size <= largest] or [power_below(largest)]


def fixed_group(spec: KernelSpec, items: int) -> int:
    """For a kernel beside the one that the knobs are for."""
    return min(64, power_below(spec.target.max_threads), power_above(items))


def tile_counts(shape: Shape, tile: Shape) -> Shape:
    return tuple(map(ceil_div, shape, tile))


def tile_origin(item: Expr, shape: Shape, tile: Shape) -> Index:
    """The first index of one tile, of those that cover `shape` in row-major order."""
    tiles = expr.unravel(item, tile_counts(shape, tile))
    return tuple(position * side for position, side in zip(tiles, tile, strict=True))
