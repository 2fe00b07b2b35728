"""An overflow that only the data causes fails the run, and names a pin that mends it."""

import ast
import re

import numpy as np
import pyopencl as cl
import pytest
from attrs import evolve

import clmlc
from clmlc.runtime.local.workspace import Workspace
from tests.support.clml import regions
from tests.support.comparing import TIGHT, assert_same
from tests.support.hazards import features
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.runtimes import in_both_runtimes
from tests.support.sweeps import covering
from tests.support.targets import BUFFERS, CLML, TEXTURES
from tests.support.transformer_layers import dense

HALF = "float16_acc32"
in_both_halves = pytest.mark.parametrize("precision", [HALF, "float16"])
LAYERS = {
    "conv": lambda m, x: m.Conv(x, m.weight(6, 6, 3, 3), m.weight(6), name="loud"),
    "pointwise": lambda m, x: m.Conv(x, m.weight(6, 6, 1, 1, low=-3, high=3), name="loud"),
    "depthwise": lambda m, x: m.Conv(x, m.weight(6, 1, 3, 3, low=-3, high=3), group=6, name="loud"),
    "transposed": lambda m, x: m.ConvTranspose(x, m.weight(6, 6, 3, 3), name="loud"),
    "matmul": lambda m, x: m.MatMul(x, m.weight(7, 5, low=-3, high=3), name="loud"),
    "sum": lambda m, x: m.ReduceSum(x, m.ints(3), name="loud"),
    "scale": lambda m, x: m.Mul(x, m.weight(6, 1, 1, low=3, high=4), name="loud"),
}


def hidden_overflow(layer="conv"):
    """Returns the model, ordinary inputs and large ones. A sigmoid would hide the infinities."""
    m = Model()
    y = LAYERS[layer](m, m.input(1, 6, 9, 7))
    y = m.Conv(y, m.weight(5, 6, 3, 1, low=-0.002, high=0.002), m.weight(5), name="quiet")
    return m.proto(m.Sigmoid(y)), m.feeds, {"x0": m.feeds["x0"] * 6e4}


def assert_right(module, model, feeds, tolerance=None):
    expected = onnxruntime_outputs(model, feeds)
    assert_same(module.run(feeds), expected, tolerance or TIGHT[module.precision])


@pytest.mark.portable
@covering(("layer", LAYERS), ("target, precision", [(TEXTURES, "float16"), (BUFFERS, HALF)]))
def test_the_named_pin_mends_the_run(layer, target, precision):
    model, _, large = hidden_overflow(layer)
    with pytest.raises(clmlc.RunError, match="Node 'loud' overflows a half") as raised:
        clmlc.compile(model, target, precision=precision).run(large)
    pins = ast.literal_eval(re.search(r"keep_float32=(\[.*?\])", str(raised.value))[1])
    pinned = clmlc.compile(model, target, precision=precision, keep_float32=pins)
    assert_right(pinned, model, large, 2e-2)


@pytest.mark.portable
@in_both_runtimes
def test_each_run_has_its_own_outcome(device, tmp_path):
    model, ordinary, large = hidden_overflow()
    clmlc.compile(model, precision=HALF).save(tmp_path / "m.clmlc")
    module = clmlc.load(tmp_path / "m.clmlc", device)
    for fail in (module.run, module.profile, lambda feeds: module.benchmark(feeds, 2)):
        assert_right(module, model, ordinary)
        with pytest.raises(clmlc.RunError, match="'loud'"):
            fail(large)
    assert_right(module, model, ordinary)


def test_each_started_run_has_its_own_outcome():
    model, ordinary, large = hidden_overflow()
    module = clmlc.compile(model, precision=HALF)
    before, failing, after = (module.start(feeds) for feeds in (ordinary, large, ordinary))
    with pytest.raises(clmlc.RunError, match="'loud'"):
        failing.result()
    for run in (before, after):
        assert_same(run.result(), onnxruntime_outputs(model, ordinary), TIGHT[HALF])


def test_a_discrete_gpu_fetches_the_status_with_the_outputs(device):
    discrete = Workspace(evolve(device, kind="gpu"), cl.Context([device.handle]))
    m = Model()
    y = m.Conv(LAYERS["conv"](m, m.input(1, 6, 9, 7)), m.weight(5, 6, 1, 1))
    model = m.proto(y, m.ArgMax(m.input(3, 5), axis=1))
    module = clmlc.compile(model, precision=HALF, device=discrete)
    with pytest.raises(clmlc.RunError, match="'loud'"):
        module.run({**m.feeds, "x0": m.feeds["x0"] * 6e4})
    kept = module.run(m.feeds)
    assert_right(module, model, {name: -array for name, array in m.feeds.items()})
    assert_same(kept, onnxruntime_outputs(model, m.feeds), TIGHT[HALF])
    assert module.profile(m.feeds)


