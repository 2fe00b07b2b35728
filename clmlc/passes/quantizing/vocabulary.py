"""Finds a language model's output layer and its table, which 4 bits would ruin.

No later layer averages out the noise in the logits. Each entry is judged alone, and all must agree,
or a weight that they share is stored twice.
"""

from collections.abc import Collection, Mapping

from clmlc.graph import Function, Node
from clmlc.ops.matmul import MatMul
from clmlc.ops.movement import Take

_FEWEST_WORDS, _FEWEST_WORDS_A_FEATURE = 2048, 2


def vocabulary_layers(
    function: Function, layers: Mapping[Node, tuple[Node, int, int]]
) -> set[Node]:
    """Of the trained layers, each with its weight, its summed axis and that of its outputs."""
    feeding = before_layers(function, layers)
    sizes = {
        layer: (weight.shape[channel], weight.shape[summed])
        for layer, (weight, summed, channel) in layers.items()
        if weight.shape[channel] >= _FEWEST_WORDS
        and weight.shape[channel] > _FEWEST_WORDS_A_FEATURE * weight.shape[summed]
    }
    last = {layer for layer in sizes if isinstance(layer.op, MatMul) and layer not in feeding}
    tied = {sizes[layer] for layer in last}
    # An entry that only fills a cache has the table, and leaves the output layer to another.
    tables = (layer for layer in sizes if isinstance(layer.op, Take))
    return last | {table for table in tables if function.state or sizes[table] in tied}


def before_layers(function: Function, layers: Collection[Node]) -> set[Node]:
    """The floats that go into any of these. A chosen token may go round again, as an integer."""
    users, found = function.users(), set[Node]()
    for node in reversed(list(users)):
        if node.type.is_float and any(user in layers or user in found for user in users[node]):
            found.add(node)
    return found
