"""Kernels that read packed weights, against onnxruntime."""

import re

import numpy as np
import pytest

import clmlc
from clmlc.plan import Role
from clmlc.runtime.module import artifact_of
from tests.frontends.onnx.quantized_builder import weight_bytes
from tests.support.comparing import TIGHT, assert_same
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.packed_layers import FORMS, LAYERS, check_packed, packed, words_of
from tests.support.runtimes import in_both_runtimes
from tests.support.sweeps import covering, one_in
from tests.support.targets import BUFFERS, TEXTURES
from tests.support.template_layers import SETTINGS


@covering(("name", LAYERS), ("form", FORMS), ("target, precision", SETTINGS[::-3]))
def test_random_knobs(name, form, target, precision):
    check_packed(name, form, target, precision, seed=form)


@one_in(3, "form", FORMS)
def test_a_staged_product(form):
    knobs = {"stage": 4, "group_rows": 4, "group_columns": 4, "tile_c": 1, "split": 2}
    check_packed("matmul", form, BUFFERS, "float32", **knobs)


@one_in(3, "split, words", [(2, 8), (8, 4), (32, 1), (128, 1), (256, 2), (1, 2)])
def test_a_turn_that_is_read_ahead(split, words):
    """The last parts have fewer turns, or none."""
    knobs = {"split": split, "words": words, "ahead": 1, "tile_x": 3}
    check_packed("matvec", "uint4 short blocks", TEXTURES, "float32", **knobs)


@one_in(4, "form, size", [("uint8 channels", 5), ("int4 channels", 3), ("int4 channels", 7)])
def test_a_depthwise_filter(form, size):
    m = Model()
    weight = packed(m, (22, 1, size, size), 1, 0, form)
    y = m.Conv(m.input(1, 22, 9, 7), weight, m.weight(22), group=22, pads=[1] * 4)
    assert words_of(m.check(y))


@pytest.mark.portable
@in_both_runtimes
@pytest.mark.parametrize(("target", "is_image"), [(TEXTURES, True), (BUFFERS, False)])
def test_words_are_saved_and_loaded(target, is_image, device, tmp_path):
    m = Model()
    model = m.proto(m.MatMul(m.input(1, 1024), packed(m, (1024, 1024), 0, 1, "int4 blocks")))
    clmlc.compile(model, target).save(tmp_path / "m.clmlc")
    module = clmlc.load(tmp_path / "m.clmlc", device)
    assert_same(module.run(m.feeds), onnxruntime_outputs(model, m.feeds), TIGHT["float32"])
    assert [step.template for step in module.steps] == ["matvec"]
    assert [(t.storage, t.is_image) for t in words_of(module)] == [("uint32", is_image)]
    assert weight_bytes(module) == 1024 * 1024 * 4.5 / 8
    assert (tmp_path / "m.clmlc").stat().st_size < 0.17 * 4 * 1024 * 1024


