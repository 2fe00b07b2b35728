"""A real model's text, against transformers and llama.cpp."""

import json
import re
import subprocess
from pydoc_data.topics import topics

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax

import clmlc.llm
from clmlc.frontends.language.sources import located
from clmlc.frontends.language.vocabulary import text_of_folder
from tests.support.language_files import write_gguf
from tests.support.processes import run_cli
from tests.support.vocabularies import awkward_text, check_against_llama_cpp

pytestmark = [pytest.mark.slow, pytest.mark.heavy]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNKS, LENGTH = 8, 512
TEXT = "\n".join(topics[name] for name in sorted(topics))[:30_000]


def vocabulary_metadata():
    definition = json.loads(text_of_folder(located(NAME))["tokenizer.json"])
    vocabulary, special = definition["model"]["vocab"], len(definition["added_tokens"])
    merges = [x if isinstance(x, str) else " ".join(x) for x in definition["model"]["merges"]]
    own = {"model": "gpt2", "pre": "smollm", "tokens": sorted(vocabulary, key=vocabulary.get)}
    own |= {"merges": merges, "token_type": [3] * special + [1] * (len(vocabulary) - special)}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


@pytest.mark.needs("llama-tokenize")
def test_ids_are_those_of_llama_cpp(tmp_path):
    text = f"<|im_start|>{awkward_text(20_000)}<|im_end|>"
    check_against_llama_cpp(vocabulary_metadata(), text, tmp_path)


def quantized_by_llama_cpp(folder, mixture):
    """The file, and the perplexity that llama.cpp finds for it."""
    source, floats, path = located(NAME), folder / "floats.gguf", folder / "model.gguf"
    weights = {n: x.astype(np.float32) for n, x in load_file(source / "model.safetensors").items()}
    config = {**json.loads((source / "config.json").read_bytes()), "rope_scaling": {}}
    write_gguf(floats, config, vocabulary_metadata(), weights=weights)
    subprocess.run(["llama-quantize", floats, path, mixture], capture_output=True, check=True)
    (folder / "text").write_bytes(TEXT.encode())
    command = ["llama-perplexity", "-m", path, "-f", folder / "text", "--no-escape"]
    command += "-c", str(LENGTH), "--chunks", str(CHUNKS)
    printed = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return path, float(re.search(r"Final estimate: PPL = ([\d.]+)", printed)[1])


def perplexity(source, **options):
    """As llama.cpp has it: of the second half of each chunk."""
    model, losses = clmlc.llm.load(source, LENGTH, target="opencl", **options), []
    for ids in np.reshape(model.encode(TEXT)[: CHUNKS * LENGTH], (CHUNKS, LENGTH)):
        chances = log_softmax(model.logits(ids)[LENGTH // 2 : -1], -1)
        losses.append(-np.take_along_axis(chances, ids[LENGTH // 2 + 1 :, None], -1))
    print(source, options, found := np.exp(np.mean(losses)))
    return found


@pytest.mark.needs("llama-quantize", "llama-perplexity")
@pytest.mark.parametrize("mixture", ["Q4_0", "Q4_K_M", "Q5_K_M"])
def test_the_perplexity_is_that_of_llama_cpp(tmp_path, mixture):
    path, expected = quantized_by_llama_cpp(tmp_path, mixture)
    print(mixture, expected)
    assert perplexity(path) == pytest.approx(expected, rel=0.01)
    if mixture == "Q4_0":
        assert perplexity(NAME, weights="int4") <= expected


def test_a_chat_has_the_ids_of_transformers_and_remembers():
    from transformers import AutoTokenizer

    model, reference = clmlc.llm.load(NAME, target="opencl"), AutoTokenizer.from_pretrained(NAME)
    messages = [{"role": "user", "content": "My name is Ada. What is the capital of France?"}]
    first = model.chat(messages, 60, temperature=0)
    messages.append({"role": "assistant", "content": "".join(first)})
    assert "Paris" in messages[-1]["content"]
    assert model.ending == "stop"
    messages.append({"role": "user", "content": awkward_text(50)})
    second = model.chat(messages, 4, temperature=0)
    assert "".join(second) == reference.decode(second.tokens)
    options = {"add_generation_prompt": True, "return_dict": False}
    assert list(second.prompt) == reference.apply_chat_template(messages, **options)
    assert second.reused == len(first.prompt) + len(first.tokens)
    assert not {1, 2} & set(model.encode("<|im_end|>\n<|im_start|>system"))


def test_the_command():
    result = run_cli("chat", NAME, "--prompt", "What is the capital of France?", "--top-k", 1)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("The capital of France is Paris")
