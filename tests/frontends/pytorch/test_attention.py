"""PyTorch's attention layers, directly and through its ONNX exporter, are one launch each."""

import io
import math

import onnx
import pytest

import clmlc
from clmlc.testing import assert_close
from tests.support.attention_layers import assert_fused, assert_linear
from tests.support.pytorch import Call, check, functional, nn, torch
from tests.support.sweeps import mostly_slow

LONG = 2051
"""Constants of this side are not folded."""
sdpa = functional.scaled_dot_product_attention


def heads(tokens, shared=4, queries=None):
    sides = ((4, queries or tokens, 5), (shared, tokens, 5), (shared, tokens, 3))
    return tuple(torch.randn(1, *side) for side in sides)


def real(tokens):
    return torch.arange(tokens)[None] < tokens - 3


def past(tokens):
    return torch.ones(tokens, tokens, dtype=torch.bool).tril()


def with_biases(layer):
    for name, parameter in layer.named_parameters():
        if "bias" in name:
            nn.init.uniform_(parameter, -0.5, 0.5)
    return layer.eval()


def multi_head(n, need_weights):
    def run(x, seen, layer):
        masks = {"key_padding_mask": ~seen, "attn_mask": ~past(n)}
        return layer(x, x, x, need_weights=need_weights, **masks)[0]

    layer = with_biases(nn.MultiheadAttention(10, 2, batch_first=True))
    return Call(run, layer=layer), torch.randn(1, n, 10), real(n)


def encoder(n):
    layer = nn.TransformerEncoderLayer(10, 2, 12, batch_first=True)
    layers = with_biases(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    model = Call(lambda x, seen, layers: layers(x, src_key_padding_mask=~seen), layers=layers)
    return model, torch.randn(1, n, 10), real(n)


def by_hand(q, k, v):
    scores = q @ k.transpose(-1, -2) / math.sqrt(5)
    hidden = torch.ones(scores.shape[-2:]).tril() == 0
    return scores.masked_fill(hidden, -math.inf).softmax(-1) @ v


def groups_in_an_einsum(q, k, v):
    scores = torch.einsum("bkgth,bksh->bkgts", q.reshape(1, 2, 2, -1, 5), k)
    weights = scores.masked_fill(~past(k.shape[2]), -1e30).softmax(-1)
    return torch.einsum("bkgts,bksh->bkgth", weights, v)


def blind_rows(q, k, v, seen):
    return sdpa(q, k, v, seen.flip(1) & past(k.shape[2]))


def nan_to_num(q, k, v, seen):
    scores = (q @ k.transpose(-1, -2)).masked_fill(~(seen.flip(1) & past(k.shape[2])), -math.inf)
    return scores.softmax(-1).nan_to_num() @ v


LAYERS = {
    "grouped": lambda n: (Call(lambda *x: sdpa(*x, is_causal=True, enable_gqa=True)), *heads(n, 2)),
    "multi_head": lambda n: multi_head(n, True),
    "by_hand": lambda n: (Call(by_hand), *heads(n)),
    "blind_rows": lambda n: (Call(blind_rows), *heads(n), real(n)),
    "causal": lambda n: (Call(lambda *x: sdpa(*x, is_causal=True)), *heads(n, queries=n - 4)),
    "one_query": lambda n: (Call(sdpa), *heads(n, queries=1), torch.randn(4, 1, n)),
    "multi_head_sdpa": lambda n: multi_head(n, False),
    "encoder": encoder,
    "nan_to_num": lambda n: (Call(nan_to_num), *heads(n), real(n)),
    "einsum": lambda n: (Call(groups_in_an_einsum), *heads(n, 2)),
}


@mostly_slow("name, tokens", [(name, n) for n in (13, LONG) for name in LAYERS], quick=[0, 1, 3])
def test_layers(name, tokens):
    module = check(*LAYERS[name](tokens))
    assert_fused(module, 1 + (name == "encoder"), name not in ("one_query", "encoder", "einsum"))
    if tokens == LONG:
        assert_linear(module, tokens)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [14, 20])
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "grouped"])
def test_exported_layers(name, opset):
    (model, *xs), file = LAYERS[name](13), io.BytesIO()
    torch.onnx.export(model.eval(), tuple(xs), file, opset_version=opset, dynamo=False)
    module = clmlc.compile(onnx.load_from_string(file.getvalue()))
    assert_close(module(*xs), model(*xs).detach(), 1e-5)
    assert_fused(module, 1 + (name == "encoder"))


SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
GROUPED = {"num_key_value_heads": 1, "intermediate_size": 12}
FAMILIES = {
    "bert": {"intermediate_size": 12},
    "gpt2": {},
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 5},
    "gemma2": {**GROUPED, "sliding_window": 5, "head_dim": 8},
    "t5": {"d_kv": 8, "d_ff": 12},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "precision"), [(13, "float32"), (LONG, "float32"), (301, "float16_acc32")]
)
@pytest.mark.parametrize(
    ("family", "code"),
    [(family, "eager") for family in FAMILIES] + [(family, "sdpa") for family in [*FAMILIES][:4]],
)
def test_transformers(family, code, tokens, precision):
    from transformers import AutoConfig, AutoModel

    settings = {"max_position_embeddings": tokens, "use_cache": False, "pad_token_id": 0}
    config = AutoConfig.for_model(family, **SMALL, **FAMILIES[family], **settings)
    config.initializer_range = 0.3
    model = with_biases(AutoModel.from_config(config, attn_implementation=code))
    model = Call(
        lambda ids, seen, body: body(input_ids=ids, attention_mask=seen).last_hidden_state,
        body=model.encoder if family == "t5" else model,
    )
    module = check(
        model,
        torch.randint(50, (1, tokens)),
        real(tokens).long(),
        precision=precision,
        tolerance=5e-5 if precision == "float32" else 1e-2,
    )
    assert_fused(module, 2)
    if tokens == LONG:
        assert_linear(module, tokens)


@pytest.mark.slow
@pytest.mark.parametrize("code", ["eager", "sdpa"])
def test_whisper(code):
    from transformers import AutoModel, WhisperConfig

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 12}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = WhisperConfig(
        vocab_size=50, num_mel_bins=5, d_model=12, max_source_positions=21, **sizes, **ids
    )
    config.use_cache, config.init_std = False, 0.3
    model = Call(
        lambda sound, ids, body: body(sound, decoder_input_ids=ids).last_hidden_state,
        body=with_biases(AutoModel.from_config(config, attn_implementation=code)),
    )
    assert_fused(check(model, torch.randn(1, 5, 42), torch.randint(50, (1, 7))), 3)
