"""Published TFLite and PyTorch models, against LiteRT and PyTorch. `-s` prints the errors."""

import flatbuffers
import numpy as np
import pytest
import skimage
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert._pywrap_tensorflow_lite_calibration_wrapper import CalibrationWrapper

import clmlc
from clmlc.testing import relative_error
from tests.support.downloads import from_wheel
from tests.support.sweeps import HEAVY
from tests.support.tflite_builder import litert_outputs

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


def quantised(path, image):
    """LiteRT's own int8 version of a model with float16 weights, calibrated on one image."""
    file = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    graph, codes = file.subgraphs[0], [code.deprecatedBuiltinCode for code in file.operatorCodes]
    widening = codes.index(schema.BuiltinOperator.DEQUANTIZE)
    for op in graph.operators:
        if op.opcodeIndex == widening:
            halves = file.buffers[graph.tensors[op.inputs[0]].buffer].data.view(np.float16)
            graph.tensors[op.outputs[0]].buffer = len(file.buffers)
            file.buffers.append(schema.BufferT(halves.astype(np.float32).view(np.uint8)))
    graph.operators = [op for op in graph.operators if op.opcodeIndex != widening]
    file.operatorCodes[widening] = schema.OperatorCodeT()
    builder = flatbuffers.Builder()
    builder.Finish(file.Pack(builder), b"TFL3")
    content = bytes(builder.Output())
    calibrator = CalibrationWrapper(content, [], [])
    calibrator.Prepare()
    calibrator.FeedTensor([image])
    calibrator.Calibrate()
    real, byte, word = (np.dtype(name).num for name in ("float32", "int8", "int32"))
    return calibrator.QuantizeModel(real, byte, False, byte, word, False, False)


@pytest.mark.parametrize(
    ("name", "size"), [("face_detection_short_range", 128), ("hand_landmark_lite", 224)]
)
def test_int8_is_as_close_to_litert_as_its_own_kernels_are(tmp_path, name, size):
    path, image = tmp_path / "int8.tflite", portrait(size, size)
    path.write_bytes(quantised(from_wheel("mediapipe==0.10.14", f"{name}.tflite"), image))
    with pytest.warns(clmlc.ClmlcWarning, match="computed in float"):
        module = clmlc.compile(path)
    feeds = {module.inputs[0].name: image}
    default = litert_outputs(path, feeds, xnnpack=True)
    ours, its_own = (
        max(np.abs(outputs[key].astype(int) - default[key]).max() for key in default)
        for outputs in (module.run(feeds), litert_outputs(path, feeds))
    )
    print(f"\n{name} int8: {ours} steps from LiteRT, whose reference kernels are {its_own} from it")
    assert ours <= its_own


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
