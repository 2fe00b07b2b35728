"""Translates with t5-small: two entries on one copy of the weights, and a cache that is state.

python examples/translate.py "translate English to German: The house is wonderful."
"""

import sys

import torch
from transformers import AutoTokenizer, T5ForConditionalGeneration

import clmlc

MODEL, MOST_TOKENS = "google-t5/t5-small", 64


class Half(torch.nn.Module):
    """A tensor that one half changes becomes state on the device, and the other half sees it."""

    def __init__(self, t5, cache):
        super().__init__()
        self.t5, self.cache = t5, cache

    def heads(self, x):
        return x.unflatten(1, (self.t5.config.num_heads, -1)).transpose(0, 1)

    def attend(self, layer, x, keys, values, bias):
        weights = (self.heads(layer.q(x)) @ keys.transpose(1, 2) + bias).softmax(-1)
        return layer.o((weights @ values).transpose(0, 1).flatten(1))


class Encoder(Half):
    def forward(self, tokens, mask):
        text = self.t5.encoder(tokens, mask).last_hidden_state[0]
        for block, kept in zip(self.t5.decoder.block, self.cache["layers"], strict=True):
            kept["text_keys"].copy_(self.heads(block.layer[1].EncDecAttention.k(text)))
            kept["text_values"].copy_(self.heads(block.layer[1].EncDecAttention.v(text)))
        self.cache["padding"].copy_(torch.where(mask == 1, 0, -torch.inf))


class Decoder(Half):
    def forward(self, token):
        decoder, position = self.t5.decoder, self.cache["position"]
        bias = decoder.block[0].layer[0].SelfAttention.compute_bias(MOST_TOKENS, MOST_TOKENS)
        bias = bias[0, :, position].masked_fill(torch.arange(MOST_TOKENS) > position, -torch.inf)
        x = decoder.embed_tokens(token)
        for block, kept in zip(decoder.block, self.cache["layers"], strict=True):
            own, cross, feed_forward = block.layer
            y, layer = own.layer_norm(x), own.SelfAttention
            kept["keys"][:, position] = self.heads(layer.k(y))
            kept["values"][:, position] = self.heads(layer.v(y))
            x = x + self.attend(layer, y, kept["keys"], kept["values"], bias)
            text = kept["text_keys"], kept["text_values"], self.cache["padding"]
            x = feed_forward(x + self.attend(cross.EncDecAttention, cross.layer_norm(x), *text))
        position += 1
        return self.t5.lm_head(decoder.final_layer_norm(x)).argmax(-1)


t5 = T5ForConditionalGeneration.from_pretrained(MODEL).eval()
tokenizer, config = AutoTokenizer.from_pretrained(MODEL), t5.config
if any(len(tokenizer.encode(text)) > MOST_TOKENS for text in sys.argv[1:]):
    sys.exit(f"A text has more than {MOST_TOKENS} tokens. Split it, or raise MOST_TOKENS.")

shape, names = (config.num_heads, MOST_TOKENS, config.d_kv), "keys values text_keys text_values"
cache = {
    "layers": [{name: torch.zeros(shape) for name in names.split()} for _ in t5.decoder.block],
    "padding": torch.zeros(1, MOST_TOKENS),
    "position": torch.tensor([0]),
}
ones = torch.ones(1, MOST_TOKENS, dtype=torch.int64)
module = clmlc.compile(
    {"encoder": Encoder(t5, cache), "decoder": Decoder(t5, cache)},
    example_inputs={"encoder": (ones, ones), "decoder": torch.tensor([0])},
)

for text in sys.argv[1:]:
    given = tokenizer(text, padding="max_length", max_length=MOST_TOKENS, return_tensors="np")
    module.reset()
    module.entry("encoder").run({"tokens": given.input_ids, "mask": given.attention_mask})
    tokens = [config.decoder_start_token_id]
    while tokens[-1] != config.eos_token_id and len(tokens) <= MOST_TOKENS:
        tokens.append(module.entry("decoder").run({"token": tokens[-1:]})["output"].item())
    print(tokenizer.decode(tokens, skip_special_tokens=True))
