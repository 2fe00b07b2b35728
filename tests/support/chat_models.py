"""A seeded Llama of one layer with a tokenizer, and the same model in NumPy."""

import functools
import json

import numpy as np
from attrs import evolve
from safetensors.numpy import save_file

import clmlc.llm
from clmlc.plan import artifact
from clmlc.plan.blobs import Blob
from tests.support.vocabularies import CHATML, sentencepiece, write_tokenizer

CONTEXT, STOP = 160, 4
OPTIONS = {"context": CONTEXT, "target": "opencl", "precision": "float32"}
_WIDTH, _HIDDEN = 16, 24


@functools.cache
def _weights(seed):
    rng, rows = np.random.default_rng(seed), sentencepiece().get_vocab_size() + 3
    shapes = {"embed_tokens": (rows, _WIDTH), "lm_head": (rows, _WIDTH)}
    shapes |= {f"self_attn.{x}_proj": (_WIDTH, _WIDTH) for x in "qkvo"}
    shapes |= {f"mlp.{x}_proj": (_HIDDEN, _WIDTH) for x in ("gate", "up")}
    shapes |= {"mlp.down_proj": (_WIDTH, _HIDDEN)}
    weights = {name: rng.standard_normal(shape) / 2 for name, shape in shapes.items()}
    for name in ("norm", "input_layernorm", "post_attention_layernorm"):
        weights[name] = 1 + rng.standard_normal(_WIDTH) / 8
    # No answer ends by itself, unless a test chooses a stop token.
    weights["lm_head"][STOP] = 0
    return {name: array.astype(np.float32) for name, array in weights.items()}


def write_model(folder, seed=0, template=CHATML):
    weights = _weights(seed)
    write_tokenizer(folder, sentencepiece(), template)
    homes = {"lm_head": "", "embed_tokens": "model.", "norm": "model."}
    named = {f"{homes.get(n, 'model.layers.0.')}{n}.weight": x for n, x in weights.items()}
    save_file(named, folder / "model.safetensors")
    sizes = {"hidden_size": _WIDTH, "intermediate_size": _HIDDEN, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "vocab_size": len(weights["lm_head"])}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "eos_token_id": STOP}
    (folder / "config.json").write_text(json.dumps({**config, **sizes, "rms_norm_eps": 1e-6}))
    return folder


@functools.cache
def saved_model(scratch):
    """Give the session's base folder. The cache of compiled models serves the other workers."""
    path = scratch / "chat.clmlc"
    clmlc.llm.load(write_model(scratch / "chat-model"), **OPTIONS).save(path)
    return path


def with_attachments(path, copy, changes):
    """A copy of a saved model. None removes an attachment."""
    whole = artifact.load(path)
    blobs = {**whole.attachments, **{n: x and Blob.of(x) for n, x in changes.items()}}
    artifact.save(evolve(whole, attachments={n: x for n, x in blobs.items() if x}), copy)
    return copy


def expected_logits(ids, seed=0):
    w, count = {name: x.astype(np.float64) for name, x in _weights(seed).items()}, len(ids)

    def normed(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[name]

    def turned(x):
        angles = np.arange(count)[:, None] * 1e4 ** -(np.arange(0, _WIDTH, 2) / _WIDTH)
        pairs = (x[:, : _WIDTH // 2] + 1j * x[:, _WIDTH // 2 :]) * np.exp(1j * angles)
        return np.hstack([pairs.real, pairs.imag])

    x = w["embed_tokens"][list(ids)]
    q, k, v = (normed(x, "input_layernorm") @ w[f"self_attn.{n}_proj"].T for n in "qkv")
    chances = np.tril(np.exp(turned(q) @ turned(k).T / _WIDTH**0.5))
    x = x + chances / chances.sum(-1, keepdims=True) @ v @ w["self_attn.o_proj"].T
    gate, up = (
        normed(x, "post_attention_layernorm") @ w[f"mlp.{n}_proj"].T for n in ("gate", "up")
    )
    x = x + (gate / (1 + np.exp(-gate)) * up) @ w["mlp.down_proj"].T
    return normed(x, "norm") @ w["lm_head"].T


def expected_tokens(prompt, count):
    """The greedy ones."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(expected_logits(ids)[-1].argmax()))
    return ids[len(prompt) :]


def expected_answer(turns, count):
    """To the texts of the user and the assistant in turn, with the template spelled out."""
    roles = ["system"] * (len(turns) % 2 == 0) + ["user", "assistant"] * len(turns)
    pairs = zip(roles, turns, strict=False)
    text = "".join(f"<|im_start|>{role}\n{turn.strip()}<|im_end|>\n" for role, turn in pairs)
    prompt = sentencepiece().encode(f"<s>{text}<|im_start|>assistant\n", add_special_tokens=False)
    return sentencepiece().decode(expected_tokens(prompt.ids, count))
