"""The tensors of a folder, in one safetensors file or in shards."""

import json
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from attrs import evolve
from safetensors import SafetensorError, safe_open

from clmlc.errors import ModelError
from clmlc.frontends.formats import refuse_non_model
from clmlc.frontends.language.config import CONFIG, read_json
from clmlc.frontends.language.gguf_file import choice_among
from clmlc.frontends.language.outline import StoredTensor
from clmlc.frontends.weight_files import Extent, find_weights, lazy_tensor
from clmlc.graph import Node, Shape, constant
from clmlc.ops.cast_and_select import cast
from clmlc.ops.derived import derived

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LENGTH_BYTES = 8


def no_safetensors(model: object, files: Iterable[str]) -> ModelError:
    advice = choice_among(model, files) or (
        "clmlc reads no pickled weights, such as pytorch_model.bin. Load the model in "
        "transformers, and write it with save_pretrained."
    )
    return ModelError(f"{model} has no {WEIGHTS}, and no {INDEX}. {advice}")


def shards_in(index: Path) -> list[str]:
    listing = read_json(index)
    names = list(listing.section("weight_map").values.values())
    if not names or not all(isinstance(name, str) for name in names):
        raise listing.wrong("weight_map", "the file of each tensor")
    return sorted(set(names))


def stored_in(folder: Path) -> dict[str, StoredTensor]:
    if os.path.lexists(folder / WEIGHTS):
        names = [WEIGHTS]
    elif os.path.lexists(folder / INDEX):
        names = shards_in(folder / INDEX)
    else:
        raise no_safetensors(folder, (path.name for path in folder.glob("*")))
    stored: dict[str, StoredTensor] = {}
    for name in names:
        own = _stored_in_file(folder / name, find_weights(folder / CONFIG, name, 0, None))
        for twice in own.keys() & stored.keys():
            raise ModelError(f"Two files of {folder} hold {twice!r}. Get the model again.")
        stored |= own
    return stored


def _stored_in_file(path: Path, file: Extent) -> dict[str, StoredTensor]:
    """The library checks the header, but does not tell where a tensor lies."""
    try:
        safe_open(file.path, "numpy")
    except (SafetensorError, OSError) as error:
        refuse_non_model(path, file.part(0, min(file.nbytes, 512)).read())
        raise ModelError(f"{path} is damaged or cut short: {error}. Download it again.") from error
    length = int.from_bytes(file.part(0, _LENGTH_BYTES).read(), "little")
    header = json.loads(file.part(_LENGTH_BYTES, length).read())
    header.pop("__metadata__", None)
    data, stored = file.part(_LENGTH_BYTES + length, None), {}
    for name, facts in header.items():
        (start, end), shape = facts["data_offsets"], tuple(facts["shape"])
        load = partial(_tensor, path, name, data.part(start, end - start), shape, facts["dtype"])
        stored[name] = StoredTensor(shape, load)
    return stored


def _tensor(path: Path, name: str, extent: Extent, shape: Shape, kind: str) -> Node:
    if kind not in _TYPES:
        raise ModelError(
            f"The tensor {name!r} of {path} has the type {kind}, which clmlc does not support. "
            f"It reads {', '.join(_TYPES)}."
        )
    content = lazy_tensor(extent, shape, _TYPES[kind])
    stored = constant(content or np.frombuffer(extent.read(), _TYPES[kind]).reshape(shape))
    return evolve(derived(cast(stored, "float32")), name=name)
