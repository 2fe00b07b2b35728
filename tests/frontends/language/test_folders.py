"""Folders that are refused, and stop tokens."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from clmlc import ModelError
from clmlc.frontends.language.sources import read
from tests.support.language_files import CONFIGS, seeded_tensors, write_folder

LLAMA = CONFIGS["smollm2"]
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("smollm2", {"model_type": "phi3"}, "model_type = 'phi3'.*llama, mistral"),
        ("smollm2", {"model_type": None}, "has no model_type"),
        ("smollm2", {"model_type": ["llama"]}, "model_type"),
        ("smollm2", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClass"),
        ("smollm2", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map.*own.Model"),
        ("smollm2", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("smollm2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "type = 'dynamic'"),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.rope_type = 'yarn'"),
        ("qwen2", {"rope_scaling": {"mrope_section": [1, 1, 1]}}, "mrope_section"),
        ("smollm2", {"rope_scaling": {"type": "linear"}}, "has no rope_scaling.factor"),
        ("smollm2", {"rope_scaling": "linear"}, "rope_scaling.*must be an object"),
        ("smollm2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("smollm2", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("smollm2", {"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        ("mistral", {"num_local_experts": 8}, "num_local_experts = 8"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation = 'gelu'"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5}}, "rope_theta.*under full_attention"),
        ("qwen3", {"is_causal": False}, "is_causal = False"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "no sliding window"),
        ("qwen3", {"layer_types": ["full_attention"]}, "a list for the 2 layers"),
        ("smollm2", {"hidden_size": "36"}, "hidden_size = '36'.*whole number"),
        ("smollm2", {"num_hidden_layers": 0}, "num_hidden_layers = 0"),
        ("smollm2", {"num_hidden_layers": 10**9}, "more than any model has"),
        ("smollm2", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("smollm2", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("smollm2", {"num_key_value_heads": 4}, "6 heads, which cannot share 4"),
        ("smollm2", {"head_dim": 7}, "heads of size 7"),
        ("smollm2", {"intermediate_size": 54}, r"gate_proj.weight.*\(53, 36\).*\(54, 36\)"),
        ("smollm2", {"num_hidden_layers": 3}, "lacks the tensor 'model.layers.2"),
        ("smollm2", {"num_hidden_layers": 1}, "has the tensor 'model.layers.1.* and 8 more"),
        ("smollm2", {"tie_word_embeddings": False}, "lacks the tensor 'lm_head.weight'"),
        ("smollm2", {"mlp_bias": True}, "lacks the tensor.*gate_proj.bias"),
        ("llama_biased", {"mlp_bias": False}, r"has the tensor.*mlp\.\w+\.bias"),
    ],
)
def test_a_config_is_refused_by_name(name, changes, message, tmp_path):
    write_folder(tmp_path, CONFIGS[name] | changes, seeded_tensors(CONFIGS[name]))
    with pytest.raises(ModelError, match=message):
        read(tmp_path)


def test_a_type_is_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match=r"embed_tokens.weight.*type I8"):
        read(write_folder(tmp_path, LLAMA, dtype="int8"))


def test_the_frequencies_that_old_checkpoints_kept_are_passed_over(tmp_path):
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.zeros(3)}
    decoder = read(write_folder(tmp_path, LLAMA, seeded_tensors(LLAMA) | old)).decoder
    assert decoder.layers[0].frequencies[0] == 1


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "cut short"),
        ("model.safetensors", lambda data: data[:100], "cut short"),
        ("model.safetensors", lambda data: b"", "is empty"),
        ("model.safetensors", lambda data: data.replace(b"[101,", b"[102,"), "damaged"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com", "git lfs pull"),
        ("config.json", lambda data: data[:-1], "config.json is damaged"),
        ("config.json", lambda data: b"[]", "no JSON object"),
    ],
)
def test_a_damaged_file(file, change, message, tmp_path):
    path = write_folder(tmp_path, LLAMA) / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ModelError, match=message):
        read(tmp_path)


def test_an_adapter_is_not_passed_over(tmp_path):
    (write_folder(tmp_path, LLAMA) / "adapter_config.json").write_text("{}")
    assert read(tmp_path).decoder.layers
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(ModelError, match="holds an adapter"):
        read(tmp_path)


def test_pickled_weights_are_not_read(tmp_path):
    (write_folder(tmp_path, LLAMA) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"no model\.safetensors.*save_pretrained"):
        read(tmp_path)
    (tmp_path / "q4.gguf").touch()
    with pytest.raises(ModelError, match=r"FILE, with one of q4\.gguf"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("absent.safetensors", "absent.safetensors.*no such file"),
        ("../other/model.safetensors", "leads outside"),
        ("{}/other/model.safetensors", "is absolute"),
        ("copy.safetensors", "Two files"),
        (3, "weight_map"),
    ],
)
def test_a_wrong_shard(shard, message, tmp_path):
    other = write_folder(tmp_path / "other", LLAMA)
    folder = write_folder(tmp_path / "model", LLAMA, shards=2)
    (folder / "copy.safetensors").write_bytes((other / "model.safetensors").read_bytes())
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["model.norm.weight"] = shard if shard == 3 else shard.format(tmp_path)
    (folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(ModelError, match=message):
        read(folder)


def test_stop_tokens_come_from_both_configs_and_the_tokenizer(tmp_path):
    assert read(write_folder(tmp_path, CONFIGS["qwen3"])).stop_tokens == ()
    write_folder(tmp_path, LLAMA | {"eos_token_id": [5, 7, 5000]})
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    words = models.WordLevel({"a": 0, "<end>": 1}, "a")
    Tokenizer(words).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "<end>"}}')
    assert read(tmp_path).stop_tokens == (5, 7, 9, 1)
