"""Photos are prepared as a model's own metadata says."""

import flatbuffers
import numpy as np
import onnx
import pytest
import skimage
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

import clmlc
from clmlc.frontends.pixels import declared_pipelines
from clmlc.testing import assert_close
from tests.support import photos, tflite_builder
from tests.support.commands import cli
from tests.support.downloads import from_wheel
from tests.support.onnx_builder import Model

MEAN, STD = [123.7, 116.3, 103.5], [58.4, 57.1, 57.4]


def metadata(mean, std):
    """A ModelMetadata whose one input has a threshold, then a normalisation."""
    builder = flatbuffers.Builder()

    def table(field, value, kind=0):
        builder.StartObject(8)
        builder.PrependUOffsetTRelativeSlot(field, value, 0)
        builder.PrependUint8Slot(0, kind, 0)
        return builder.EndObject()

    def vector(*tables):
        builder.StartVector(4, len(tables), 4)
        for each in reversed(tables):
            builder.PrependUOffsetTRelative(each)
        return builder.EndVector()

    numbers = [builder.CreateNumpyVector(np.float32(values)) for values in (mean, std)]
    builder.StartObject(2)
    for field, values in enumerate(numbers):
        builder.PrependUOffsetTRelativeSlot(field, values, 0)
    options = builder.EndObject()
    tensor = table(4, vector(table(1, options, kind=3), table(1, options, kind=1)))
    builder.Finish(table(3, vector(table(2, vector(tensor)))), b"M001")
    return bytes(builder.Output())


def tflite_model(path, content, dtype="float32", grid=None):
    """It gives its 5x7 input back, as a row."""
    m = tflite_builder.Model(path)
    x = m.input(1, 5, 7, 3, dtype=dtype, grid=grid, low=0, name="x")
    m.file.metadata = [schema.MetadataT("TFLITE_METADATA", len(m.file.buffers))]
    m.file.buffers.append(schema.BufferT(np.frombuffer(content, np.uint8)))
    return m.save(m.RESHAPE(x, m.const([1, 105]), dtype=dtype, grid=grid))


def onnx_model(path, **properties):
    m = Model()
    proto = m.proto(m.Flatten(m.input(1, 3, 5, 7)))
    onnx.helper.set_model_props(proto, {f"Image.{key}": v for key, v in properties.items()})
    onnx.save(proto, path)
    return path


@pytest.fixture
def pixels(tmp_path, rng):
    """Of photo.png, stretched to the models' size."""
    image = photos.photo(rng).resize((45, 16))
    image.save(tmp_path / "photo.png")
    return np.asarray(image.resize((7, 5), Image.Resampling.BILINEAR), float)


def fed(model, *flags):
    out = model.with_name("out.npy")
    cli("run", model, "--input", model.with_name("photo.png"), "-o", out, *flags)
    return np.load(out).ravel().astype(float)


@pytest.mark.parametrize(
    ("dtype", "grid"), [("float32", None), ("uint8", (0.0186, 114)), ("int8", (0.0171, -14))]
)
def test_tflite(tmp_path, pixels, dtype, grid):
    model = tflite_model(tmp_path / "m.tflite", metadata(MEAN, STD), dtype, grid)
    expected = ((pixels - MEAN) / STD).ravel()
    if grid:
        expected = np.clip(
            np.rint(expected / grid[0]) + grid[1], *np.iinfo(dtype).min + np.r_[0, 255]
        )
    cli("compile", model)
    for each in (model, model.with_suffix(".clmlc")):
        np.testing.assert_allclose(fed(each), expected, atol=1e-5)
    assert cli("verify", model, "--input", tmp_path / "photo.png")["ok"]
    for precision, limit in (("float32", 1e-5), ("float16", 1 if grid else 2e-3)):
        on_device = clmlc.compile(
            model, precision=precision, preprocess=declared_pipelines(model)["x"]
        )
        result = on_device(pixels[None].astype(np.uint8)).ravel()
        np.testing.assert_allclose(result, expected, atol=limit)


