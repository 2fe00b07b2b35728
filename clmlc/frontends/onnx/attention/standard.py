"""The converter for ONNX's own Attention."""

import math

from clmlc.errors import ModelError
from clmlc.frontends.onnx.attention.caches import appended, past_of
from clmlc.frontends.onnx.attention.heads import Heads, for_each_sequence, merge_heads, split_heads
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.graph import Node
from clmlc.ops.cast_and_select import cast
from clmlc.ops.movement import pad_axis

_STEPS = {0: Heads.products, 1: Heads.capped, 2: Heads.scores, 3: Heads.weights}


@converts("Attention", inlined_for_lengths=True)
def _attention(node: OnnxNode) -> list[Node]:
    query, new, is_merged = node[0], [node[1], node[2]], node[0].type.rank == 3
    if is_merged:
        query = split_heads(query, node.attribute("q_num_heads"))
        new = [split_heads(x, node.attribute("kv_num_heads")) for x in new]
    past = past_of(node, 4)
    key, value = appended(past, new)
    first: Node | int = past[0].shape[2] if past else 0
    if (length := node.optional(6)) is not None:
        if past:
            raise ModelError("It takes past keys or nonpad_kv_seqlen, not both.")
        node.guards.between(length, 0, key.shape[2], "A length in nonpad_kv_seqlen")
        length = cast(for_each_sequence(length, query.shape[0]), "int32")
        first = length - query.shape[2]
    heads = Heads(
        query, key, value, _mask(node, key.shape[2]), node.attribute("scale", None),
        before=_window(node, "left_window_size"),
        after=0 if node.attribute("is_causal", 0) else _window(node, "right_window_size"),
        first=first, length=length, cap=max(node.attribute("softcap", 0), 0),
    )  # fmt: skip
    result = cast(heads.result(), query.dtype)
    results = [merge_heads(result) if is_merged else result, key, value]
    if node.wants_output(3):
        results.append(cast(_STEPS[node.attribute("qk_matmul_output_mode", 0)](heads), query.dtype))
    return results


def _mask(node: OnnxNode, keys: int) -> Node | None:
    """One that is too short hides the other keys."""
    mask = node.optional(3)
    if mask is None or not mask.shape or mask.shape[-1] >= keys:
        return mask
    mask = cast(mask, node[0].dtype) if "int" in mask.dtype else mask
    return pad_axis(mask, -1, (0, keys - mask.shape[-1]), 0 if mask.dtype == "bool" else -math.inf)


def _window(node: OnnxNode, side: str) -> int | None:
    size: int = node.attribute(side, -1)
    if size < -1:
        raise ModelError(f"Its {side} must be -1 or more, not {size}.")
    return None if size == -1 else size
