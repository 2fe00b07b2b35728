"""Logits and greedy tokens of a language model: from transformers, from NumPy and on the device."""

import numpy as np
import pytest

from clmlc.compiler.inputs import initial_state
from clmlc.frontends.language.functions import functions_of
from clmlc.ir import interpret


def in_transformers(folder, dtype="float32"):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval().requires_grad_(False)


def their_logits(model, tokens):
    import torch

    return model(torch.tensor([list(tokens)])).logits[0].numpy()


def their_greedy_tokens(model, prompt, count):
    """It goes on past a stop token."""
    import torch

    ids = torch.tensor([list(prompt)])
    greedy = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **greedy)[0, -count:].tolist()


def interpreted_logits(decoder, tokens):
    """Of one chunk at most. It builds no kernel."""
    functions = functions_of(decoder, len(tokens), "float32")
    prefill, score = functions["prefill"], functions["score"]
    inputs = {"tokens": np.int32(tokens), "start": np.int32([0]), **initial_state(prefill)}
    hidden = interpret(prefill, inputs)[prefill.updates["hidden"]]
    return _scored(lambda first: interpret(score, {**first, "hidden": hidden}), len(tokens))


def _scored(score, count):
    rows = []
    while len(rows) < count:
        rows.extend(score({"first_row": np.int32([len(rows)])})["logits"])
    return np.array(rows[:count])


def device_logits(module, tokens):
    """The cache then holds the tokens."""
    prefill, logits = module.entry("prefill"), []
    (chunk,) = prefill.inputs[0].shape
    for start in range(0, len(tokens), chunk):
        own = np.int32(tokens[start : start + chunk])
        prefill.run({"tokens": np.pad(own, (0, chunk - len(own))), "start": np.int32([start])})
        logits.append(_scored(module.entry("score").run, len(own)))
    return np.concatenate(logits)


def device_greedy_tokens(module, prompt, count):
    """After `device_logits` of the same prompt."""
    module.set_state({"token": [prompt[-1]], "position": [len(prompt) - 1]})
    return [int(module.entry("decode").run({})["next"][0]) for _ in range(count)]
