"""The benchmark's networks, with seeded weights, exported where the benchmark runs."""

import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks.architectures import ARCHITECTURES
from benchmarks.names import SELFIE
from clmlc.files import cache_directory

RECORDS = Path(__file__).with_name("records")
BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d)
_SIDES = {"inception_v3": 299, "ssdlite": 320, "deeplabv3": 512, "decoder": 32}


def inputs_of(name: str, seed: int = 0) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    if name == "minilm":
        mask = (np.arange(128) < 120).astype(np.int64)[None]
        return {"tokens": random.integers(30000, size=(1, 128)), "mask": mask}
    if name == SELFIE:
        return {"input_1": random.random((1, 256, 256, 3), np.float32)}
    if name == "wav2vec2":
        return {"input": random.standard_normal((1, 30 * 16000), np.float32)}
    side, channels = _SIDES.get(name, 224), 4 if name == "decoder" else 3
    batch = 16 if name.endswith("_batch16") else 1
    # Blotches of colour: pure noise looks the same to a pooled classifier whatever its seed.
    coarse = torch.from_numpy(random.standard_normal((batch, channels, 4, 4), np.float32))
    blotches = torch.nn.functional.interpolate(coarse, side).numpy()
    return {"input": blotches + 0.5 * random.standard_normal(blotches.shape, np.float32)}


def torch_network(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    if name in ARCHITECTURES:
        network = ARCHITECTURES[name]()
    else:
        import torchvision

        options = {"aux_logits": False, "init_weights": False} if name == "inception_v3" else {}
        network = torchvision.models.get_model(name.removesuffix("_batch16"), **options)
    if name in ("vit_b_16", "deit_s"):
        torch.nn.init.normal_(network.heads.head.weight, std=0.02)
    return _calibrated(_with_biases(network), name.removesuffix("_batch16"))


def _with_biases(network: torch.nn.Module) -> torch.nn.Module:
    """Zero biases would hide a fault in adding them, and let an exporter merge equal tensors."""
    for layer in network.modules():
        if isinstance(getattr(layer, "bias", None), torch.Tensor):
            is_norm = isinstance(layer, BATCH_NORMS)
            torch.nn.init.normal_(layer.bias, 0.5 if is_norm else 0, 0.05)
    return network


def _calibrated(network: torch.nn.Module, name: str) -> torch.nn.Module:
    """Sets the batch-norm statistics from data, so that the signal neither dies nor explodes."""
    norms = [layer for layer in network.eval().modules() if isinstance(layer, BATCH_NORMS)]
    for layer in norms:
        layer.momentum = None
        layer.train()
    if norms:
        with torch.no_grad():
            network(torch.cat([torch.from_numpy(inputs_of(name, n)["input"]) for n in (1, 2, 3)]))
    return network.eval()


def model_file(name: str) -> Path:
    """Exports the network to the cache, once."""
    path = cache_directory() / "benchmarks" / f"{name}.{'tflite' if name == SELFIE else 'onnx'}"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    if name == SELFIE:
        from tests.support.downloads import from_wheel

        member = "mediapipe/modules/selfie_segmentation/selfie_segmentation.tflite"
        partial.write_bytes(from_wheel("mediapipe==0.10.14", member).read_bytes())
    else:
        inputs = inputs_of(name)
        arguments = tuple(map(torch.from_numpy, inputs.values()))
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                torch_network(name), arguments, partial, input_names=list(inputs),
                output_names=["output"], opset_version=17, dynamo=False,
            )  # fmt: skip
    return partial.rename(path)
