"""A real model's text, against transformers and llama.cpp."""

import json

import pytest

import clmlc.llm
from clmlc.frontends.language.sources import located
from clmlc.frontends.language.vocabulary import text_of_folder
from tests.support.processes import run_cli
from tests.support.vocabularies import awkward_text, check_against_llama_cpp

pytestmark = [pytest.mark.slow, pytest.mark.heavy]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.needs("llama-tokenize")
def test_ids_are_those_of_llama_cpp(tmp_path):
    definition = json.loads(text_of_folder(located(NAME))["tokenizer.json"])
    vocabulary, special = definition["model"]["vocab"], len(definition["added_tokens"])
    merges = [x if isinstance(x, str) else " ".join(x) for x in definition["model"]["merges"]]
    own = {"model": "gpt2", "pre": "smollm", "tokens": sorted(vocabulary, key=vocabulary.get)}
    own |= {"merges": merges, "token_type": [3] * special + [1] * (len(vocabulary) - special)}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    check_against_llama_cpp(metadata, f"<|im_start|>{awkward_text(20_000)}<|im_end|>", tmp_path)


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
