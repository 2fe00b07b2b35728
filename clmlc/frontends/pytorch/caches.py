"""The objects in which Hugging Face models keep keys and values, and which export cannot take."""

import sys
from typing import Any

from torch.utils import _pytree as pytree

from clmlc.errors import ModelError


def _is_cache(value: object) -> bool:
    """Imports nothing: whoever has such an object has imported its module."""
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def _holds_cache(tree: object) -> bool:
    return any(map(_is_cache, pytree.tree_leaves(tree)))


def left_out(result: Any) -> Any:
    """Most models return one unasked, and each has its own places for the setting to stop that."""
    return (
        pytree.tree_map_only(_is_cache, lambda _: None, result) if _holds_cache(result) else result
    )


def refuse_any(tree: object, role: str) -> None:
    if _holds_cache(tree):
        raise ModelError(
            f"A cache object cannot be {role}. Leave past_key_values and use_cache out of "
            "example_inputs, or wrap the model in a module that takes and returns the keys and "
            "values as tensors."
        )
