"""Several shapes and several functions, on one copy of the weights."""

import numpy as np
import pytest

import clmlc
from clmlc import ir
from clmlc.backends.opencl import packings
from clmlc.plan import Role
from clmlc.runtime.module import artifact_of, internals
from tests.support.clml import regions
from tests.support.comparing import TIGHT, assert_same
from tests.support.onnx_builder import onnxruntime_outputs
from tests.support.runtimes import in_both_runtimes
from tests.support.small_models import any_width, of_width, overflowing, residual_block, widths
from tests.support.targets import BUFFERS, CLML, TEXTURES

MODEL, WIDTHS = any_width(), (3, 70, 11)


def check_widths(module):
    """Twice, so that each entry also runs after the others have used the arena."""
    for width in WIDTHS * 2:
        feeds = of_width(width)
        assert_same(module.run(feeds), onnxruntime_outputs(MODEL, feeds), TIGHT[module.precision])


@pytest.mark.portable
@in_both_runtimes
@pytest.mark.parametrize("arena", ["0", "1"])
def test_a_run_takes_the_entry_that_fits(device, arena, monkeypatch, tmp_path):
    monkeypatch.setenv("CLMLC_ARENA", arena)
    clmlc.compile(MODEL, shapes=widths(*WIDTHS, 70)).save(tmp_path / "m.clmlc")
    module = clmlc.load(tmp_path / "m.clmlc", device)
    assert module.entries == ["main/1x5x9x3", "main/1x5x9x70", "main/1x5x9x11"]
    check_widths(module)
    assert module(of_width(11)["x0"].tolist()).shape == (1, 7, 9, 11)
    assert len(module.profile(of_width(70))) == len(module.entry("main/1x5x9x70").steps)


def test_an_input_that_fits_none_gets_the_list():
    module = clmlc.compile(MODEL, shapes=widths(*WIDTHS))
    for use in (lambda x: module.run(x), lambda x: module(x["x0"]), lambda x: module.start(x)):
        with pytest.raises(clmlc.InputError, match="nothing is padded") as caught:
            use(of_width(10))
        assert all(name in str(caught.value) for name in module.entries)
    with pytest.raises(clmlc.InputError, match="compiled for"):
        module.entry("main/1x5x9x3").run(of_width(11))
    with pytest.raises(clmlc.OptionError, match="Unknown entry 'mian'"):
        module.entry("mian")


@pytest.mark.parametrize("target", [TEXTURES, BUFFERS, "opencl"])
def test_entries_share_weights_and_one_arena(target):
    together = artifact_of(clmlc.compile(MODEL, target, shapes=widths(*WIDTHS)))
    first = artifact_of(clmlc.compile(MODEL, target, shapes=widths(WIDTHS[0])))
    assert together.fixed_bytes(Role.CONSTANT) == first.fixed_bytes(Role.CONSTANT)
    assert together.arena_bytes == max(plan.arena_bytes for plan in together.entries.values())
    pools = [plan.activation_bytes(arena=False) for plan in together.entries.values()]
    assert together.activation_bytes(arena=False) <= sum(pools)


def test_without_a_price_on_copies_they_would_not(monkeypatch):
    def weights(target):
        module = clmlc.compile(MODEL, target, shapes=widths(*WIDTHS))
        return artifact_of(module).fixed_bytes(Role.CONSTANT)

    priced = sum(map(weights, (TEXTURES, BUFFERS, "opencl")))
    monkeypatch.setattr(packings, "_READS_A_COPY", 0)
    assert sum(map(weights, (TEXTURES, BUFFERS, "opencl"))) > priced


def test_a_device_holds_each_weight_once():
    module = clmlc.compile(MODEL, shapes=widths(*WIDTHS))
    held = []
    for name in module.entries:
        executor = internals(module.entry(name)).executor
        pairs = zip(executor.plan.tensors, executor.memory.objects, strict=True)
        held.append({memory.int_ptr for tensor, memory in pairs if tensor.role is Role.CONSTANT})
    assert held[0] and held[0] == held[1] == held[2]


