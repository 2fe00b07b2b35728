"""What `weights=` costs two trained models, and what it saves on the benchmark's networks.

python -m benchmarks.quantisation_quality [--networks resnet18 ...] [--only quality|sizes]
"""

import argparse
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import clmlc
from benchmarks.goals import print_rows
from benchmarks.names import NETWORKS, TITLES
from clmlc.compiler.preparation import prepare
from clmlc.demo import classify, zoo
from clmlc.passes.simplify import simplify
from clmlc.testing import relative_error

MOST_BYTES = {"int8": 0.30, "int4": 0.17}
LEAST_COSINE = 0.999
_SIZED = ("mobilenet_v2", "resnet18", "resnet50", "minilm", "vit_b_16")
_MINILM = "Xenova/all-MiniLM-L6-v2"
_TOKENS = 32
_SENTENCES = (
    "A cat sleeps on the warm bonnet of a parked car.",
    "How do I reset the password of my router?",
    "Shares fell on Monday, after the central bank raised its rate by 0.75%.",
    "thanks!",
    "Plants turn light, water and carbon dioxide into sugar and oxygen.",
    "The 7:42 to Leeds is cancelled; take the bus from platform B instead.",
    "Whisk three eggs with the sugar until pale, then fold in the flour.",
    "She had never seen the sea, and said that it was smaller than she expected.",
    "TypeError: unsupported operand type(s) for +: 'int' and 'str'",
    "Take one tablet twice a day, with food, unless your doctor says otherwise.",
    "Où est la gare, s'il vous plaît ?",
    "best budget phone with a good camera",
)


def resnet18_on_the_photo(weights: str, **options: object) -> tuple[int, int, float]:
    """The float model's class, the class with these weights, and the error of the logits."""
    model = zoo.build_model("resnet18", zoo.pretrained_weights("resnet18"))
    feeds = {"input": classify.load_photo(classify.PHOTO)}
    (exact,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    logits = clmlc.compile(model, weights=weights, **options).run(feeds)["logits"]
    return int(exact.argmax()), int(logits.argmax()), relative_error(logits, exact)


def minilm_cosines(weights: str, **options: object) -> tuple[float, float]:
    """The least against the float model: of a sentence's embedding, and of a token's."""
    tokenizer = Tokenizer.from_file(hf_hub_download(_MINILM, "tokenizer.json"))
    tokenizer.enable_padding(length=_TOKENS)
    tokenizer.enable_truncation(_TOKENS)
    encoded = tokenizer.encode_batch(list(_SENTENCES))
    ids, mask = np.array([[each.ids, each.attention_mask] for each in encoded]).swapaxes(0, 1)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    path = hf_hub_download(_MINILM, "onnx/model.onnx")
    (exact,) = onnxruntime.InferenceSession(path).run(None, feeds)
    module = clmlc.compile(path, shapes=dict.fromkeys(feeds, ids.shape), weights=weights, **options)
    (tokens,) = module.run(feeds).values()
    pooled = [(each * mask[..., None]).sum(1) for each in (tokens, exact)]
    return float(_cosines(*pooled).min()), float(_cosines(tokens, exact)[mask > 0].min())


def _cosines(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(left, axis=-1) * np.linalg.norm(right, axis=-1)
    return (left * right).sum(-1) / lengths


def size_ratios(model: object, weights: str) -> tuple[float, float, float]:
    """Of all constants in the file, of those on the device, and of the file with its kernels.

    Each is over the model's constants in float32, with batch norms folded and nothing padded.
    """
    nodes = simplify(prepare(model)[0], opt_level=3).nodes()
    floats = 4 * sum(math.prod(node.shape) for node in nodes if node.is_constant)
    module = clmlc.compile(model, weights=weights)
    with tempfile.TemporaryDirectory() as folder:
        module.save(path := Path(folder, "model.clmlc"))
        saved, whole = clmlc.inspect(path), path.stat().st_size
    in_file = sum(blob.nbytes for blob in {t.data for t in saved.plan.tensors} if blob)
    return in_file / floats, saved.memory["weight_bytes"] / floats, whole / floats


def _quality() -> Iterator[tuple[str, bool]]:
    for weights in MOST_BYTES:
        has_goal = weights == "int8"
        right, found, error = resnet18_on_the_photo(weights, target="opencl")
        text = f"ResNet-18, {weights}: class {found} for {right}, logits off by {error:.4f}"
        yield text, found == right or not has_goal
        pooled, token = minilm_cosines(weights, target="opencl")
        text = f"MiniLM, {weights}: least cosine {pooled:.5f} pooled, {token:.5f} of a token"
        yield text, min(pooled, token) >= LEAST_COSINE or not has_goal


def _sizes(networks: Sequence[str]) -> Iterator[tuple[str, bool]]:
    from benchmarks.networks import model_file

    for name in networks:
        for weights, most in MOST_BYTES.items():
            in_file, on_device, whole = size_ratios(model_file(name), weights)
            text = f"{in_file:.3f} of float32 in the file, {on_device:.3f} on the device"
            text += f"; the whole file {whole:.3f}"
            yield f"{TITLES[name]}, {weights}: {text}", max(in_file, on_device) <= most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(_SIZED))
    parser.add_argument("--only", choices=("quality", "sizes"))
    arguments = parser.parse_args()
    parts = {"quality": _quality(), "sizes": _sizes(arguments.networks)}
    print_rows(
        row for part, rows in parts.items() if arguments.only in (None, part) for row in rows
    )


if __name__ == "__main__":
    main()
