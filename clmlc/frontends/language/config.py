"""A folder's config.json, in its old and new spellings, as transformers understands it."""

import json
import os
from pathlib import Path

from attrs import evolve

from clmlc.errors import ModelError
from clmlc.frontends.formats import refuse_non_model
from clmlc.frontends.language import frequencies
from clmlc.frontends.language.architectures import BY_MODEL_TYPE, WINDOW_PERIOD, Architecture
from clmlc.frontends.language.outline import Outline, check_sizes
from clmlc.frontends.language.settings import Settings
from clmlc.graph import Array

CONFIG = "config.json"
_FULL, _WINDOWED = "full_attention", "sliding_attention"
_ACTIVATIONS = {
    "silu": ("hidden_act", "silu", "swish"),
    "gelu_tanh": ("hidden_activation", "gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
}
"""The key, and its values that mean this function."""
_NEUTRAL = {
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
}
_ROTARY_KEYS = {
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
}


def read_file(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    if content:
        refuse_non_model(path, content[:512])
    return content


def read_json(path: Path) -> Settings:
    try:
        values = json.loads(read_file(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is damaged: {error}. Get the model again.") from error
    if not isinstance(values, dict):
        raise ModelError(f"{path} is damaged: it holds no JSON object. Get the model again.")
    return Settings(values, path)


def optional_json(path: Path) -> Settings:
    """A link that leads nowhere, as in a copy of the hub's cache, is an error."""
    return read_json(path) if os.path.lexists(path) else Settings({}, path)


def read_config(folder: Path) -> tuple[Outline, Settings]:
    """The settings are the text model's, with the defaults."""
    whole = read_json(folder / CONFIG)
    if (model_type := whole.get("model_type")) is None:
        raise whole.wrong("model_type", f"one of {', '.join(BY_MODEL_TYPE)}")
    if not isinstance(model_type, str) or model_type not in BY_MODEL_TYPE:
        raise whole.unsupported(
            "model_type",
            f"As language models it runs {', '.join(BY_MODEL_TYPE)}. Export another model to "
            "ONNX, or give its torch.nn.Module to clmlc.compile.",
        )
    architecture = BY_MODEL_TYPE[model_type]
    whole.allow("architectures", [architecture.model_class])
    whole.section("auto_map").allow("AutoModelForCausalLM")
    config = whole
    if model_type == "gemma3":
        config = whole.section("text_config")
        config.allow("model_type", "gemma3_text")
        outer = {key: whole.get(key) for key in ("eos_token_id", "tie_word_embeddings")}
        given = {key: value for key, value in outer.items() if value is not None}
        config = evolve(config, values={**config.values, **given})
    for each in (whole, config):
        if each.get("quantization_config") or each.get("quantization"):
            key = "quantization_config" if each.get("quantization_config") else "quantization"
            advice = "Give the float model, with weights='int4' or 'int8', or a GGUF file."
            raise each.unsupported(key, advice)
    config = config.over(architecture.defaults)
    return _outline(architecture, config), config


def _outline(architecture: Architecture, config: Settings) -> Outline:
    config.allow(*_ACTIVATIONS[architecture.activation])
    for key, allowed in _NEUTRAL.items():
        config.allow(key, *allowed)
    width, layers = config.count("hidden_size"), config.count("num_hidden_layers")
    heads = config.count("num_attention_heads")
    key_heads = config.count("num_key_value_heads", heads)
    size = config.count("head_dim", width // heads)
    check_sizes(config.file, layers, heads, key_heads, size)
    full, near = _frequencies(architecture, config, size)
    has_scalar = "query_pre_attn_scalar" in architecture.defaults
    switched = (parts for key, parts in architecture.bias_switches.items() if config.flag(key))
    return Outline(
        architecture,
        config.count("vocab_size"),
        width,
        config.count("intermediate_size"),
        heads,
        key_heads,
        size,
        config.number("rms_norm_eps"),
        (config.number("query_pre_attn_scalar") if has_scalar else size) ** -0.5,
        config.count("max_position_embeddings"),
        [(own, near if own else full) for own in _windows(architecture, config, layers)],
        set(architecture.biases).union(*switched),
        architecture.norm_offset,
    )


def _windows(architecture: Architecture, config: Settings, layers: int) -> list[int | None]:
    rule = architecture.windowed
    is_on = config.flag("use_sliding_window") if rule == "last" else rule != "none"
    has_window = is_on and config.get("sliding_window") is not None
    if (kinds := config.get("layer_types")) is not None:
        if not isinstance(kinds, list) or len(kinds) != layers:
            raise config.wrong("layer_types", f"a list for the {layers} layers")
        for kind in (kind for kind in kinds if kind not in (_FULL, _WINDOWED)[: 1 + has_window]):
            why = "has no sliding window" if kind == _WINDOWED else f"has a layer of {kind!r}"
            raise config.unsupported("layer_types", f"The model {why}.")
        chosen = [kind == _WINDOWED for kind in kinds]
    elif rule == "most":
        period = config.count("sliding_window_pattern", WINDOW_PERIOD)
        chosen = [(number + 1) % period != 0 for number in range(layers)]
    else:
        first = config.count("max_window_layers", least=0) if has_window and rule == "last" else 0
        chosen = [has_window and number >= first for number in range(layers)]
    return [config.count("sliding_window") if is_windowed else None for is_windowed in chosen]


def _frequencies(architecture: Architecture, config: Settings, size: int) -> tuple[Array, Array]:
    """Of the layers that see all tokens, and of the windowed ones."""
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    base = config.number("rope_theta", architecture.defaults["rope_theta"])
    if architecture.window_base is None:
        return (turns := _scaled(old if old.values else new, config, base, size)), turns
    for key in sorted(new.values.keys() - {_FULL, _WINDOWED}):
        raise new.unsupported(key, f"Give it under {_FULL} or {_WINDOWED}.")
    full = old.over(new.section(_FULL).values) if old.values else new.section(_FULL)
    near_base = config.number("rope_local_base_freq", architecture.window_base)
    near = _scaled(new.section(_WINDOWED), config, near_base, size)
    return _scaled(full, config, base, size), near


def _scaled(rotary: Settings, config: Settings, base: float, size: int) -> Array:
    key = "type" if rotary.get("rope_type") is None else "rope_type"
    rotary.allow(key, "default", "linear", "llama3")
    rotary.allow("partial_rotary_factor", 1)
    for other in sorted(rotary.values.keys() - _ROTARY_KEYS):
        rotary.allow(other)
    plain = frequencies.plain(rotary.number("rope_theta", base), size)
    if rotary.get(key) == "linear":
        return plain / rotary.number("factor")
    if rotary.get(key) == "llama3":
        factors = map(rotary.number, ("factor", "low_freq_factor", "high_freq_factor"))
        factor, low, high = factors
        original = "original_max_position_embeddings"
        own = rotary.count(original, config.count("max_position_embeddings"))
        return frequencies.llama3(plain, factor, low, high, config.count(original, own))
    return plain