@pytest.mark.needs("cc")
@in_both_runtimes
@pytest.mark.filterwarnings("error::clmlc.ClmlcWarning")
def test_each_entry_is_offloaded_or_all_fall_back(device, simulator, monkeypatch):
    options = {"shapes": widths(*WIDTHS), "keep_small_regions": True, "device": device}
    module = clmlc.compile(MODEL, CLML, **options)
    assert all(len(regions(module.entry(name))) == 2 for name in module.entries)
    check_widths(module)
    assert "clml" in {row.backend for row in module.profile(of_width(11))}
    monkeypatch.delenv("CLMLC_CLML")
    with pytest.warns(clmlc.ClmlcWarning, match="CLML is not used") as warned:
        check_widths(clmlc.compile(MODEL, CLML, **options))
    assert len(warned) == 1


def test_named_functions_each_take_their_own_options(tmp_path):
    m, y = residual_block()
    x, gain = ir.var("x", (4,)), ir.var("gain", (4,))
    module = clmlc.compile(
        {"wide": MODEL, "block": m.proto(y), "scale": ir.Function([x, gain], x * gain)},
        shapes={"wide": widths(*WIDTHS)},
        params={"scale": {"gain": [1, 2, 3, 4]}},
    )
    assert module.entries[2:] == ["wide/1x5x9x11", "block", "scale"]
    check_widths(module.entry("wide"))
    assert_same(module.run(m.feeds), onnxruntime_outputs(m.proto(y), m.feeds), 1e-5)
    module.entry("scale").save(tmp_path / "m.clmlc")
    alone = clmlc.load(tmp_path / "m.clmlc")
    assert (alone.entries, alone([2, 2, 2, 2]).tolist()) == (["scale"], [2, 4, 6, 8])


def test_inputs_that_fit_two_functions_are_refused():
    x = ir.var("x", (4,))
    module = clmlc.compile({"up": ir.Function([x], x + 1), "down": ir.Function([x], x - 1)})
    with pytest.raises(clmlc.InputError, match=r"(?s)fit 2 entries.*up.*down"):
        module(np.zeros(4))
    assert module.entry("down")(np.zeros(4)).tolist() == [-1] * 4


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ({}, {}, "dict of models"),
        ({"a/b": MODEL}, {}, "no '/'"),
        ({"a": MODEL}, {"shapes": {"x0": (1, 5, 9, 3)}}, "Unknown function in shapes 'x0'"),
        ({"a": MODEL}, {"shapes": widths(3)}, "dict by the same names"),
        ({"a": MODEL, "b": MODEL}, {"shapes": {"a": widths(3)}}, "In the entry 'b'.*open"),
        (MODEL, {"shapes": [(1, 5, 9, 3)]}, "list of dicts"),
        (MODEL, {"shapes": widths(3, 4), "entry": "other"}, "Known: main/1x5x9x3, main/1x5x9x4"),
    ],
)
def test_bad_entries_are_refused(model, options, words):
    with pytest.raises(clmlc.OptionError, match=words):
        clmlc.compile(model, **options)


def test_the_pins_of_one_shape_hold_for_all():
    m, model = overflowing()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    shapes = [{"x0": (batch, 8, 6, 6)} for batch in (2, 1)]
    with pytest.warns(clmlc.ClmlcWarning, match="kept in float32"):
        module = clmlc.compile(model, shapes=shapes, precision="float16_acc32", samples=[m.feeds])
    feeds = {"x0": np.repeat(m.feeds["x0"], 2, 0)}
    assert_same(module.run(feeds), onnxruntime_outputs(model, feeds), 3e-3)
    with pytest.raises(clmlc.InputError, match=r"samples\[0\].*Nor does it fit another"):
        clmlc.compile(model, shapes=shapes, samples=[{"x0": np.ones((3, 8, 6, 6))}])