@pytest.mark.parametrize("target", [TEXTURES, BUFFERS])
def test_one_row_many_rows_and_a_tied_table_share_one_copy(target):
    m = Model()
    table = packed(m, (300, 256), 1, 0, "int4 blocks")
    model = m.proto(m.MatMul(m.Gather(table, m.input(value=[7])), m.Transpose(table)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "tokens"
    module = clmlc.compile(model, target, shapes=[{"x0": (1,)}, {"x0": (70,)}])
    for tokens in (1, 70):
        feeds = {"x0": m.rng.integers(300, size=tokens)}
        assert_same(module.run(feeds), onnxruntime_outputs(model, feeds), TIGHT["float32"])
    templates = {step.template for name in module.entries for step in module.entry(name).steps}
    assert {"matvec", "matmul"} <= templates
    assert weight_bytes(module) == 300 * 256 * 4.5 / 8


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("rows", [1, 20])
def test_no_scale_is_a_half_denormal(rows, precision):
    m = Model()
    weight = packed(m, (96, 10), 0, 1, "int4 blocks", size=2e-5)
    module = m.check(m.MatMul(m.input(rows, 96), weight), precision=precision)
    (scales,) = (tensor for tensor in module.tensors if tensor.name.endswith("/scales"))
    stored = np.frombuffer(scales.data.read(), scales.storage)
    assert scales.storage == "float16"
    assert np.count_nonzero(np.abs(stored) >= 2**-14) == 30


@pytest.mark.parametrize("name", ["matvec", "matmul", "conv_1x1", "generic"])
def test_no_bit_operation_is_on_a_vector(name):
    m = Model()
    module = clmlc.compile(m.proto(LAYERS[name](m, "uint4 short blocks")))
    (step,) = (step for step in module.steps if "read_imageui" in step.source)
    lines = step.source.splitlines()
    vectors = {found[1] for line in lines if (found := re.search(r"uint4 (\w+) =", line))}
    assert vectors
    whole = rf"(?<!uint4 )(?<!lifted_codes\()\b({'|'.join(vectors)})\b(?!\.[xyzw]\b)"
    assert [line for line in lines if re.search(whole, line)] == []


@one_in(2, "shape", [(200, 300), (3000, 8), (64, 1100)])
def test_a_weight_beyond_an_allocation_or_an_image_stays_packed(shape):
    m = Model()
    table = packed(m, shape[::-1], 1, 0, "int4 blocks")
    y = m.MatMul(m.Gather(table, m.input(value=[shape[1] - 1, 0, 5])), m.Transpose(table))
    module = m.check(y, target=f"{TEXTURES} -max_allocation=5000 -texture_spatial_limit=64")
    constants = [tensor for tensor in module.tensors if tensor.role is Role.CONSTANT]
    assert max(tensor.nbytes for tensor in constants) <= 5000
    assert weight_bytes(module) <= 0.17 * 4 * shape[0] * shape[1]


def test_only_like_weights_are_put_side_by_side():
    m = Model()
    x, forms = m.input(9, 64), ("int4 blocks", "uint8 channels", "int4 blocks")
    weights = [*(packed(m, (64, 64), 0, 1, form) for form in forms), m.weight(64, 64)]
    parts = [m.Softmax(m.MatMul(x, weight)) for weight in weights]
    module = m.check(m.Sum(*parts))
    assert sum("matmul" in step.ops for step in module.steps) == 3
    assert weight_bytes(module) == 64 * 64 * (2 * 4.5 / 8 + 1 + 4) + 64 * 8


def test_a_shuffle_of_channels_leaves_its_reader_packed():
    m = Model()
    x = m.Reshape(m.conv(m.input(1, 5, 6, 6), 5, 74, 1), m.ints(1, 2, 37, 6, 6))
    x = m.Reshape(m.Transpose(x, perm=[0, 2, 1, 3, 4]), m.ints(1, 74, 6, 6))
    assert words_of(m.check(m.Conv(x, packed(m, (9, 74, 1, 1), 1, 0, "int4 blocks"))))


@pytest.mark.parametrize("rows", [2, 20])
def test_a_nan_stays_in_its_row(rows):
    m = Model()
    x = m.rng.uniform(-1, 1, (rows, 45)).astype(np.float32)
    x[1, 0] = np.nan
    m.check(m.MatMul(m.input(value=x), packed(m, (45, 7), 0, 1, "uint4 short blocks")))


def test_a_weight_on_the_left_and_a_batch_of_weights():
    m = Model()
    left = m.MatMul(packed(m, (9, 70), 1, 0, "int4 blocks"), m.input(70, 5))
    batched = m.MatMul(m.input(3, 2, 70), packed(m, (3, 70, 9), 1, 2, "int8 blocks"))
    assert len(words_of(m.check(left, batched))) == 3


def test_scales_along_the_inputs_and_one_for_all():
    m = Model()
    table = packed(m, (64, 33), 0, 1, "uint8 channels")
    across = m.MatMul(
        m.Gather(table, m.input(value=[63, 2])), packed(m, (33, 50), 1, 0, "int4 channels")
    )
    alone = m.DequantizeLinear(
        m.const(m.rng.integers(256, size=(50, 7)), "uint8"),
        m.const(0.01, "f"),
        m.const(99, "uint8"),
    )
    module = m.check(m.MatMul(m.Mul(across, m.weight(50)), alone))
    assert {"dequantizelinear0_0", "dequantizelinear2_0", alone} <= {
        t.name for t in words_of(module)
    }


@pytest.mark.parametrize("form", ["uint8 channels", "int4 blocks"])
def test_a_look_up_and_a_product_of_one_weight_in_one_kernel(form):
    m = Model()
    weight = packed(m, (40, 37), 1, 0, form)
    y = m.Add(m.Gather(weight, m.input(value=[3, 39, 0])), m.MatMul(m.input(3, 40), weight))
    module = m.check(y)
    assert any({"take", "matmul"} <= {*step.ops} for step in module.steps)
    assert words_of(module)


@pytest.mark.parametrize("form", ["int8 blocks", "uint4 short blocks"])
def test_blocks_along_the_outputs(form):
    m = Model()
    rows = m.Gather(packed(m, (70, 45), 0, 1, form), m.input(value=[69, 0, 17]))
    module = m.check(m.MatMul(rows, packed(m, (45, 70), 1, 0, form)))
    assert weight_bytes(module) < 2 * 2 * 70 * 45


def test_the_values_of_attention():
    m = Model()
    scores = m.Softmax(m.MatMul(m.input(9, 40), packed(m, (40, 77), 0, 1, "int4 blocks")))
    module = m.check(m.MatMul(scores, packed(m, (77, 22), 0, 1, "int4 blocks")))
    assert ([step.template for step in module.steps], len(words_of(module))) == (["attention"], 2)


def test_a_tail_leaves_room_for_the_scales_and_zero_points():
    m = Model()
    y = m.MatMul(m.input(2, 64), packed(m, (64, 30), 0, 1, "int8 blocks"))
    for _ in range(5):
        y = m.Add(y, m.input(2, 30))
    module = m.check(y, target=f"{TEXTURES} -max_function_args=8")
    assert words_of(module)
    assert max(len(step.launches[0].arguments) for step in module.steps) == 8


def test_codes_that_are_cast_or_that_the_model_makes_of_a_dead_channel():
    m = Model()
    codes = m.const(m.rng.integers(-127, 128, (40, 33)), np.int8)
    y = m.MatMul(m.input(2, 40), m.Mul(m.Cast(codes, to=1), m.weight(33, low=0, high=0.01)))
    floats = m.rng.uniform(-1, 1, (33, 9)) * (np.arange(9) != 4)
    grid = m.const(np.abs(floats).max(0) / 127, "f"), m.const(np.zeros(9), np.int8)
    weight = m.DequantizeLinear(m.QuantizeLinear(m.const(floats, "f"), *grid), *grid)
    assert len(words_of(m.check(m.MatMul(y, weight)))) == 2


def test_a_profile_counts_the_packed_bytes_that_are_read():
    m = Model()
    table = packed(m, (1000, 64), 1, 0, "int4 blocks")
    y = m.MatMul(m.Gather(table, m.input(value=[3])), m.Transpose(table))
    plan = artifact_of(clmlc.compile(m.proto(y))).first
    moved = {work["op"]: work["bytes"] for work in plan.notes["work"]}
    assert moved["take"] == 8 + 36 + 4 * 64
    assert moved["matmul"] == 4 * 64 + 36 * 1000 + 4 * 1000
