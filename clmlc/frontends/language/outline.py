"""Fills in a decoder: its sizes say which tensors a model's files must hold, and of what shapes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from clmlc.errors import ModelError
from clmlc.frontends.language.architectures import Architecture
from clmlc.frontends.language.description import Decoder, Layer, Linear
from clmlc.graph import Array, Node, Shape, constant


@frozen
class StoredTensor:
    shape: Shape
    load: Callable[[], Node]


class Tensors:
    """Each is taken once, and none may be left over."""

    def __init__(self, model: Path, stored: Mapping[str, StoredTensor]) -> None:
        self.model, self._left = model, dict(stored)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, shape: Shape) -> Node:
        if name not in self._left:
            raise ModelError(f"{self.model} lacks the tensor {name!r}. Get the model again.")
        if (stored := self._left.pop(name)).shape != shape:
            raise ModelError(
                f"The tensor {name!r} of {self.model} has the shape {stored.shape}, but the "
                f"model's settings ask for {shape}. Get the model again."
            )
        return stored.load()

    def refuse_rest(self) -> None:
        if names := list(self._left):
            more = f" and {len(names) - 1} more" if names[1:] else ""
            raise ModelError(
                f"{self.model} has the tensor {names[0]!r}{more}, which clmlc does not support in "
                "this architecture with these settings."
            )


@frozen(eq=False)
class Outline:
    architecture: Architecture
    vocabulary: int
    width: int
    feed_width: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    score_scale: float
    longest_context: int
    layers: Sequence[tuple[int | None, Array]]
    """The window and the frequencies of each."""
    biases: Collection[str]
    norm_offset: float = 0
    pairs_neighbours: bool = False


_MOST_LAYERS, _MOST_HEAD_SIZE = 2**12, 2**16
"""Far beyond any model. They keep a damaged number from filling the memory."""


def check_sizes(file: Path, layers: int, heads: int, key_heads: int, head_size: int) -> None:
    if heads % key_heads:
        problem = f"{heads} heads, which cannot share {key_heads} heads of keys equally"
    elif head_size % 2 or not 0 < head_size <= _MOST_HEAD_SIZE:
        problem = f"heads of size {head_size}, which rotary positions cannot turn in pairs"
    elif layers > _MOST_LAYERS:
        problem = f"{layers} layers, which is more than any model has"
    else:
        return
    raise ModelError(f"{file} asks for {problem}. Get the model again.")


def decoder_of(
    outline: Outline, tensors: Tensors, names: Mapping[str, str], embedding: Node, output: Node
) -> Decoder:
    """`names` has the format's name for each part, with `{}` for the layer's number."""
    architecture, width, size = outline.architecture, outline.width, outline.head_size
    queries, keys, fed = outline.heads * size, outline.key_heads * size, outline.feed_width
    matrices = {
        "query": (queries, width),
        "key": (keys, width),
        "value": (keys, width),
        "output": (width, queries),
        "gate": (fed, width),
        "up": (fed, width),
        "down": (width, fed),
    }
    norms = {"attention_norm": width, "feed_norm": width}
    if architecture.has_head_norms:
        norms |= {"query_norm": size, "key_norm": size}
    if architecture.has_result_norms:
        norms |= {"attention_result_norm": width, "feed_result_norm": width}

    def norm(name: str, extent: int) -> Node:
        factor = tensors.take(f"{name}.weight", (extent,))
        return evolve(constant(factor.value + outline.norm_offset, "float32"), name=factor.name)

    def linear(part: str, number: int) -> Linear:
        name, shape = names[part].format(number), matrices[part]
        weight, has_bias = tensors.take(f"{name}.weight", shape), part in outline.biases
        return Linear(weight, tensors.take(f"{name}.bias", shape[:1]) if has_bias else None)

    def layer(number: int, window: int | None, frequencies: Array) -> Layer:
        parts: dict[str, Any] = {part: linear(part, number) for part in matrices}
        parts |= {part: norm(names[part].format(number), n) for part, n in norms.items()}
        return Layer(**parts, frequencies=frequencies, window=window)

    layers = tuple(layer(number, *own) for number, own in enumerate(outline.layers))
    final_norm = norm(names["final_norm"], width)
    tensors.refuse_rest()
    return Decoder(
        embedding,
        layers,
        final_norm,
        output,
        outline.heads,
        outline.key_heads,
        outline.epsilon,
        outline.score_scale,
        outline.longest_context,
        architecture.activation,
        width**0.5 if architecture.scales_embedding else 1,
        outline.pairs_neighbours,
    )
