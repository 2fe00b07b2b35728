"""Imports ONNX models. Each module of converters registers its ops as it is imported."""

from clmlc.frontends.onnx import arithmetic, layers, shaping
from clmlc.frontends.onnx.importer import from_onnx
from clmlc.frontends.onnx.reading import read_onnx

__all__ = ["arithmetic", "from_onnx", "layers", "read_onnx", "shaping"]
