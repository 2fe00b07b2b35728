"""Tells a language model from other models, finds its files and reads them."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from clmlc.errors import ModelError
from clmlc.frontends.foreign import GGUF_MAGIC, is_hub_folder
from clmlc.frontends.formats import format_of
from clmlc.frontends.language.description import LanguageSource

_HUB_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)((?:/\w[^/]*)+\.gguf)?", re.ASCII)
_FILE_NAME = re.compile(
    r".*\.(bin|clmlc|gguf|h5|json|keras|lite|onnx|ort|pb|pt2?|pth|safetensors|task|tflite|zip)",
    re.IGNORECASE,
)
_EXTRA = ("gguf", "huggingface_hub", "jinja2", "safetensors", "tokenizers")


def require_extra() -> None:
    if not all(map(find_spec, _EXTRA)):
        raise ModelError(
            'Language models need clmlc\'s `llm` extra. In the checkout, run: pip install ".[llm]"'
        )


def is_hub_name(model: object) -> bool:
    """Text such as `owner/model`, unless it looks like a path: then a slip is no download."""
    if not (isinstance(model, str) and (match := _HUB_NAME.fullmatch(model))):
        return False
    return not (os.path.lexists(match[1]) or _FILE_NAME.fullmatch(match[2]))


def is_language_model(model: object) -> bool:
    """A hub name, a folder with a config.json or a GGUF file. A compiled one is a module."""
    if not isinstance(model, str | os.PathLike):
        return False
    return is_hub_name(model) or is_hub_folder(Path(model)) or _is_gguf(Path(model))


def _is_gguf(path: Path) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as stream:
        return stream.read(len(GGUF_MAGIC)) == GGUF_MAGIC


def located(model: object) -> Path:
    """Its folder or file. A hub name is downloaded, unless the cache has it."""
    if not isinstance(model, str | os.PathLike):
        raise ModelError(
            "Give a language model as a name on Hugging Face, a folder or a GGUF file, not as a "
            f"{type(model).__name__}."
        )
    if not (is_hub_name(model) or os.path.lexists(model)):
        raise ModelError(
            f"There is no such file or folder as {model}. Check the path. Name a model on Hugging "
            "Face as OWNER/MODEL or OWNER/MODEL/FILE.gguf, from a folder that has no OWNER in it."
        )
    if not is_language_model(model):
        format_of(Path(model))
        raise ModelError(
            f"{model} is no language model. Give a name on Hugging Face, a folder with a "
            "config.json, or a GGUF file."
        )
    require_extra()
    if not is_hub_name(model):
        return Path(model)
    from clmlc.frontends.language.hub import downloaded

    return downloaded(str(model))


def read(path: Path) -> LanguageSource:
    """The weights stay in their files."""
    path = located(path)
    from clmlc.frontends.language import folder_model, gguf_model

    return (folder_model if path.is_dir() else gguf_model).read_model(path)
