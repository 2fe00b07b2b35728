"""The converter for attention as a custom op. As a composite, it comes with a body to inline."""

from clmlc.errors import ModelError
from clmlc.frontends.tflite.registry import TfliteNode, converts
from clmlc.graph import Node
from clmlc.ops.attention import attention
from clmlc.ops.movement import transpose

_HEADS_AND_TOKENS_SWAPPED = (0, 2, 1, 3)


@converts("odml.scaled_dot_product_attention")
def _attention(node: TfliteNode) -> Node:
    """On (batch, tokens, heads, features), with a mask that is added to the scores."""
    options = node.named_options()
    if others := sorted(set(options) - {"logit_cap", "scale"}):
        raise ModelError(f"Its options {others} are not supported. Export it as a composite.")
    if [(x.type.rank, x.dtype) for x in node.operands] != [(4, "float32")] * 4:
        raise ModelError("It needs queries, keys, values and a mask, each float32 with four axes.")
    query, key, value = (transpose(node[n], _HEADS_AND_TOKENS_SWAPPED) for n in range(3))
    if query.shape[1] % key.shape[1] or key.shape[1] != value.shape[1]:
        raise ModelError("Its heads of queries must share those of keys and values evenly.")
    scale = max(options.get("scale", 0), 0) or None
    result = attention(query, key, value, node[3], scale, cap=options.get("logit_cap", 0))
    return transpose(result, _HEADS_AND_TOKENS_SWAPPED)
