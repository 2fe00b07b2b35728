"""The entries of a language model, which share its weights and its cache."""

from collections.abc import Collection, Mapping

import numpy as np

from clmlc.frontends.language import protocol, sampling
from clmlc.frontends.language.blocks import Blocks, logits_of
from clmlc.frontends.language.description import Decoder, LanguageSource
from clmlc.frontends.language.turn_markers import turn_markers_of
from clmlc.graph import Function, Input, Node, Shape, State, Status, TensorType, elementwise
from clmlc.ops.gather import iota, take

CHUNK = 64
"""Tokens. A longer run would keep a phone's GPU from drawing the screen."""
_SCORED_ROWS = 8
_HIDDEN = "hidden"
_SETTINGS = {
    protocol.TEMPERATURE: np.float32(1),
    protocol.TOP_K: np.int32(0),
    protocol.TOP_P: np.float32(1),
    protocol.SEED: np.uint32(0),
}


def functions_of(
    decoder: Decoder, context: int, precision: str, weights: str | None = None
) -> dict[str, Function]:
    """By entry, each with its state."""
    cache_type = "float32" if precision == "float32" else "float16"
    entries = _Entries(decoder, context, cache_type, bool(weights))
    return {
        protocol.DECODE: entries.step(is_greedy=True),
        protocol.SAMPLE: entries.step(is_greedy=False),
        protocol.PREFILL: entries.prefill(),
        protocol.SCORE: entries.score(),
    }


def attachments_of(source: LanguageSource, context: int) -> dict[str, bytes]:
    facts = np.array([context, source.decoder.vocabulary, *source.stop_tokens], "<i4")
    markers = turn_markers_of(source.text, source.stop_tokens)
    return {protocol.FACTS: facts.tobytes(), **source.text, **markers}


def _variable(name: str, shape: Shape, dtype: str) -> Node:
    return Node(Input(), (), TensorType(shape, dtype), name)


class _Entries:
    def __init__(self, decoder: Decoder, context: int, cache_type: str, packs: bool) -> None:
        self._packs = packs
        self._decoder, self._context, self._chunk = decoder, context, min(CHUNK, context)
        self._hidden = _variable(_HIDDEN, (self._chunk, decoder.embedding.shape[1]), "float32")
        shape = (2 * decoder.key_heads, context, 2 * len(decoder.layers[0].frequencies))
        self._caches = [
            _variable(f"cache.{number}", shape, cache_type) for number in range(len(decoder.layers))
        ]

    def step(self, is_greedy: bool) -> Function:
        token, position = (_variable(n, (1,), "int32") for n in (protocol.TOKEN, protocol.POSITION))
        hidden, updates, _ = self._through_layers(token, position)
        logits = logits_of(self._decoder, hidden)
        settings = {} if is_greedy else _SETTINGS
        read = [_variable(name, (1,), value.dtype.name) for name, value in settings.items()]
        chosen = sampling.drawn(logits, position, *read) if read else sampling.likeliest(logits)
        updates |= {token: chosen, position: position + 1}
        return _function([], {protocol.NEXT: chosen}, {**dict.fromkeys(read), **updates})

    def prefill(self) -> Function:
        tokens = _variable(protocol.TOKENS, (self._chunk,), "int32")
        start = _variable(protocol.START, (1,), "int32")
        hidden, updates, bounded = self._through_layers(tokens, start)
        # The result comes first, as in a step, so that both join Q, K and V alike and share them.
        return _function([tokens, start], {}, {self._hidden: hidden, **updates}, bounded)

    def score(self) -> Function:
        first = _variable(protocol.FIRST_ROW, (1,), "int32")
        rows = elementwise("minimum", first + iota((_SCORED_ROWS,), 0), self._chunk - 1)
        logits = logits_of(self._decoder, take(self._hidden, rows, 0))
        return _function([first], {protocol.LOGITS: logits}, {self._hidden: None})

    def _through_layers(self, tokens: Node, start: Node) -> tuple[Node, dict[Node, Node], set[str]]:
        blocks = Blocks(self._decoder, self._context, start, tokens.type.size)
        x, caches = blocks.embedded(tokens, self._packs), {}
        for number, cache in enumerate(self._caches):
            x, caches[cache] = blocks.layer(number, x, cache)
        return x, caches, blocks.bounded


def _function(
    inputs: list[Node],
    outputs: Mapping[str, Node],
    state: Mapping[Node, Node | None],
    halves: Collection[str] = (),
) -> Function:
    """Its callers check the tokens and the position, so no run waits for a check of an index."""
    updates = {f"{old.name}/next": new for old, new in state.items() if new}
    function = Function([*inputs, *state], {**outputs, **updates})
    function.status, function.halves = Status(), halves
    function.state = {
        old.name: State(
            old.type,
            f"{old.name}/next" if new else None,
            np.array([_SETTINGS[old.name]]) if old.name in _SETTINGS else None,
        )
        for old, new in state.items()
    }
    return function
