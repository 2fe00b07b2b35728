"""Complex tensors, as pairs of real ones."""

from collections.abc import Callable
from typing import NamedTuple

from clmlc.graph import Node
from clmlc.ops import movement


class Complex(NamedTuple):
    """Both have one type."""

    real: Node
    imag: Node

    @classmethod
    def unstacked(cls, x: Node) -> "Complex":
        return cls(movement.pick(x, -1, 0), movement.pick(x, -1, 1))

    def stacked(self) -> Node:
        return movement.stack(self, -1)

    def map(self, function: Callable[[Node], Node]) -> "Complex":
        return Complex(function(self.real), function(self.imag))


def complex_product(
    a: Complex | Node, b: Complex | Node, times: Callable[[Node, Node], Node] = Node.__mul__
) -> Complex:
    if isinstance(a, Node):
        assert isinstance(b, Complex)
        return b.map(lambda part: times(a, part))
    if isinstance(b, Node):
        return a.map(lambda part: times(part, b))
    return Complex(
        times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real)
    )
