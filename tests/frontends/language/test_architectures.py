"""Each architecture, from each format, against transformers."""

import json

import numpy as np
import pytest

import clmlc
from clmlc.frontends.language.sources import located, read
from tests.support.language_files import CONFIGS, LLAMA3, seeded_tensors, write_folder, write_gguf
from tests.support.language_runs import (
    device_greedy_tokens,
    device_logits,
    in_transformers,
    interpreted_logits,
    their_greedy_tokens,
    their_logits,
)
from tests.support.sweeps import HEAVY, mostly_slow

torch = pytest.importorskip("torch")

TOKENS = np.random.default_rng(1).integers(101, size=141).tolist()
SHORT = TOKENS[:45]


def assert_reads_as_transformers(path, folder):
    expected = their_logits(in_transformers(folder), SHORT)
    np.testing.assert_allclose(interpreted_logits(read(path).decoder, SHORT), expected, 0, 2e-5)


@mostly_slow("name, is_gguf", [(n, is_gguf) for n in CONFIGS for is_gguf in (0, 1)], quick=[12])
def test_the_device_gives_transformers_logits_and_tokens(name, is_gguf, tmp_path):
    folder = write_folder(
        tmp_path / name, CONFIGS[name], dtype="float32" if is_gguf else "bfloat16"
    )
    path = write_gguf(tmp_path / "m.gguf", CONFIGS[name]) if is_gguf else folder
    module, model = clmlc.compile(path, context=171, precision="float32"), in_transformers(folder)
    np.testing.assert_allclose(device_logits(module, TOKENS), their_logits(model, TOKENS), 0, 1e-4)
    assert device_greedy_tokens(module, TOKENS, 30) == their_greedy_tokens(model, TOKENS, 30)


@pytest.mark.parametrize("name", CONFIGS)
def test_old_and_new_configs_and_gguf_mean_what_transformers_reads(name, tmp_path):
    old, new = write_folder(tmp_path / "old", CONFIGS[name]), tmp_path / "new"
    in_transformers(old).save_pretrained(new, max_shard_size="30KB")
    assert "rope_parameters" in json.loads((new / "config.json").read_text())
    assert (new / "model.safetensors.index.json").exists()
    for path in (old, new, write_gguf(tmp_path / "m.gguf", CONFIGS[name])):
        assert_reads_as_transformers(path, old)


WINDOWED, FULL = "sliding_attention", "full_attention"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen2", {"use_sliding_window": True}),
        (
            "qwen3",
            {"use_sliding_window": True, "sliding_window": 5, "layer_types": [WINDOWED, FULL]},
        ),
        ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 1}),
        ("mistral", {"layer_types": [FULL, WINDOWED]}),
        ("smollm2", {"num_key_value_heads": 6, "rope_scaling": None, "hidden_act": "swish"}),
        ("smollm2", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50}}),
        ("llama3", {"original_max_position_embeddings": 32}),
        ("gemma3", {"query_pre_attn_scalar": 3, "layer_types": [FULL, FULL, WINDOWED]}),
        ("gemma3", {"tie_word_embeddings": False, "attention_bias": True}),
    ],
)
def test_settings_that_change_the_result(name, changes, tmp_path):
    folder = write_folder(tmp_path, CONFIGS[name] | changes)
    assert_reads_as_transformers(folder, folder)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_large_tensors_stay_in_their_shards(dtype, tmp_path):
    config = CONFIGS["qwen2"] | {"vocab_size": 501, "intermediate_size": 467}
    folder = write_folder(tmp_path, config, dtype=dtype, shards=3)
    decoder = read(folder).decoder
    assert decoder.embedding.lazy and decoder.layers[1].down.weight.lazy
    assert_reads_as_transformers(folder, folder)


@pytest.mark.parametrize("vocabulary", [101, 501])
@pytest.mark.parametrize("is_copy", [True, False])
def test_a_tied_model_that_stores_its_output_too(is_copy, vocabulary, tmp_path):
    tensors = seeded_tensors(config := CONFIGS["smollm2"] | {"vocab_size": vocabulary})
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    tensors["lm_head.weight"][-1] += not is_copy
    decoder = read(folder := write_folder(tmp_path, config, tensors)).decoder
    assert (decoder.output is decoder.embedding) == is_copy
    assert_reads_as_transformers(folder, folder)


@pytest.mark.parametrize("is_original", [True, False])
def test_the_text_half_of_a_multimodal_gemma(is_original, tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision = {**sizes, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(
        text_config=dict(CONFIGS["gemma3"]), vision_config=vision, mm_tokens_per_image=4
    )
    model = Gemma3ForConditionalGeneration(config).eval().requires_grad_(False)
    tensors = seeded_tensors(CONFIGS["gemma3"])
    text = {name.removeprefix("model."): torch.tensor(x) for name, x in tensors.items()}
    model.model.language_model.load_state_dict(text)
    model.save_pretrained(tmp_path, save_original_format=is_original)
    logits = interpreted_logits(read(tmp_path).decoder, SHORT)
    np.testing.assert_allclose(logits, their_logits(model, SHORT), 0, 2e-5)


REAL_LLAMA3 = LLAMA3 | {"original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("size", "base", "scaling"),
    [
        (64, 1e5, None),
        (64, 1e6, None),
        (128, 1e4, None),
        (128, 1e6, None),
        (256, 1e4, None),
        (256, 1e6, {"rope_type": "linear", "factor": 8.0}),
        (64, 5e5, REAL_LLAMA3 | {"factor": 32.0}),
        (128, 5e5, REAL_LLAMA3),
    ],
)
def test_the_frequencies_of_real_models_are_transformers(size, base, scaling, tmp_path):
    own = {"head_dim": size, "rope_theta": base, "rope_scaling": scaling}
    folder = write_folder(tmp_path, CONFIGS["smollm2"] | own | {"max_position_embeddings": 2**17})
    ours = read(folder).decoder.layers[0].frequencies
    theirs = in_transformers(folder).model.rotary_emb.inv_freq.numpy()
    assert ours.dtype == np.float32
    # PyTorch's power is now and then a bit off the nearest float.
    assert np.mean(ours == theirs) > 0.95
    np.testing.assert_array_max_ulp(ours, theirs, 2)


@pytest.mark.parametrize("length", [pytest.param(40, marks=HEAVY), pytest.param(2050, marks=HEAVY)])
def test_smollm2_gives_transformers_logits_and_tokens(length):
    from tokenizers import Tokenizer

    from tests.support.paths import ROOT

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    module, model = (
        clmlc.compile(name, context=length + 64, precision="float32"),
        in_transformers(name),
    )
    tokenizer = Tokenizer.from_file(str(located(name) / "tokenizer.json"))
    tokens = tokenizer.encode((ROOT / "LICENSE").read_text() * 2).ids[:length]
    assert len(tokens) == length
    logits, expected = device_logits(module, tokens), their_logits(model, tokens)
    # Logits reach 44, and transformers' own float32 is up to 1e-4 from its float64.
    errors = np.abs(logits - expected).max(1)
    assert np.quantile(errors, 0.9) < 1e-4 and errors.max() < 3e-4
    assert device_greedy_tokens(module, tokens, 64) == their_greedy_tokens(model, tokens, 64)
