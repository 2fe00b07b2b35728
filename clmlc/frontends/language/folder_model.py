"""A language model in a folder, as transformers saves it."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from clmlc.errors import ModelError
from clmlc.frontends.language import protocol
from clmlc.frontends.language.config import optional_json, read_config
from clmlc.frontends.language.description import LanguageSource
from clmlc.frontends.language.outline import Outline, Tensors, decoder_of
from clmlc.frontends.language.safetensors_files import stored_in
from clmlc.frontends.language.settings import Settings
from clmlc.frontends.language.vocabulary import text_of_folder
from clmlc.graph import Node
from clmlc.graph.lazy import PIECE_ELEMENTS, all_of, slabs

GENERATION_CONFIG = "generation_config.json"
_NAMES = {
    "attention_norm": "model.layers.{}.input_layernorm",
    "query": "model.layers.{}.self_attn.q_proj",
    "key": "model.layers.{}.self_attn.k_proj",
    "value": "model.layers.{}.self_attn.v_proj",
    "output": "model.layers.{}.self_attn.o_proj",
    "query_norm": "model.layers.{}.self_attn.q_norm",
    "key_norm": "model.layers.{}.self_attn.k_norm",
    "feed_norm": "model.layers.{}.post_attention_layernorm",
    "gate": "model.layers.{}.mlp.gate_proj",
    "up": "model.layers.{}.mlp.up_proj",
    "down": "model.layers.{}.mlp.down_proj",
    "final_norm": "model.norm",
}
_NAMES_WITH_RESULT_NORMS = {
    **_NAMES,
    "attention_result_norm": "model.layers.{}.post_attention_layernorm",
    "feed_norm": "model.layers.{}.pre_feedforward_layernorm",
    "feed_result_norm": "model.layers.{}.post_feedforward_layernorm",
}
_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_UNUSED = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq")
"""What only images pass through, and what old checkpoints kept but transformers computes."""


def read_model(folder: Path) -> LanguageSource:
    outline, config = read_config(folder)
    if (folder / "adapter_config.json").exists() and any(folder.glob("adapter_model.*")):
        raise ModelError(
            f"{folder} also holds an adapter, which clmlc does not apply. Merge it with PEFT's "
            "merge_and_unload() and save to a new folder. If it is merged, remove its files."
        )
    # A multimodal model has its text half under this name, before or after `model.`.
    stored = {
        name.replace("language_model.", "", 1): tensor
        for name, tensor in stored_in(folder).items()
        if not _UNUSED.fullmatch(name)
    }
    tensors = Tensors(folder, stored)
    names = _NAMES_WITH_RESULT_NORMS if outline.architecture.has_result_norms else _NAMES
    tables = _tables(outline, tensors, config.flag("tie_word_embeddings"))
    decoder = decoder_of(outline, tensors, names, *tables)
    text = text_of_folder(folder)
    stops = (
        token for token in _stop_tokens(folder, config, text) if 0 <= token < decoder.vocabulary
    )
    return LanguageSource(decoder, tuple(dict.fromkeys(stops)), text)


def _tables(outline: Outline, tensors: Tensors, is_tied: bool) -> tuple[Node, Node]:
    """The embedding and the output. A tied model may store either, or both."""
    names = [name for name in (_EMBEDDING, _OUTPUT) if name in tensors or not is_tied]
    shape = (outline.vocabulary, outline.width)
    first, *others = (tensors.take(name, shape) for name in names or [_EMBEDDING])
    if not others or (is_tied and _are_equal(first, others[0])):
        return first, first
    return first, others[0]


def _are_equal(first: Node, second: Node) -> bool:
    if not (first.lazy and second.lazy):
        return np.array_equal(first.value, second.value)
    boxes = slabs(all_of(first.shape), PIECE_ELEMENTS)
    return all(np.array_equal(first.lazy.read(box), second.lazy.read(box)) for box in boxes)


def _stop_tokens(folder: Path, config: Settings, text: Mapping[str, bytes]) -> Iterator[int]:
    yield from config.tokens("eos_token_id")
    yield from optional_json(folder / GENERATION_CONFIG).tokens("eos_token_id")
    if text and (end := json.loads(text[protocol.SPECIAL_TOKENS]).get("eos_token")):
        token = Tokenizer.from_buffer(text[protocol.TOKENIZER]).token_to_id(end)
        yield from () if token is None else (token,)
