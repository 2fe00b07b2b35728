"""The PyTorch frontend. Importing a module of converters fills `CONVERTERS`.

Only `programs` and `importer` need torch, and they are imported on use.
"""

from clmlc.frontends.pytorch import arithmetic, indexing, layers, reductions, shaping  # noqa: F401
from clmlc.frontends.pytorch.registry import CONVERTERS

__all__ = ["CONVERTERS"]
