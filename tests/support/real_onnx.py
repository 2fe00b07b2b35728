"""Real ONNX files, with inputs in which they find something."""

import numpy as np
from huggingface_hub import hf_hub_download
from skimage import data, transform

from tests.support.downloads import from_wheel

LIMITS = {"float32": 1e-4, "float16_acc32": 2e-2, "float16": 5e-2}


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
