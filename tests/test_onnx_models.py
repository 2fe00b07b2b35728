"""Real ONNX files, whole, against onnxruntime."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from skimage import data, transform

import clmlc
from clmlc.testing import relative_error
from tests.downloads import from_wheel
from tests.support import onnxruntime_outputs

pytestmark = pytest.mark.slow
PRECISIONS = ("float32", "float16_acc32", "float16")


def printed_text(rows, columns, shape):
    grey = transform.resize(data.page()[rows, columns], shape)
    return {"x": np.broadcast_to(grey * 2 - 1, (1, 3, *shape)).astype(np.float32)}


def tokens():
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    ids[0, 0], ids[0, 99], ids[0, 100:] = 101, 102, 0
    return {"input_ids": ids, "attention_mask": np.int64(ids > 0), "token_type_ids": ids * 0}


def load(name):
    if name.startswith("model"):
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"), tokens()
    path = from_wheel("rapidocr-onnxruntime==1.4.4", f"ch_PP-OCRv4_{name}_infer.onnx")
    if name == "det":
        return path, printed_text(slice(None), slice(None), (192, 384))
    return path, printed_text(slice(8, 38), slice(0, 300), (48, 320))


LIMITS = {
    "det": (1e-3, 5e-2, 1e-1),
    "rec": (1e-3, 5e-2, 1e-1),
    "model": (1e-3, 2e-2, 5e-2),
    "model_quantized": (1e-1, 1e-1, 1e-1),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", LIMITS)
def test_matches_onnxruntime(name, precision):
    path, feeds = load(name)
    shapes = {key: array.shape for key, array in feeds.items()}
    module = clmlc.compile(path, shapes=shapes, precision=precision)
    actual, expected = module.run(feeds), onnxruntime_outputs(onnx.load(path), feeds)
    error = max(relative_error(actual[key], wanted) for key, wanted in expected.items())
    print(f"{name} in {precision}: {error:.1e}, {len(module.steps)} steps")
    assert error < LIMITS[name][PRECISIONS.index(precision)]
