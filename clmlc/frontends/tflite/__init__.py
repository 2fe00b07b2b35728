"""The TFLite frontend. Importing a module of converters fills `CONVERTERS`."""

from clmlc.frontends.tflite import arithmetic, detection, layers, shaping  # noqa: F401
from clmlc.frontends.tflite.importer import from_tflite
from clmlc.frontends.tflite.registry import CONVERTERS

__all__ = ["CONVERTERS", "from_tflite"]