def test_an_explicit_pipeline_wins(tmp_path, pixels):
    model = tflite_model(tmp_path / "m.tflite", metadata([127.5], [127.5]))
    cli("compile", model)
    for each in (model, model.with_suffix(".clmlc")):
        assert np.abs(fed(each, "--preprocess", "scale=1") - pixels.ravel()).max() <= 1


def test_metadata_of_another_subgraph_does_not_count(tmp_path):
    model = tflite_model(tmp_path / "m.tflite", metadata(MEAN, STD))
    file = schema.ModelT.InitFromPackedBuf(model.read_bytes(), 0)
    file.subgraphs *= 2
    for index in range(2):
        file.signatureDefs = [schema.SignatureDefT([], [], "serving_default", subgraphIndex=index)]
        builder = flatbuffers.Builder()
        builder.Finish(file.Pack(builder), b"TFL3")
        model.write_bytes(builder.Output())
        assert list(declared_pipelines(model)) == ([] if index else ["x"])


def test_eval_follows_the_metadata(tmp_path):
    # Blue is brightest, but red is furthest above its mean. Of equal scores the first wins.
    model = tflite_model(tmp_path / "m.tflite", metadata([0, 0, 200], [2]))
    (tmp_path / "0").mkdir()
    Image.new("RGB", (9, 9), (90, 10, 250)).save(tmp_path / "0" / "a.png")
    cli("compile", model)
    for each in (model, model.with_suffix(".clmlc")):
        assert photos.evaluate(each, tmp_path, preprocess=None)["top1"] == 1
        assert photos.evaluate(each, tmp_path, preprocess="scale=1")["top1"] == 0


@pytest.mark.parametrize(
    ("levels", "low", "high"),
    [
        ("NominalRange_0_255", 0, 255),
        ("Normalized_0_1", 0, 1),
        ("normalized_1_1", -1, 1),
        ("NominalRange_16_235", 16, 235),
    ],
)
def test_onnx(tmp_path, pixels, levels, low, high):
    model = onnx_model(tmp_path / "m.onnx", BitmapPixelFormat="Bgr8", NominalPixelRange=levels)
    expected = low + (high - low) / 255 * pixels[..., ::-1].transpose(2, 0, 1)
    np.testing.assert_allclose(fed(model), expected.ravel(), atol=1e-6 * high)


def test_metadata_that_settles_nothing(tmp_path, pixels):
    whole, known = metadata(MEAN, STD), {"NominalPixelRange": "Normalized_0_1"}
    for model in [
        onnx_model(tmp_path / "a.onnx", **known),
        onnx_model(tmp_path / "b.onnx", BitmapPixelFormat="Rgb8"),
        onnx_model(
            tmp_path / "c.onnx", BitmapPixelFormat="Rgb8", ColorSpaceGamma="Linear", **known
        ),
        tflite_model(tmp_path / "cut.tflite", whole[:-20]),
        tflite_model(tmp_path / "zero.tflite", metadata([0], [0])),
        tflite_model(tmp_path / "other.tflite", whole, "uint8", (1 / 255, 0)),
    ]:
        with pytest.raises(clmlc.OptionError, match="does not say how to prepare"):
            fed(model)


@pytest.mark.slow
@pytest.mark.heavy
def test_mediapipes_detector_finds_a_face_at_the_edge(tmp_path):
    model = from_wheel("mediapipe==0.10.14", "face_detection_short_range.tflite")
    image = Image.fromarray(skimage.data.astronaut()[:272, 150:])
    image.save(photo := tmp_path / "photo.png")
    x = np.float32(image.resize((128, 128), Image.Resampling.BILINEAR))[None] / 127.5 - 1
    expected = tflite_builder.litert_outputs(model, {"input": x}, xnnpack=True)["classificators"]
    cli("compile", model, "-o", saved := tmp_path / "face.clmlc")
    for each in (model, saved):
        cli("run", each, "--input", photo, "-o", out := tmp_path / "out.npz")
        logits = np.load(out)["classificators"]
        assert_close(logits, expected, 1e-3)
        assert logits.max() > 2
    assert cli("verify", model, "--input", photo)["ok"]
