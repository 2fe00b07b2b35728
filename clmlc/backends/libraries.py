"""The backends that a target's `-libs` can name."""

from collections.abc import Collection, Sequence

from clmlc.backends import clml
from clmlc.backends.external import Backend
from clmlc.graph import Function
from clmlc.passes.borders import float32_veto
from clmlc.passes.partition import Partitioned, partition
from clmlc.passes.simplify import simplify

BACKENDS = {"clml": Backend(clml.RULES, clml.generate)}


class Offloaded(Partitioned):
    """`source`, simplified and partitioned for each of `libs` in turn."""

    def __init__(
        self,
        source: Function,
        libs: Sequence[str],
        precision: str,
        pins: Collection[str],
        opt_level: int,
        keep_small_regions: bool,
    ) -> None:
        result = Partitioned(simplify(source, opt_level), {})
        for name in libs:
            veto = float32_veto(result, precision, pins)
            result = partition(result, BACKENDS[name].rules, keep_small_regions, veto)
        super().__init__(result, result.reasons)
        self.source, self.libs, self.keep_small_regions = source, tuple(libs), keep_small_regions