def test_equal_layers_share_a_kernel_and_the_first_is_named():
    m = Model()
    y = m.input(1, 6, 5, 5)
    for n in range(5):
        y = m.Conv(y, m.weight(6, 6, 3, 3, low=-2, high=2), pads=[1] * 4, name=f"layer{n}")
    module = clmlc.compile(m.proto(y), precision=HALF)
    assert len({step.source for step in module.steps if "conv2d" in step.ops}) < 4
    for scale, name in ((3e4, "layer0"), (2e3, "layer1"), (300, "layer2")):
        with pytest.raises(clmlc.RunError, match=f"'{name}'"):
            module(m.feeds["x0"] * scale)


@in_both_runtimes
def test_an_overflow_comes_before_the_checks_and_spares_the_lengths(device):
    m = Model()
    y = m.Conv(LAYERS["conv"](m, m.input(1, 6, 9, 7)), m.weight(5, 6, 1, 1))
    boxes = m.const([[[0, 0, 2, 2], [0, 0, 2, 2], [3, 3, 4, 4]]], "float32")
    kept = m.NonMaxSuppression(boxes, m.input(1, 1, 3), m.ints(3))
    model = m.proto(m.Gather(y, m.input(value=[4]), axis=1, name="pick"), kept)
    module = clmlc.compile(model, precision=HALF, device=device)
    with pytest.raises(clmlc.RunError, match="'loud'"):
        module.run({**m.feeds, "x0": m.feeds["x0"] * 6e4, "x2": [5]})
    with pytest.raises(clmlc.RunError, match="'pick'"):
        module.run({**m.feeds, "x2": [5]})
    assert_right(module, model, m.feeds)


@in_both_halves
@pytest.mark.parametrize("source", ["constant", "input", "where"])
def test_infinite_masks_pass(source, precision):
    m = Model()
    x, hidden = features(m, 5), np.triu(np.ones((5, 5), bool), 1)
    scores, mask = m.MatMul(x, m.Transpose(x)), np.where(hidden, -np.inf, 0).astype("f")
    if source == "where":
        scores = m.Where(m.input(value=hidden), m.const(-np.inf, "f"), scores)
    else:
        scores = m.Add(scores, m.const(mask) if source == "constant" else m.input(value=mask))
    m.check(m.MatMul(m.Softmax(scores), x), precision=precision, opt_level=0)


@in_both_halves
def test_an_input_that_is_not_finite_passes_through_layers(precision):
    m = Model()
    x = m.rng.uniform(-1, 1, (4, 7)).astype(np.float32)
    x[:3, 0] = np.inf, -np.inf, np.nan
    y = m.Transpose(dense(m, m.input(value=x), 7, 5))
    m.check(m.Neg(y), precision=precision, opt_level=0)


@pytest.mark.parametrize("layer", ["conv", "depthwise", "matmul"])
def test_a_half_sum_that_overflows_on_its_way_is_made_again(layer):
    m = Model()
    signs = np.float32([4, 4, 4, 4, -4, -4, -4, -3, 0])
    x = m.input(value=m.rng.integers(620, 640, (1, 9, 9, 9)).astype(np.float32) * 32)
    if layer == "matmul":
        y = m.MatMul(x, m.const(signs[:, None].repeat(5, 1)))
    elif layer == "conv":
        y = m.Conv(x, m.const(signs.reshape(1, 9, 1, 1).repeat(5, 0)))
    else:
        y = m.Conv(x, m.const(signs.reshape(1, 1, 3, 3).repeat(9, 0)), group=9)
    m.check(y, precision="float16")


def test_an_overflow_inside_a_clml_region_fails(monkeypatch):
    monkeypatch.setenv("CLMLC_CLML", "simulator")
    m = Model()
    y = m.Conv(LAYERS["conv"](m, m.input(1, 6, 9, 7)), m.weight(5, 6, 1, 1))
    model, large = m.proto(m.Erf(y)), {"x0": m.feeds["x0"] * 6e4}
    options = {"precision": HALF, "keep_small_regions": True}
    module = clmlc.compile(model, CLML, **options)
    assert "loud" in regions(module)[0].nodes
    assert_right(module, model, m.feeds)
    with pytest.raises(clmlc.RunError, match="overflows a half"):
        module.run(large)
    with pytest.warns(clmlc.ClmlcWarning, match="keep_float32"):
        assert_right(clmlc.compile(model, CLML, samples=large, **options), model, large)


def test_float32_and_bounded_results_are_not_watched():
    model, *_ = hidden_overflow()
    assert all("status" not in step.source for step in clmlc.compile(model).steps)
    m = Model()
    y = dense(m, m.Sigmoid(dense(m, m.input(3, 7), 7, 5)), 5, 2)
    assert "status" not in clmlc.compile(m.proto(y), precision=HALF).steps[-2].source


@pytest.mark.parametrize(("gain", "is_watched"), [(10, False), (30, True)])
def test_a_layer_is_watched_unless_its_operand_and_weights_bound_it(gain, is_watched):
    m = Model()
    x = m.Clip(dense(m, m.input(3, 7), 7, 900), m.const(0, "f"), m.const(6, "f"))
    y = m.MatMul(x, m.weight(900, 5, low=-gain, high=gain), name="loud")
    module = clmlc.compile(m.proto(m.Softmax(y)), precision=HALF)
    (step,) = (step for step in module.steps if "loud" in step.nodes)
    assert ("status" in step.source) == is_watched
