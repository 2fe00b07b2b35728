"""One network gives the same regions and calls, whichever format it comes from."""

import functools

import numpy as np
import pytest

import clmlc
from clmlc.testing import assert_close
from tests.support import translations
from tests.support.clml import ON_SIMULATOR, regions
from tests.support.comparing import TIGHT
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.sweeps import HEAVY, covering
from tests.support.targets import CLML
from tests.support.tflite_builder import litert_outputs
from tests.support.vision_layers import classifier, dense

pytestmark = ON_SIMULATOR


def flattener(m):
    x = m.conv(m.input(1, 3, 16, 14), 3, 6)
    x = m.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    x = m.MaxPool(m.conv(x, 6, 5), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 0, 1])
    return [dense(m, m.Relu(dense(m, m.Flatten(x), 5 * 4 * 3, 9)), 9, 3)]


def segmenter(m):
    """Gates and PReLU stay on OpenCL, between regions."""
    skip = m.PRelu(m.conv(m.input(1, 3, 12, 8), 3, 6), m.weight(6, 1, 1))
    x = m.conv(m.AveragePool(skip, kernel_shape=[2, 2], strides=[2, 2]), 6, 12)
    gate = m.conv(m.Relu(m.conv(m.GlobalAveragePool(x), 12, 5, 1)), 5, 12, 1)
    x = m.Mul(x, m.Sigmoid(gate))
    bilinear = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    parts = [
        m.DepthToSpace(x, blocksize=2),
        m.Resize(x, "", m.const([1, 1, 2, 2], np.float32), **bilinear),
        m.Relu(m.ConvTranspose(x, m.weight(12, 2, 2, 2), m.weight(2), strides=[2, 2])),
        skip,
    ]
    return [m.Softmax(m.conv(m.Concat(*parts, axis=1), 23, 5), axis=1)]


def offloaded(model, precision):
    return clmlc.compile(model, CLML, precision=precision, keep_small_regions=True)


@functools.cache
def original(network, precision):
    m = Model()
    model = m.proto(*network(m))
    return model, m.feeds["x0"], offloaded(model, precision).steps


def translated(model, image, source, path):
    """The model in another format, its input, and what that format's engine makes of it."""
    if source == "pytorch":
        torch = pytest.importorskip("torch")
        module, example = translations.as_torch(model), torch.from_numpy(image)
        return torch.export.export(module, (example,)), image, [y.numpy() for y in module(example)]
    image = translations.channels_last(image) if "nhwc" in source else image
    if source.startswith("onnx"):
        model = translations.as_nhwc_onnx(model) if "nhwc" in source else model
        return model, image, [*onnxruntime_outputs(model, {"x0": image}).values()]
    translations.as_tflite(model, path, keeps_nchw="nhwc" not in source)
    return path, image, [*litert_outputs(path, {"t0": image}).values()]


def calls_of(steps):
    """Without the model's own names."""
    listings = [step.listing for step in steps if step.backend == "clml"]
    return [
        (listing["tensors"], [call | {"nodes": None} for call in listing["calls"]])
        for listing in listings
    ]


@covering(
    ("network", [segmenter, classifier, flattener]),
    ("source", ["tflite_nhwc", "onnx_nhwc", "tflite_nchw", "pytorch"]),
    ("precision", ["float32", "float16_acc32"]),
)
def test_every_source_gives_the_same_calls(network, source, precision, tmp_path):
    onnx_model, image, onnx_steps = original(network, precision)
    (wanted,) = onnxruntime_outputs(onnx_model, {"x0": image}).values()
    model, image, (expected,) = translated(onnx_model, image, source, tmp_path / "m.tflite")
    is_nhwc = "nhwc" in source
    assert_close(expected, translations.channels_last(wanted) if is_nhwc else wanted, 1e-5)

    module = offloaded(model, precision)
    assert calls_of(module.steps) == calls_of(onnx_steps)
    assert not any("conv2d" in step.ops for step in module.steps if step not in regions(module))
    (result,) = module.run({module.inputs[0].name: image}).values()
    assert_close(result, expected, TIGHT[precision])

    edges = is_nhwc * (1 + (wanted.ndim == 4))
    assert sum("transpose" in step.ops for step in module.steps) == edges
    assert len(module.steps) <= len(onnx_steps) + edges


@pytest.mark.parametrize(
    ("network", "format"),
    [
        pytest.param(network, format, marks=HEAVY if "hand" in network else pytest.mark.slow)
        for network, format in [
            *((n, f) for n in ("resnet18", "mobilenet_v2") for f in ("onnx", "pytorch", "tflite")),
            ("hand_landmark_lite", "tflite"),
            ("hand_landmark_full", "tflite"),
        ]
    ],
)
def test_clml_takes_nine_tenths_of_the_multiply_adds(network, format, tmp_path):
    from benchmarks import clml_share

    if format == "pytorch":
        pytest.importorskip("torch")
    rows = list(clml_share.rows_of(clml_share.source_of(network, format, tmp_path), tmp_path))
    assert [row.precision for row in rows if row.meets_goal] == list(TIGHT), rows
    assert all(row.error < 0.1 for row in rows), rows
