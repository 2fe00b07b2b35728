"""The layers of a decoder, on some tokens and a cache."""

from collections.abc import Callable

import numpy as np
from attrs import evolve

from clmlc.frontends.language.description import Decoder, Layer, Linear
from clmlc.graph import Node, constant, elementwise
from clmlc.ops import movement
from clmlc.ops.attention import attention
from clmlc.ops.cast_and_select import cast
from clmlc.ops.gather import iota, take
from clmlc.ops.matmul import matmul
from clmlc.ops.normalization import normalize
from clmlc.ops.overwrite import update_slice
from clmlc.ops.rotary import rotate

_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "silu": lambda x: x * elementwise("sigmoid", x),
    "gelu_tanh": lambda x: elementwise("gelu_tanh", x),
}


def named(node: Node, name: str) -> Node:
    return evolve(node, name=name, origins=(name,))


class Blocks:
    def __init__(self, decoder: Decoder, context: int) -> None:
        self._decoder, self._context = decoder, context
        self._tables: dict[bytes, tuple[Node, Node]] = {}

    def embedded(self, tokens: Node) -> Node:
        return take(self._decoder.embedding, tokens, 0) * self._decoder.embedding_scale

    def layer(self, number: int, x: Node, cache: Node, start: Node) -> tuple[Node, Node]:
        """The tokens' new features, and the cache with their keys and values."""
        layer, name = self._decoder.layers[number], f"layers.{number}"
        mixed, cache = self._attend(layer, self._norm(x, layer.attention_norm), cache, start)
        x = x + self._norm(_linear(mixed, layer.output), layer.attention_result_norm)
        fed = self._norm(x, layer.feed_norm)
        gate = _ACTIVATIONS[self._decoder.activation](_linear(fed, layer.gate))
        result = _linear(gate * _linear(fed, layer.up), layer.down)
        return named(x + self._norm(result, layer.feed_result_norm), name), cache

    def logits(self, x: Node) -> Node:
        return _linear(self._norm(x, self._decoder.final_norm), Linear(self._decoder.output))

    def _norm(self, x: Node, factor: Node | None) -> Node:
        return normalize(x, [-1], self._decoder.epsilon, centre=False) * factor if factor else x

    def _attend(self, layer: Layer, x: Node, cache: Node, start: Node) -> tuple[Node, Node]:
        decoder, tokens, size = self._decoder, x.shape[0], cache.shape[-1]

        def heads(linear: Linear) -> Node:
            return movement.reshape(_linear(x, linear), (tokens, -1, size))

        cos, sin = (movement.unsqueeze(t, [1]) for t in self._turns(layer, start, tokens))
        query, key = (
            rotate(self._norm(heads(linear), norm), cos, sin, decoder.pairs_neighbours)
            for linear, norm in ((layer.query, layer.query_norm), (layer.key, layer.key_norm))
        )
        fresh = movement.transpose(movement.concatenate([key, heads(layer.value)], 1), (1, 0, 2))
        cache = update_slice(cache, cast(fresh, cache.dtype), {1: start})
        keys, values = movement.split(cast(cache, "float32"), [decoder.key_heads] * 2, 0)
        mixed = attention(
            movement.transpose(query, (1, 0, 2)),
            keys,
            values,
            scale=decoder.score_scale,
            before=layer.window and layer.window - 1,
            after=0,
            first=start,
        )
        return movement.reshape(movement.transpose(mixed, (1, 0, 2)), (tokens, -1)), cache

    def _turns(self, layer: Layer, start: Node, tokens: int) -> list[Node]:
        """Cosines and sines. The angles are float32, as they were in training."""
        if (key := layer.frequencies.tobytes()) not in self._tables:
            angles = np.arange(self._context, dtype=np.float32)[:, None] * layer.frequencies
            cos, sin = (constant(f(angles.astype(float)), "float32") for f in (np.cos, np.sin))
            self._tables[key] = cos, sin
        positions = elementwise("minimum", start + iota((tokens,), 0), self._context - 1)
        return [take(table, positions, 0) for table in self._tables[key]]


def _linear(x: Node, linear: Linear) -> Node:
    product = matmul(x, movement.transpose(linear.weight))
    return product + linear.bias if linear.bias else product
