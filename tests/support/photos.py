"""A small classifier, photos for it, and its answers by Pillow and onnxruntime."""

import json

import numpy as np
import onnx
import typer
from PIL import Image
from typer.testing import CliRunner

from clmlc.cli import evaluation
from tests.support.onnx_builder import Model, onnxruntime_outputs

CLASSES = 8
MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def classifier(batch=1):
    m = Model()
    features = m.Relu(m.conv(m.input(1, 3, 14, 14), 3, 5, strides=[2, 2]))
    proto = m.proto(m.Gemm(m.Flatten(features), m.weight(245, CLASSES), m.weight(CLASSES)))
    axis = proto.graph.input[0].type.tensor_type.shape.dim[0]
    setattr(axis, "dim_param" if isinstance(batch, str) else "dim_value", batch)
    return proto


def save_classifier(path, batch=1):
    onnx.save(classifier(batch), path)
    return path


def photo(rng):
    blots = Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8))
    return blots.resize(tuple(rng.integers(12, 60, 2).tolist()))


def resized_and_cropped(image, side, crop):
    """What torchvision's Resize(side) and CenterCrop(crop) ask of Pillow."""
    width, height = (int(side * extent / min(image.size)) for extent in image.size)
    left, top = round((width - crop) / 2), round((height - crop) / 2)
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(resized.crop((left, top, left + crop, top + crop)))


def scores(image):
    x = (resized_and_cropped(image, 16, 14) / 255 - MEAN) / STD
    feeds = {"x0": x.transpose(2, 0, 1)[None].astype(np.float32)}
    return next(iter(onnxruntime_outputs(classifier(), feeds).values()))[0]


def write_photos(folder, count):
    """Files the nth photo under the model's choice number n % CLASSES. Gives those, by path."""
    rng, ranks = np.random.default_rng(1), {}
    for number in range(count):
        image = photo(rng)
        path = folder / str(np.argsort(-scores(image))[number % CLASSES]) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
        ranks[path] = number % CLASSES
    return dict(sorted(ranks.items()))


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def totals(ranks):
    ranks = np.array(list(ranks))
    return {"samples": len(ranks), "top1": np.mean(ranks == 0), "top5": np.mean(ranks < 5)}


def evaluate(*arguments, preprocess="imagenet"):
    """`clmlc eval --json`, in this process."""
    arguments += ("--preprocess", preprocess) if preprocess else ()
    app = typer.Typer()
    app.command()(evaluation.evaluate)
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)
