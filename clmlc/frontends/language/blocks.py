"""The layers of a decoder, on some tokens and a cache."""

import math
from collections.abc import Callable

import numpy as np
from attrs import evolve

from clmlc.frontends.language.description import Decoder, Layer, Linear
from clmlc.graph import Node, constant, elementwise, post_order
from clmlc.graph.lazy import Borrowed
from clmlc.graph.quantized import quantized_of
from clmlc.graph.types import ROOM_IN_A_HALF
from clmlc.ops import movement
from clmlc.ops.attention import attention
from clmlc.ops.cast_and_select import cast
from clmlc.ops.derived import derived
from clmlc.ops.gather import iota, take
from clmlc.ops.matmul import matmul
from clmlc.ops.normalization import normalize
from clmlc.ops.overwrite import update_slice
from clmlc.ops.rotary import rotate

_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "silu": lambda x: x * elementwise("sigmoid", x),
    "gelu_tanh": lambda x: elementwise("gelu_tanh", x),
}


class Blocks:
    """Of one function: its tokens lie at the positions from `start` on."""

    def __init__(self, decoder: Decoder, context: int, start: Node, tokens: int) -> None:
        self._decoder, self._context, self._start = decoder, context, start
        self._positions = start
        if tokens > 1:
            self._positions = elementwise("minimum", start + iota((tokens,), 0), context - 1)
        self._turns: dict[bytes, list[Node]] = {}
        self.bounded: set[str] = set()
        """The inputs of layers that fit a half whatever the text. Nothing else is sure to."""

    def embedded(self, tokens: Node, will_be_packed: bool) -> Node:
        table = self._decoder.embedding
        if table is self._decoder.output and not (will_be_packed or quantized_of(table)):
            # A packed table lies as its product's weight does in any case. Floats do only so.
            rows = movement.transpose(take(_by_inputs(_in_whole_slices(table)), tokens, 1))
        else:
            rows = take(table, tokens, 0)
        return _named(rows * self._decoder.embedding_scale, "embedding")

    def layer(self, number: int, x: Node, cache: Node) -> tuple[Node, Node]:
        """The tokens' new features, and the cache with their keys and values."""
        layer, name, decoder = self._decoder.layers[number], f"layers.{number}", self._decoder
        seen = self._input(x, layer.attention_norm, f"{name}.attention_norm")
        mixed, cache = self._attend(layer, seen, cache, name)
        result = _linear(mixed, layer.output, f"{name}.output")
        x = _named(x + _norm(decoder, result, layer.attention_result_norm), f"{name}.attended")
        fed = self._input(x, layer.feed_norm, f"{name}.feed_norm")
        gate = _ACTIVATIONS[decoder.activation](_linear(fed, layer.gate, f"{name}.gate"))
        gated = _named(gate * _linear(fed, layer.up, f"{name}.up"), f"{name}.gated")
        result = _linear(gated, layer.down, f"{name}.down")
        return _named(x + _norm(decoder, result, layer.feed_result_norm), name), cache

    def _input(self, x: Node, factor: Node, name: str) -> Node:
        if math.sqrt(x.shape[-1]) * np.abs(factor.value).max() < ROOM_IN_A_HALF:
            self.bounded.add(name)
        return _named(_norm(self._decoder, x, factor), name)

    def _attend(self, layer: Layer, x: Node, cache: Node, name: str) -> tuple[Node, Node]:
        decoder, tokens, size = self._decoder, x.shape[0], cache.shape[-1]

        def heads(linear: Linear, part: str) -> Node:
            return movement.reshape(_linear(x, linear, f"{name}.{part}"), (tokens, -1, size))

        def turned(linear: Linear, factor: Node | None, part: str) -> Node:
            normed = _norm(decoder, heads(linear, part), factor)
            cos, sin = self._cos_and_sin(layer)
            return rotate(normed, cos, sin, decoder.pairs_neighbours)

        query = _named(turned(layer.query, layer.query_norm, "query"), f"{name}.turned")
        # One cache holds the keys' heads and then the values', so that one launch writes both.
        fresh = [turned(layer.key, layer.key_norm, "key"), heads(layer.value, "value")]
        rows = movement.transpose(movement.concatenate(fresh, 1), (1, 0, 2))
        cache = _named(
            update_slice(cache, cast(rows, cache.dtype), {1: self._start}), f"{name}.cache"
        )
        keys, values = movement.split(cast(cache, "float32"), [decoder.key_heads] * 2, 0)
        mixed = attention(
            movement.transpose(query, (1, 0, 2)),
            keys,
            values,
            scale=decoder.score_scale,
            before=layer.window and layer.window - 1,
            after=0,
            first=self._start,
        )
        joined = movement.reshape(movement.transpose(mixed, (1, 0, 2)), (tokens, -1))
        # It is a mean of values, which the cache holds as halves.
        self.bounded.add(f"{name}.attention")
        return _named(joined, f"{name}.attention"), cache

    def _cos_and_sin(self, layer: Layer) -> list[Node]:
        """The angles are rounded to float32, as they were in training."""
        if (key := layer.frequencies.tobytes()) not in self._turns:
            angles = np.arange(self._context, dtype=np.float32)[:, None, None] * layer.frequencies
            tables = (constant(f(angles.astype(float)), "float32") for f in (np.cos, np.sin))
            self._turns[key] = [_named(take(t, self._positions, 0), "rotation") for t in tables]
        return self._turns[key]


def logits_of(decoder: Decoder, x: Node) -> Node:
    normed = _named(_norm(decoder, x, decoder.final_norm), "final_norm")
    return _linear(normed, Linear(decoder.output), "output")


def _norm(decoder: Decoder, x: Node, factor: Node | None) -> Node:
    return normalize(x, [-1], decoder.epsilon, centre=False) * factor if factor else x


def _linear(x: Node, linear: Linear, name: str) -> Node:
    product = matmul(x, _by_inputs(linear.weight))
    return _named(product + linear.bias if linear.bias else product, name)


def _by_inputs(weight: Node) -> Node:
    return evolve(derived(movement.transpose(weight)), name=weight.name)


def _in_whole_slices(table: Node) -> Node:
    """With the rows of zeros that a product's weight gets, so that both have the same bytes."""
    if not (missing := -table.shape[0] % 4):
        return table
    zeros = np.zeros((missing, table.shape[1]), np.float16 if table.is_half else np.float32)
    whole = movement.concatenate([table, constant(Borrowed(zeros), "float32")], 0)
    return evolve(derived(whole), name=table.name)


def _named(result: Node, name: str) -> Node:
    """Profiles and pins then know all that led to it, since the last named node, by that name."""
    for node in post_order([result], lambda node: bool(node.origins) or not node.args):
        node.origins = (name,)
    result.name = name
    return result
