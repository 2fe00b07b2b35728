"""Language models: from a hub name or a GGUF file to text."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clmlc.llm.generation import ContextFullError, Generation
    from clmlc.llm.loading import load
    from clmlc.llm.model import Model

__all__ = ["ContextFullError", "Generation", "Model", "load"]

# Imported on first use, so that the command line starts quickly.
_HOMES = {
    "ContextFullError": "generation",
    "Generation": "generation",
    "Model": "model",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
