"""GGUF files with the shapes of Llama 3, seeded weights and no vocabulary. They are for timing."""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind


class Size(NamedTuple):
    width: int
    layers: int
    heads: int
    key_heads: int
    hidden: int
    vocabulary: int = 128256
    is_tied: bool = True


SIZES = {
    "135M": Size(576, 30, 9, 3, 1536, 49152),
    "1B": Size(2048, 16, 32, 8, 8192),
    "3B": Size(3072, 28, 24, 8, 8192),
    "8B": Size(4096, 32, 32, 8, 14336, is_tied=False),
}
MIXTURES = ("Q4_0", "Q4_K_M")
# By type: where a block has halves, and their values for weights of about 1.
_HALVES = {
    Kind.Q4_0: {0: 0.2},
    Kind.Q5_0: {0: 0.1},
    Kind.Q8_0: {0: 0.013},
    Kind.Q4_K: {0: 0.004, 2: 0.03},
    Kind.Q6_K: {208: 0.0007},
}


def _kind_of(name: str, layer: int, inputs: int, size: Size, mixture: str) -> Kind:
    """As llama-quantize chooses, but Q4_0 is pure."""
    if mixture == "Q4_0":
        return Kind.Q4_0
    eighth = size.layers // 8
    is_outer = layer < eighth or layer >= 7 * size.layers // 8 or (layer - eighth) % 3 == 2
    is_last = name == ("token_embd" if size.is_tied else "output")
    is_fine = is_last or (is_outer and name in ("attn_v", "ffn_down"))
    if inputs % 256:
        return Kind.Q8_0 if is_fine else Kind.Q5_0
    return Kind.Q6_K if is_fine else Kind.Q4_K


def _blocks(random: np.random.Generator, kind: Kind, outputs: int, inputs: int) -> np.ndarray:
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    count = outputs * inputs // weights
    blocks = np.frombuffer(bytearray(random.bytes(count * nbytes)), np.uint8).reshape(count, -1)
    signs = random.choice(np.array([-1, 1], np.float32), (count, 1))
    for place, value in _HALVES[kind].items():
        blocks[:, place : place + 2] = (signs * value / inputs**0.5).astype("<f2").view(np.uint8)
    return blocks.reshape(outputs, -1)


def write(path: Path, size: Size, mixture: str) -> None:
    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama", use_temp_file=True)
    width, keys = size.width, size.width // size.heads * size.key_heads
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_block_count(size.layers)
    writer.add_feed_forward_length(size.hidden)
    writer.add_head_count(size.heads)
    writer.add_head_count_kv(size.key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_count(width // size.heads)
    writer.add_rope_freq_base(5e5)
    writer.add_vocab_size(size.vocabulary)
    writer.add_tokenizer_model("none")

    def add(prefix: str, layer: int, matrices: dict[str, tuple[int, int]], *norms: str) -> None:
        for name, (outputs, inputs) in matrices.items():
            kind = _kind_of(name, layer, inputs, size, mixture)
            blocks = _blocks(random, kind, outputs, inputs)
            writer.add_tensor(f"{prefix}{name}.weight", blocks, raw_dtype=kind)
        for name in norms:
            writer.add_tensor(
                f"{prefix}{name}.weight", random.uniform(0.9, 1.1, width).astype("f4")
            )

    tables = ["token_embd"] if size.is_tied else ["token_embd", "output"]
    add("", 0, dict.fromkeys(tables, (size.vocabulary, width)), "output_norm")
    shapes = dict.fromkeys(("attn_q", "attn_output"), (width, width))
    shapes |= dict.fromkeys(("attn_k", "attn_v"), (keys, width))
    shapes |= dict.fromkeys(("ffn_gate", "ffn_up"), (size.hidden, width))
    shapes["ffn_down"] = (width, size.hidden)
    for layer in range(size.layers):
        add(f"blk.{layer}.", layer, shapes, "attn_norm", "ffn_norm")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
