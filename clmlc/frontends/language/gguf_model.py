"""A language model in a GGUF file, with the meaning that llama.cpp gives its metadata."""

from pathlib import Path

import numpy as np

from clmlc.errors import ModelError
from clmlc.frontends.language import frequencies
from clmlc.frontends.language.architectures import (
    ATTENTION,
    BY_GGUF_NAME,
    FEED,
    GEMMA3,
    WINDOW_PERIOD,
    Architecture,
)
from clmlc.frontends.language.description import LanguageSource
from clmlc.frontends.language.gguf_file import read_gguf
from clmlc.frontends.language.outline import Outline, Tensors, check_sizes, decoder_of
from clmlc.frontends.language.settings import Settings
from clmlc.frontends.language.vocabulary import stop_tokens_of_gguf, text_of_gguf
from clmlc.graph import Array

_NAMES = {
    "attention_norm": "blk.{}.attn_norm",
    "query": "blk.{}.attn_q",
    "key": "blk.{}.attn_k",
    "value": "blk.{}.attn_v",
    "output": "blk.{}.attn_output",
    "query_norm": "blk.{}.attn_q_norm",
    "key_norm": "blk.{}.attn_k_norm",
    "attention_result_norm": "blk.{}.post_attention_norm",
    "feed_norm": "blk.{}.ffn_norm",
    "gate": "blk.{}.ffn_gate",
    "up": "blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
    "feed_result_norm": "blk.{}.post_ffw_norm",
    "final_norm": "output_norm",
}
_EMBEDDING, _OUTPUT, _DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_READ = {
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "attention.layer_norm_rms_epsilon",
    _WINDOW,
    _PATTERN,
    "rope.dimension_count",
    "rope.freq_base",
    "rope.freq_base_swa",
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.type",
}
_WITHOUT_EFFECT = {
    "vocab_size",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
}
_FOR_IMAGES = ("mm.", "vision.")
"""Google's files have such keys, for an encoder that is in a file of its own."""
_NEUTRAL = {
    "attention.causal": True,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
}
_GEMMA3_27B_LAYERS = 62
"""That model scales its scores otherwise, and its file tells so by nothing else."""


def read_model(path: Path) -> LanguageSource:
    metadata, stored = read_gguf(path)
    general = Settings(metadata, path)
    general.allow("general.type", "model")
    # Such weights are for activations that are transformed first.
    general.allow("prism.hadamard.version")
    general.allow("general.architecture", *BY_GGUF_NAME)
    if (name := general.get("general.architecture")) is None:
        raise general.wrong("general.architecture", f"one of {', '.join(BY_GGUF_NAME)}")
    prefix = f"{name}."
    own = {key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}
    tensors = Tensors(path, stored)
    rows = stored[_EMBEDDING].shape[0] if _EMBEDDING in stored else 0
    if rows and isinstance(tokens := general.get("tokenizer.ggml.tokens"), list):
        rows = len(tokens)
    outline = _outline(name, Settings(own, path, prefix), tensors, rows)
    embedding = tensors.take(_EMBEDDING, table := (rows, outline.width))
    output = tensors.take(_OUTPUT, table) if _OUTPUT in tensors else embedding
    decoder = decoder_of(outline, tensors, _NAMES, embedding, output)
    return LanguageSource(decoder, stop_tokens_of_gguf(metadata), text_of_gguf(metadata))


def _outline(name: str, settings: Settings, tensors: Tensors, vocabulary: int) -> Outline:
    architecture = BY_GGUF_NAME[name]
    settings.allow("rope.scaling.type", "none", "linear")
    for key, value in _NEUTRAL.items():
        settings.allow(key, value)
    for key in sorted(settings.values.keys() - _READ - _WITHOUT_EFFECT - _NEUTRAL.keys()):
        if not key.startswith(_FOR_IMAGES):
            raise settings.unsupported(key)
    width, layers = settings.count("embedding_length"), settings.count("block_count")
    heads = settings.count("attention.head_count")
    key_heads = settings.count("attention.head_count_kv", heads)
    size = settings.count("attention.key_length", width // heads)
    check_sizes(settings.file, layers, heads, key_heads, size)
    settings.allow("attention.value_length", size)
    settings.allow("rope.dimension_count", size)
    full = near = _frequencies(settings, tensors, size)
    if architecture.window_base:
        base = settings.number("rope.freq_base_swa", architecture.window_base)
        near = frequencies.plain(base, size)
    is_27b = architecture is GEMMA3 and layers == _GEMMA3_27B_LAYERS
    biased = (part for part in ATTENTION + FEED if f"{_NAMES[part].format(0)}.bias" in tensors)
    return Outline(
        architecture,
        vocabulary,
        width,
        settings.count("feed_forward_length"),
        heads,
        key_heads,
        size,
        settings.number("attention.layer_norm_rms_epsilon"),
        (width / heads if is_27b else size) ** -0.5,
        settings.count("context_length"),
        [(own, near if own else full) for own in _windows(architecture, settings, layers)],
        {*architecture.biases, *biased},
        # The converter reorders the rows of this architecture's queries and keys.
        pairs_neighbours=name == "llama",
    )


def _frequencies(settings: Settings, tensors: Tensors, size: int) -> Array:
    result = frequencies.plain(settings.number("rope.freq_base", 1e4), size)
    key = "rope.scaling.factor" if "rope.scaling.factor" in settings.values else "rope.scale_linear"
    if settings.get(key) and settings.get("rope.scaling.type") != "none":
        result = result / settings.number(key)
    if _DIVISORS not in tensors:
        return result
    if not np.all((divisors := tensors.take(_DIVISORS, result.shape).value) > 0):
        raise ModelError(f"{settings.file} is damaged: {_DIVISORS} must be positive.")
    return result / divisors


def _windows(architecture: Architecture, settings: Settings, layers: int) -> list[int | None]:
    if not (window := settings.count(_WINDOW, 0, least=0)):
        return [None] * layers
    if isinstance(pattern := settings.get(_PATTERN), list):
        if len(pattern) != layers:
            raise settings.wrong(_PATTERN, f"a number, or a flag for each of the {layers} layers")
        return [window if is_windowed else None for is_windowed in pattern]
    if pattern is None and architecture.windowed == "last":
        raise settings.unsupported(_WINDOW, "The file does not say which layers it is for.")
    period = settings.count(_PATTERN, WINDOW_PERIOD * (architecture.windowed == "most"), least=0)
    return [None if period and (n + 1) % period == 0 else window for n in range(layers)]
