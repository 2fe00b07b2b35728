"""What sets each family of models apart. The readers of both formats work from these."""

from collections.abc import Mapping
from typing import Any, Literal

from attrs import evolve, frozen

ATTENTION = ("query", "key", "value", "output")
FEED = ("gate", "up", "down")


@frozen
class Architecture:
    model_class: str
    """As config.json has it under `architectures`."""
    defaults: Mapping[str, Any]
    """What transformers takes for the keys that a config.json leaves out."""
    biases: tuple[str, ...] = ()
    bias_switches: Mapping[str, tuple[str, ...]] = {}
    """The keys of config.json that add more."""
    windowed: Literal["none", "all", "last", "most"] = "none"
    """The layers that a sliding window is for, where the model does not list them."""
    has_head_norms: bool = False
    has_result_norms: bool = False
    norm_offset: float = 0
    """A folder holds each norm's factor less this. A GGUF file holds the factor."""
    scales_embedding: bool = False
    activation: Literal["silu", "gelu_tanh"] = "silu"
    window_base: float | None = None
    """If windowed layers turn at a rate of their own, its default base."""


_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}
LLAMA = Architecture(
    "LlamaForCausalLM",
    {**_DEFAULTS, "intermediate_size": 11008, "max_position_embeddings": 2048, "eos_token_id": 2},
    bias_switches={"attention_bias": ATTENTION, "mlp_bias": FEED},
)
MISTRAL = Architecture(
    "MistralForCausalLM",
    {
        **_DEFAULTS,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "eos_token_id": 2,
    },
    windowed="all",
)
QWEN2 = Architecture(
    "Qwen2ForCausalLM",
    {
        **_DEFAULTS,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    biases=("query", "key", "value"),
    windowed="last",
)
QWEN3 = Architecture(
    "Qwen3ForCausalLM",
    {**QWEN2.defaults, "head_dim": 128},
    bias_switches={"attention_bias": ATTENTION},
    windowed="last",
    has_head_norms=True,
)
GEMMA3 = Architecture(
    "Gemma3ForCausalLM",
    {
        **_DEFAULTS,
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "eos_token_id": 1,
    },
    bias_switches={"attention_bias": ATTENTION},
    windowed="most",
    has_head_norms=True,
    has_result_norms=True,
    norm_offset=1,
    scales_embedding=True,
    activation="gelu_tanh",
    window_base=1e4,
)
WINDOW_PERIOD = 6
"""Where most layers are windowed, by default the last of so many is not."""

BY_MODEL_TYPE = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gemma3_text": GEMMA3,
    "gemma3": evolve(GEMMA3, model_class="Gemma3ForConditionalGeneration"),
}
BY_GGUF_NAME = {
    # Mistral's files have this name too.
    "llama": evolve(LLAMA, windowed="all"),
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gemma3": GEMMA3,
}
