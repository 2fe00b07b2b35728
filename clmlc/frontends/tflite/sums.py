"""Reads each element of a small integer tensor as a constant plus multiples of unknown values.

That shows which bounds of a slice are constant, and that `x[i : i + 4]` has four elements.
"""

from collections.abc import Callable, Mapping

import numpy as np
from attrs import field, frozen

from clmlc.graph import Array, Node, post_order
from clmlc.ops.cast_and_select import Cast
from clmlc.ops.movement import Concatenate

LONGEST = 64


@frozen
class Sum:
    offset: int = 0
    factors: Mapping[tuple[Node, int], int] = field(factory=dict)
    """By a node and the place of an element in it."""

    @property
    def value(self) -> int | None:
        return None if self.factors else self.offset

    def __add__(self, other: "Sum") -> "Sum":
        terms = {**self.factors, **other.factors}
        total = {term: self.factors.get(term, 0) + other.factors.get(term, 0) for term in terms}
        return Sum(self.offset + other.offset, {term: n for term, n in total.items() if n})

    def __sub__(self, other: "Sum") -> "Sum":
        return self + other.times(-1)

    def times(self, factor: int) -> "Sum":
        return Sum(self.offset * factor, {t: n * factor for t, n in self.factors.items() if factor})


class Sums:
    """It takes no account of wrap-around in unknown values, so their slices are checked."""

    def __init__(self, evaluate: Callable[[Node], Array | None]) -> None:
        self._evaluate = evaluate
        self._known: dict[Node, Array] = {}

    def of(self, root: Node) -> list[Sum]:
        def operands(node: Node) -> tuple[Node, ...]:
            is_small = all("int" in x.dtype and x.type.size <= LONGEST for x in node.args)
            return node.args if is_small and self._evaluate(node) is None else ()

        for node in post_order([root], self._known.__contains__, operands):
            if (known := self._evaluate(node)) is not None:
                sums = [Sum(int(value)) for value in known.flat]
            else:
                derived = _derived(node, [self._known[x] for x in operands(node)])
                sums = [
                    _wrapped(each, node.dtype) if each else Sum(0, {(node, place): 1})
                    for place, each in enumerate(np.broadcast_to(derived, node.shape).flat)
                ]
            self._known[node] = np.fromiter(sums, object).reshape(node.shape)
        return list(self._known[root].flat)


def _derived(node: Node, operands: list[Array]) -> Array:
    """None where an element is no such sum."""
    op = node.op
    if operands and (op.is_view or isinstance(op, Concatenate) or op.name in ("add", "subtract")):
        return np.asarray(op.reference(*operands))
    if operands and op.name == "multiply":
        return np.asarray(np.frompyfunc(_product, 2, 1)(*operands))
    return operands[0] if operands and isinstance(op, Cast) else np.array(None)


def _product(a: Sum, b: Sum) -> Sum | None:
    return a.times(b.offset) if not b.factors else None if a.factors else b.times(a.offset)


def _wrapped(total: Sum, dtype: str) -> Sum:
    return total if total.factors else Sum(int(np.uint64(total.offset % 2**64).astype(dtype)))
