"""A photo as `--input`."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from attrs import evolve

from clmlc import ir
from clmlc.errors import ClmlcWarning
from clmlc.graph import Array
from clmlc.plan import Tensor
from clmlc.plan.artifact import is_artifact
from clmlc.preprocess.graphs import settle_for
from clmlc.preprocess.pipeline import Pipeline
from clmlc.preprocess.text import as_pipeline
from clmlc.tools.photos import frame_inputs, holds_photo, read_photo


def pipeline_for(text: str | None, model: Path, input_file: Path | None) -> Pipeline | None:
    """What to compile in. Frames have the photo's size, so that the device resizes it."""
    if input_file is None or not holds_photo(input_file):
        return None if text is None else as_pipeline(text)
    if is_artifact(model):
        return None
    pipeline, photo = _requested(text), read_photo(input_file)
    step = 2 if pipeline.format.startswith("nv21") else 1
    height, width = (max(side - side % step, step) for side in (photo.height, photo.width))
    return evolve(pipeline, frame=pipeline.frame or (height, width))


def photo_inputs(
    path: Path, inputs: Sequence[Tensor], own: Pipeline | None, text: str | None
) -> dict[str, Array]:
    """The photo, all through the batch. A module with no pipeline of its `own` gets it prepared."""
    if own and text is not None and not _agree(as_pipeline(text), own):
        message = "The module has another pipeline compiled in, so --preprocess cannot change it."
        warnings.warn(message, ClmlcWarning, stacklevel=1)
    pipeline = own or settle_for(_requested(text), inputs)
    (fed,) = (tensor for tensor in inputs if tensor.name == pipeline.input)
    shares = frame_inputs(read_photo(path), pipeline)
    arrays = {name: np.stack([share] * fed.shape[0]) for name, share in shares.items()}
    if own:
        return arrays
    alone = pipeline.function(fed.shape[0], fed.dtype)
    return {fed.name: ir.interpret(alone, {"frame": arrays.pop(fed.name), **arrays})["image"]}


def _requested(text: str | None) -> Pipeline:
    if text is None:
        message = "Preparing the photo as for ImageNet. --preprocess says how, if that is wrong."
        warnings.warn(message, ClmlcWarning, stacklevel=1)
    return as_pipeline("imagenet" if text is None else text)


def _agree(asked: Pipeline, settled: Pipeline) -> bool:
    left_open = [name for name in ("frame", "size", "layout", "input") if not getattr(asked, name)]
    return evolve(asked, **{name: getattr(settled, name) for name in left_open}) == settled


def best_classes(input_file: Path | None, output: Array) -> list[int]:
    """The first five, if this is a photo's row of scores."""
    if not (input_file and holds_photo(input_file) and output.ndim == 2 and min(output.shape) > 0):
        return []
    return np.argsort(-output[0].astype(np.float64), kind="stable")[:5].tolist()
