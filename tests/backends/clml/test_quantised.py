"""CLML takes a quantised weight as floats, and takes as much as if the file had those."""

import itertools

import numpy as np
import pytest

import clmlc
from clmlc.testing import assert_close
from tests.support import tflite_builder, translations
from tests.support.clml import ON_SIMULATOR, regions
from tests.support.comparing import TIGHT, assert_same
from tests.support.onnx_builder import Model
from tests.support.sweeps import mostly_slow, one_in
from tests.support.targets import CLML
from tests.support.tflite_builder import RELU, litert_outputs, options
from tests.support.tflite_quantisers import dynamic_range, full_integer
from tests.support.vision_layers import classifier

pytestmark = ON_SIMULATOR


@mostly_slow(
    "width, dtype, precision",
    [(256, "int8", "float32"), (256, "int4", "float32"), (1024, "int4", "float16_acc32")],
    quick=[0],
)
def test_packing_takes_no_layer_from_clml(width, dtype, precision, tmp_path):
    """At these sizes the copies only just pay, so our quicker kernels would win the cut."""
    m, bound = tflite_builder.Model(tmp_path / "m.tflite"), (6 / width) ** 0.5
    x, relu = m.input(1, width), options("FullyConnected", fusedActivationFunction=RELU)
    for _ in range(3):
        weight = m.weight(width, width, low=-bound, high=bound)
        x = m.FULLY_CONNECTED(x, weight, m.weight(width), options=relu)
    assert not clmlc.partition_for_clml(m.save(x), precision=precision).reasons
    m.path.write_bytes(dynamic_range(m.path, dtype, is_explicit=True))
    module = clmlc.compile(m.path, CLML, precision=precision)
    assert len(regions(module)) == 1
    assert not any("matmul" in step.ops for step in module.steps if step.backend != "clml")
    assert_same(module.run(m.feeds), litert_outputs(m.path, m.feeds), TIGHT[precision])


def in_tflite(path):
    m = Model()
    translations.as_tflite(m.proto(*classifier(m)), path)
    return {"t0": translations.channels_last(m.feeds["x0"])}


@one_in(4, "dtype, precision", itertools.product(["int4", "int8"], ["float16_acc32", "float32"]))
def test_regions_and_their_fallback_read_the_same_weights(dtype, precision, tmp_path, monkeypatch):
    feeds = in_tflite(path := tmp_path / "m.tflite")
    path.write_bytes(dynamic_range(path, dtype, is_explicit=True))
    (expected,) = litert_outputs(path, feeds).values()
    module = clmlc.compile(path, CLML, precision=precision, keep_small_regions=True)
    assert not any("conv2d" in step.ops for step in module.steps if step.backend != "clml")
    module.save(saved := tmp_path / "m.clmlc")
    assert_close(clmlc.load(saved)(feeds["t0"]), expected, TIGHT[precision])
    monkeypatch.setenv("CLMLC_SIMULATOR", "refuse=Convolution")
    with pytest.warns(clmlc.ClmlcWarning, match="CLML"):
        assert_close(clmlc.load(saved)(feeds["t0"]), expected, TIGHT[precision])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "float16_acc32"])
def test_full_integer_layers(precision, tmp_path):
    feeds = in_tflite(path := tmp_path / "m.tflite")
    path.write_bytes(full_integer(path, feeds["t0"]))
    (expected,) = litert_outputs(path, feeds).values()
    module = clmlc.compile(path, CLML, precision=precision, keep_small_regions=True)
    assert not any("conv2d" in step.ops for step in module.steps if step.backend != "clml")
    assert np.abs(module(feeds["t0"]).astype(int) - expected).max() <= 1
