"""Published TFLite and PyTorch models, against LiteRT and PyTorch. `-s` prints the errors."""

import numpy as np
import pytest
import skimage

import clmlc
from clmlc.demo import zoo
from clmlc.testing import relative_error
from tests.support import translations
from tests.support.downloads import from_wheel
from tests.support.large_models import weights_of
from tests.support.sweeps import HEAVY
from tests.support.tflite_builder import litert_outputs
from tests.support.tflite_quantisers import dynamic_range, full_integer

pytestmark = HEAVY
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


QUANTISED = [
    ("face_detection_short_range", 128),
    ("hand_landmark_lite", 224),
    ("mobilenet_v2", 224),
]


def in_float(name, folder):
    """MobileNetV2 has seeded weights."""
    if name == "mobilenet_v2":
        return translations.as_tflite(zoo.build_model(name, side=224), folder / "float.tflite")
    return from_wheel("mediapipe==0.10.14", f"{name}.tflite")


def share_of_bytes(module, float_path):
    """Of all its constants, with their padding, against those of the float model."""
    ours, floats = (
        sum(tensor.nbytes for tensor in weights_of(each))
        for each in (module, clmlc.compile(float_path))
    )
    return ours / floats


@pytest.mark.parametrize(("name", "size"), QUANTISED)
def test_int8_is_as_close_to_litert_as_its_own_kernels_are(tmp_path, name, size):
    source, path, image = in_float(name, tmp_path), tmp_path / "int8.tflite", portrait(size, size)
    path.write_bytes(full_integer(source, image))
    module = clmlc.compile(path)
    feeds = {module.inputs[0].name: image}
    default = litert_outputs(path, feeds, xnnpack=True)
    ours, its_own = (
        max(np.abs(outputs[key].astype(int) - default[key]).max() for key in default)
        for outputs in (module.run(feeds), litert_outputs(path, feeds))
    )
    share = share_of_bytes(module, source)
    print(f"\n{name} int8: {ours} steps from LiteRT, whose reference kernels are {its_own} from it")
    print(f"{share:.3f} of the bytes")
    assert ours <= its_own
    assert share <= 0.30


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize(("name", "size"), QUANTISED)
def test_quantised_weights_give_literts_answer_before_it_rounds_data(tmp_path, name, size, dtype):
    """Behind a DEQUANTIZE, LiteRT computes the same weights in float."""
    source, path, explicit = in_float(name, tmp_path), tmp_path / "a.tflite", tmp_path / "b.tflite"
    path.write_bytes(dynamic_range(source, dtype))
    explicit.write_bytes(dynamic_range(source, dtype, is_explicit=True))
    module = clmlc.compile(path)
    feeds = {module.inputs[0].name: portrait(size, size)}
    assert_matches(name, module, module.run(feeds), litert_outputs(explicit, feeds, optimised=True))
    share = share_of_bytes(module, source)
    print(f"{dtype}: {share:.3f} of the bytes")
    # The face detector's layers are so thin that their scales and biases count.
    assert share <= (0.30 if dtype == "int8" else 0.19 if "face" in name else 0.17)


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
