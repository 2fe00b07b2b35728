"""The convolution that cuts an image into tokens becomes a matrix product."""

import pytest

from clmlc import Module
from clmlc.compiler.options import Options
from clmlc.compiler.pipeline import build_plan
from clmlc.frontends import import_model
from clmlc.target import parse_target
from tests.fuzz.nhwc import with_channels_last
from tests.support.comparing import TIGHT, assert_same
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.sweeps import mostly_slow
from tests.support.targets import TEXTURES


def templates_of(shape, window, bias=None, is_last=False, **attributes):
    m = Model()
    weight = m.weight(10, shape[1], *window, low=-0.2, high=0.2)
    y = m.Conv(m.input(*shape), weight, **{"strides": window} | attributes)
    y = y if bias is None else m.Add(y, m.weight(*bias))
    model = m.proto(m.Transpose(m.Reshape(y, m.ints(0, 0, -1)), perm=[0, 2, 1]))
    function = import_model(model)
    function = with_channels_last(function) if is_last else function
    module = Module(build_plan(function, Options(parse_target(TEXTURES))))
    assert_same(module.run(m.feeds), onnxruntime_outputs(model, m.feeds), TIGHT["float32"])
    return [step.template for step in module.steps]


@pytest.mark.parametrize(
    ("shape", "window", "bias", "is_last"),
    [
        ((2, 3, 8, 12), (2, 4), (10, 1, 1), False),
        ((2, 3, 8, 12), (2, 4), (10, 1, 1), True),
        ((1, 4, 4, 16), (4, 8), None, True),
        ((2, 1, 32), (8,), (), False),
        ((1, 3, 4, 8, 8), (2, 4, 4), None, False),
    ],
)
def test_patches_take_one_launch(shape, window, bias, is_last):
    assert templates_of(shape, window, bias, is_last) == ["matmul"]


@mostly_slow(
    "shape, changes",
    [
        ((1, 3, 9, 13), {}),
        ((1, 3, 8, 12), {"bias": (10, 2, 3)}),
        ((1, 3, 8, 12), {"bias": (1, 10, 1, 1, 1)}),
        ((1, 3, 8, 12), {"pads": [1, 1, 0, 0]}),
        ((1, 3, 8, 12), {"strides": [4, 3]}),
        ((1, 3, 8, 12), {"dilations": [2, 1]}),
    ],
    quick=[0],
)
def test_near_misses_stay_convolutions(shape, changes):
    assert "conv" in templates_of(shape, (4, 4), **changes)
