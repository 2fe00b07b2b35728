"""Evaluates a graph in NumPy."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from clmlc.arrays import Array
from clmlc.errors import ModelError
from clmlc.graph.core import Node, post_order

MOST_FOLDED_ELEMENTS = 2**26
"""What an importer may compute to settle one shape or attribute, or to make one table."""


def check_table_size(elements: int) -> None:
    if elements > MOST_FOLDED_ELEMENTS:
        raise ModelError(
            f"It needs a table of {elements:,} elements, over the limit of "
            f"{MOST_FOLDED_ELEMENTS:,}. Use smaller sizes."
        )


def finite_peak(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)], dtype=float).max(initial=0))


def apply(node: Node, arrays: Sequence[Array]) -> Array:
    """The node's value, given its operands'."""
    if node.is_constant:
        return node.value
    if node.type.size == 0:
        return np.zeros(node.shape, node.dtype)
    # As on a device, half is a storage type.
    widened = [a.astype(np.float32) if a.dtype == np.float16 else a for a in arrays]
    with np.errstate(all="ignore"):
        result = np.asarray(node.op.reference(*widened)).astype(node.dtype, copy=False)
    assert result.shape == node.shape, f"{node} evaluated to shape {result.shape}"
    return result


def evaluate(outputs: Iterable[Node], known: Mapping[Node, Array]) -> list[Array]:
    wanted = list(outputs)
    order = post_order(wanted, known.__contains__)
    pending = Counter([*wanted, *(arg for node in order for arg in node.args)])
    values = {node: known[node] for node in pending if node in known}
    for node in order:
        values[node] = apply(node, [values[arg] for arg in node.args])
        for arg in node.args:
            pending[arg] -= 1
            if not pending[arg]:
                del values[arg]
    return [values[node] for node in wanted]
