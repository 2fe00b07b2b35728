"""Imports ONNX models. Each module of converters registers its ops as it is imported."""

from clmlc.frontends.onnx import (
    arithmetic,
    control,
    indexing,
    layers,
    norms,
    quantized,
    recurrent,
    sequences,
    shaping,
    signal,
)
from clmlc.frontends.onnx.importer import from_onnx
from clmlc.frontends.onnx.reading import read_onnx

__all__ = [
    "arithmetic", "control", "from_onnx", "indexing", "layers", "norms", "quantized", "read_onnx",
    "recurrent", "sequences", "shaping", "signal",
]  # fmt: skip
