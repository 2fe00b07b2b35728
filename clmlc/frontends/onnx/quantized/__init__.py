"""Converters for quantised ops. Integers are what is stored; the arithmetic is in float."""

from clmlc.frontends.onnx.quantized import blocks, dynamic, linear

__all__ = ["blocks", "dynamic", "linear"]
