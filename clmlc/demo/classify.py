"""Classifies a photo with ResNet-18.

The bundled photo is scikit-image's "Chelsea the cat", released as CC0 by Stefan van der Walt.
"""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from clmlc.compiler.compile import compile
from clmlc.demo import zoo
from clmlc.errors import ClmlcWarning, Error
from clmlc.graph import Array
from clmlc.photos.frames import read_photo
from clmlc.runtime.selection import choose_device

PHOTO = Path(__file__).with_name("chelsea.jpg")
_CLASS_NAMES_REPOSITORY = "microsoft/resnet-50"
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_CROP_FRACTION = 0.95


def run_demo(photo: Path, options: Mapping[str, Any], say: Callable[[str], None]) -> dict[str, Any]:
    if not all(map(find_spec, ("PIL", "huggingface_hub", "safetensors"))):
        raise Error('The demo needs its extra. In the checkout, run: pip install ".[demo]"')
    chosen = choose_device(options.get("device"))
    pixels = load_photo(photo)
    say(f"Fetching {zoo.HUB_REPOSITORIES['resnet18']} from Hugging Face")
    weights = _fetch(lambda: zoo.pretrained_weights("resnet18"), "Going on with seeded weights")
    names = _fetch(_class_names, "Showing class numbers only") if weights else None
    say("Compiling")
    module = compile(zoo.build_model("resnet18", weights), **options)
    say(f"Building {len(module.steps)} kernels and running them")
    logits = module.run({"input": pixels})["logits"][0].astype(np.float64)
    chances = np.exp(logits - logits.max())
    chances /= chances.sum()
    return {
        "photo": photo.name,
        "weights": zoo.HUB_REPOSITORIES["resnet18"] if weights else "seeded",
        "classes": [
            {"index": index, "name": names and names[str(index)], "probability": chances[index]}
            for index in np.argsort(-chances)[:5].tolist()
        ],
        "scopes": dict(Counter(module.memory_scopes)),
        "launches": len(module.steps),
        "device": str(chosen),
        "device_kind": chosen.kind,
        "median_ms": module.benchmark({"input": pixels}).median_ms,
    }


def load_photo(path: Path, side: int = 224) -> Array:
    """The centre of a photo as a normalised (1, 3, side, side) array, as timm's ResNets take it."""
    from PIL import Image

    image = read_photo(path, side=round(side / _CROP_FRACTION))
    crop = min(image.size) * _CROP_FRACTION
    left, top = (image.width - crop) / 2, (image.height - crop) / 2
    box = (left, top, left + crop, top + crop)
    pixels = np.asarray(image.resize((side, side), Image.Resampling.BICUBIC, box), np.float32)
    return np.asarray((pixels / 255 - _MEAN) / _DEVIATION).transpose(2, 0, 1)[None]


def _class_names() -> dict[str, str]:
    from huggingface_hub import hf_hub_download

    config = Path(hf_hub_download(_CLASS_NAMES_REPOSITORY, "config.json")).read_text()
    return dict(json.loads(config)["id2label"])


def _fetch(download: Callable[[], Any], otherwise: str) -> Any:
    try:
        return download()
    # The hub's client raises the errors of whichever HTTP library it uses.
    except Exception as error:
        problem = f"Hugging Face cannot be reached; are you offline? ({type(error).__name__})"
        warnings.warn(f"{problem} {otherwise}.", ClmlcWarning, stacklevel=2)
        return None
