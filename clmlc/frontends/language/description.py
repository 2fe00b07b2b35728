"""A language model as its readers give it: the same record for every format and architecture.

Weights are float32 constants, lazy or quantised, and matrices are (outputs, inputs).
"""

from collections.abc import Mapping
from typing import Literal

from attrs import frozen

from clmlc.graph import Array, Node


@frozen(eq=False)
class Linear:
    weight: Node
    bias: Node | None = None


@frozen(eq=False)
class Layer:
    """Attention and a gated feed-forward block. A norm is the factor that follows an RMS norm."""

    attention_norm: Node
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    feed_norm: Node
    gate: Linear
    up: Linear
    down: Linear
    frequencies: Array
    """float32: the angle of each pair of a head's features, for one position."""
    window: int | None = None
    """How many tokens a query sees, itself included."""
    query_norm: Node | None = None
    key_norm: Node | None = None
    """Both are over one head, before it is turned."""
    attention_result_norm: Node | None = None
    feed_result_norm: Node | None = None


@frozen(eq=False)
class Decoder:
    embedding: Node
    layers: tuple[Layer, ...]
    final_norm: Node
    output: Node
    """`embedding` itself, if they are tied."""
    heads: int
    key_heads: int
    epsilon: float
    score_scale: float
    longest_context: int
    activation: Literal["silu", "gelu_tanh"] = "silu"
    embedding_scale: float = 1
    pairs_neighbours: bool = False
    """Rotation pairs features 2i and 2i + 1, not one from each half of a head."""

    @property
    def vocabulary(self) -> int:
        return self.output.shape[0]


@frozen(eq=False)
class LanguageSource:
    decoder: Decoder
    stop_tokens: tuple[int, ...]
    text: Mapping[str, bytes]
    """The attachments that turn text into tokens. Empty for a model with no vocabulary."""
