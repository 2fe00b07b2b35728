"""Seeded language models as folders and GGUF files, written without PyTorch."""

import json
import math

import gguf
import ml_dtypes  # noqa: F401  It teaches NumPy "bfloat16".
import numpy as np
from safetensors.numpy import save_file

_SIZES = {
    "vocab_size": 101,
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 300,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_OWN = {
    "smollm2": {"model_type": "llama", "tie_word_embeddings": True, "rope_theta": 100000},
    "llama3": {"model_type": "llama", "head_dim": 14, "rope_theta": 500.0, "rope_scaling": LLAMA3},
    "llama_biased": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rms_norm_eps": 1e-3,
        "rope_scaling": {"type": "linear", "factor": 3.0},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 19, "head_dim": 10},
    "qwen2": {"model_type": "qwen2", "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 10, "rope_theta": 1e6},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "head_dim": 10,
        "query_pre_attn_scalar": 10,
        "sliding_window": 19,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}
CONFIGS = {name: {**_SIZES, **own} for name, own in _OWN.items()}
"""In the old spelling, and with most keys left to their defaults."""


def _head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def seeded_tensors(config, seed=0):
    """By transformers' names."""
    rng, kind, tensors = np.random.default_rng(seed), config["model_type"], {}
    is_gemma, width, size = kind == "gemma3_text", config["hidden_size"], _head_size(config)
    queries, keys = (config[f"num_{part}_heads"] * size for part in ("attention", "key_value"))
    fed = config["intermediate_size"]

    def linear(name, outputs, inputs, has_bias=False):
        tensors[f"{name}.weight"] = rng.standard_normal((outputs, inputs)) / inputs**0.5
        if has_bias:
            tensors[f"{name}.bias"] = rng.standard_normal(outputs) / 2

    def norm(name, extent=width):
        tensors[f"{name}.weight"] = (not is_gemma) + rng.standard_normal(extent) / 4

    linear("model.embed_tokens", config["vocab_size"], width)
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        biased = config.get("attention_bias")
        for part, rows in {"q": queries, "k": keys, "v": keys}.items():
            linear(f"{layer}.self_attn.{part}_proj", rows, width, biased or kind == "qwen2")
        linear(f"{layer}.self_attn.o_proj", width, queries, biased)
        for part, shape in {"gate": (fed, width), "up": (fed, width), "down": (width, fed)}.items():
            linear(f"{layer}.mlp.{part}_proj", *shape, config.get("mlp_bias"))
        for part in ["input", "post_attention"] + [
            "pre_feedforward",
            "post_feedforward",
        ] * is_gemma:
            norm(f"{layer}.{part}_layernorm")
        for part in "qk" * (is_gemma or kind == "qwen3"):
            norm(f"{layer}.self_attn.{part}_norm", size)
    norm("model.norm")
    if not config.get("tie_word_embeddings", is_gemma):
        linear("lm_head", config["vocab_size"], width)
    return {name: array.astype(np.float32) for name, array in tensors.items()}


def write_folder(folder, config, tensors=None, dtype="float32", shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = seeded_tensors(config) if tensors is None else tensors
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    homes = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        own = {name: x.astype(dtype) for name, x in tensors.items() if homes[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_gguf(path, config, metadata=(), tensors=(), weights=None, **writer_options):
    """The model that `write_folder` writes, in float32 and with no vocabulary.

    `metadata` and `tensors` add to the file or replace, by GGUF's names; None leaves one out.
    `weights`, by transformers' names, stand for the seeded ones.
    `llama-quantize` takes the file, and makes blocks of rows whose size they divide.
    """
    name = {"mistral": "llama", "gemma3_text": "gemma3"}.get(kind := config["model_type"], kind)
    own = {f"{name}.{key}": value for key, value in _metadata(config).items()}
    writer = gguf.GGUFWriter(path, name, **writer_options)
    for key, value in {**own, "tokenizer.ggml.model": "none", **dict(metadata)}.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind
            )
    for key, array in {**_converted(config, name, weights), **dict(tensors)}.items():
        if array is not None:
            array, kind = array if isinstance(array, tuple) else (array, None)
            writer.add_tensor(key, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _metadata(config):
    is_gemma, scaling = config["model_type"] == "gemma3_text", config.get("rope_scaling", {})
    is_linear = "linear" in (scaling.get("type"), scaling.get("rope_type"))
    has_window = config["model_type"] in ("mistral", "gemma3_text")
    return {
        "vocab_size": config["vocab_size"],
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.value_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", 1e-6),
        "attention.sliding_window": config.get("sliding_window") if has_window else None,
        "attention.sliding_window_pattern": config.get("sliding_window_pattern"),
        "rope.freq_base": float(config.get("rope_theta", 1e6 if is_gemma else 1e4)),
        "rope.freq_base_swa": config.get("rope_local_base_freq"),
        "rope.scaling.type": "linear" if is_linear else None,
        "rope.scaling.factor": scaling["factor"] if is_linear else None,
    }


def _converted(config, architecture, weights):
    (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, size = gguf.get_tensor_name_map(known, config["num_hidden_layers"]), _head_size(config)
    tensors = {}
    for name, array in (weights or seeded_tensors(config)).items():
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = array.reshape(-1, 2, size // 2, *array.shape[1:])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            array = array + 1
        tensors[names.get_name(name, (".weight", ".bias"))] = array
    if (scaling := config.get("rope_scaling", {})).get("rope_type") == "llama3":
        wavelengths = 2 * math.pi * config["rope_theta"] ** (np.arange(0, size, 2) / size)
        turns = scaling["original_max_position_embeddings"] / wavelengths
        kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
        tensors["rope_freqs.weight"] = np.float32(1 / (kept + (1 - kept) / scaling["factor"]))
    return tensors
