"""Finds the preprocessing that a model's own metadata asks for."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from clmlc.frontends.formats import format_of

if TYPE_CHECKING:
    import onnx

_ONNX_CHANNELS = {"rgb8": "rgb", "bgr8": "bgr"}
_ONNX_RANGES: dict[str, dict[str, Any]] = {
    "nominalrange_0_255": {"scale": 1},
    "normalized_0_1": {"scale": "1/255"},
    "normalized_1_1": {"scale": "2/255", "mean": 1},
    "nominalrange_16_235": {"scale": "219/255", "mean": -16},
}


def declared_pipelines(model: object) -> dict[str, str]:
    """Of a model that has been imported: as text, by the inputs for which metadata settles it.

    No format tells how to crop. Stretching loses nothing of a photo, and a place in the result is
    the same share of the photo's sides.
    """
    return {
        name: " ".join(["resize=stretch", *(f"{key}={_text(v)}" for key, v in fields.items())])
        for name, fields in _fields(model).items()
    }


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ",".join(f"{n:.8g}" for n in np.ravel(value))


def _fields(model: Any) -> dict[str, dict[str, Any]]:
    if "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto):
        return _from_onnx(model)
    kind = format_of(Path(model)) if isinstance(model, str | os.PathLike) else None
    if kind == "onnx":
        from clmlc.frontends.onnx.reading import read_structure

        return _from_onnx(read_structure(Path(model)))
    if kind == "tflite":
        from clmlc.frontends.tflite.metadata import declared_fields

        return declared_fields(Path(model))
    return {}


def _from_onnx(model: "onnx.ModelProto") -> dict[str, dict[str, Any]]:
    """The properties hold for whatever is marked as an image; if nothing is, for the inputs."""
    said = {entry.key.lower(): entry.value.lower() for entry in model.metadata_props}
    channels = _ONNX_CHANNELS.get(said.get("image.bitmappixelformat", ""))
    levels = _ONNX_RANGES.get(said.get("image.nominalpixelrange", ""))
    if not (channels and levels and said.get("image.colorspacegamma", "srgb") == "srgb"):
        return {}
    ports = [*model.graph.input, *model.graph.output]
    images = [port.name for port in ports if port.type.denotation.upper() == "IMAGE"]
    return {
        port.name: {**levels, "channels": channels}
        for port in model.graph.input
        if len(port.type.tensor_type.shape.dim) == 4 and (port.name in images or not images)
    }
