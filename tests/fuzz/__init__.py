"""Differential fuzzing: random ONNX graphs, compiled at random settings, against onnxruntime."""
