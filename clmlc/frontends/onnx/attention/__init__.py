"""Converters for the attention ops of ONNX and of onnxruntime, and for their positions."""

from clmlc.frontends.onnx.attention import grouped, multi_head, positions, standard  # noqa: F401
