"""Published TFLite and PyTorch models, against LiteRT and PyTorch. `-s` prints the errors."""

import numpy as np
import pytest
import skimage

import clmlc
from clmlc.testing import relative_error
from tests.downloads import from_wheel
from tests.tflite_support import litert_outputs

pytestmark = pytest.mark.slow
LIMITS = {"float32": 1e-3, "float16_acc32": 2e-2, "float16": 1e-1}


def portrait(height, width):
    """A face and shoulders, so that the detectors and the segmenter have something to find."""
    photo = skimage.data.astronaut()[:320, 64:384]
    return skimage.transform.resize(photo, (height, width)).astype(np.float32)[None]


def assert_matches(name, module, outputs, expected):
    assert list(outputs) == list(expected)
    error = max(relative_error(outputs[key], expected[key]) for key in expected)
    print(f"\n{name} {module.precision}: {error:.1e}, {len(module.steps)} launches")
    assert error < LIMITS[module.precision]


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize(
    "name",
    ["face_detection_short_range", "selfie_segmentation", "hand_landmark_lite", "pose_detection"],
)
def test_mediapipe(name, precision):
    path = from_wheel("mediapipe==0.10.14", f"{name}.tflite")
    module = clmlc.compile(path, precision=precision)
    (image,) = module.inputs
    feeds = {image.name: portrait(*image.shape[1:3])}
    assert_matches(name, module, module.run(feeds), litert_outputs(path, feeds, xnnpack=True))
    layout_changes = [
        s.name for s in module.steps if "transpose" in s.ops and "reshape" not in s.ops
    ]
    assert not layout_changes


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("microsoft/resnet-50", "AutoModelForImageClassification"),
        ("facebook/dinov2-small", "AutoModel"),
    ],
)
def test_hugging_face(name, loader):
    torch = pytest.importorskip("torch")
    import transformers

    model = getattr(transformers, loader).from_pretrained(name).eval()
    pixels = torch.from_numpy((portrait(224, 224) - 0.45) / 0.225).permute(0, 3, 1, 2).contiguous()
    expected = {key: value.detach().numpy() for key, value in model(pixels).items()}
    program = torch.export.export(model, (pixels,))
    for precision in LIMITS:
        module = clmlc.compile(program, precision=precision)
        assert_matches(name, module, module.run({"pixel_values": pixels}), expected)
