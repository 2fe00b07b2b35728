"""The choice of a token, as graph ops, so that logits stay on the device."""

from clmlc.graph import Node
from clmlc.ops.cast_and_select import cast
from clmlc.ops.reduction import arg_reduce


def likeliest(logits: Node) -> Node:
    """Of (1, vocabulary), as int32 (1,)."""
    return cast(arg_reduce("max", logits, -1, keepdims=False), "int32")


def drawn(
    logits: Node, position: Node, temperature: Node, top_k: Node, top_p: Node, seed: Node
) -> Node:
    return likeliest(logits / temperature)
