"""GGUF tensors keep their values and their size, against the `gguf` package's dequantiser."""

import ml_dtypes
import numpy as np
import pytest
from attrs import evolve

import clmlc
from clmlc.debug.inspection.weights import weight_facts
from clmlc.errors import ModelError
from clmlc.graph import Function, Input, Node, TensorType, constant
from clmlc.graph.quantized import quantized_of
from clmlc.ops import movement
from clmlc.ops.derived import derived
from clmlc.ops.gather import take
from clmlc.ops.matmul import matmul
from clmlc.runtime.module import artifact_of
from tests.support.comparing import TIGHT, assert_close
from tests.support.gguf_blocks import BLOCK_TYPES, random_blocks, random_tensor, tensor_in
from tests.support.knobs import with_knobs
from tests.support.large_models import count_as_large
from tests.support.sweeps import covering, one_in
from tests.support.targets import BUFFERS, TEXTURES

KINDS = pytest.mark.parametrize("kind", BLOCK_TYPES)
# For 256 weights. A byte for each factor of 6 bits is 4 more than the file has.
GROWTH = {"Q4_K": 4, "Q5_K": 4}


def variable(shape, dtype="float32"):
    return Node(Input(), (), TensorType(shape, dtype), "x")


def function_of(x, *results):
    return Function([x], {f"y{n}": evolve(y, name=f"y{n}") for n, y in enumerate(results)})


def linear(x, weight):
    return matmul(x, movement.transpose(weight))


def depth_of(kind):
    """An odd number of blocks."""
    return 768 if kind.endswith("K") else 352


def packed_weights(module):
    (plan,) = artifact_of(module).entries.values()
    return [weight for weight in weight_facts(plan) if weight["scales"]]


def assert_packed(module, kind, shape, file_bytes):
    """Rows are padded to fours."""
    (weight,) = packed_weights(module)
    row_bytes = file_bytes // shape[0] + GROWTH.get(kind, 0) * shape[1] // 256
    assert weight["bytes"] == row_bytes * (shape[0] + -shape[0] % 4)
    assert weight["storage"] == f"int{kind[1]}"


@KINDS
def test_values_are_exact(tmp_path, kind):
    node, values, _ = random_tensor(tmp_path, kind, (2, 3, 512))
    assert (node.name, node.dtype) == (f"{kind}.0", "float32")
    np.testing.assert_array_equal(node.value, values)
    box = (slice(1, 2), slice(1, 3), slice(45, 301))
    np.testing.assert_array_equal(node.read(box), values[box])


@pytest.mark.parametrize(
    ("kind", "dtype"), [("F32", np.float32), ("F16", np.float16), ("BF16", ml_dtypes.bfloat16)]
)
@pytest.mark.parametrize("shape", [(7,), (131, 129)])
def test_floats(tmp_path, rng, kind, dtype, shape):
    values = rng.standard_normal(shape).astype(dtype)
    node = tensor_in(tmp_path / "floats", values, shape, kind)
    assert node.dtype == "float32"
    np.testing.assert_array_equal(node.value, values.astype(np.float32))


@covering(("kind", BLOCK_TYPES), ("name, rows", [("matvec", 1), ("matvec", 3), ("matmul", 19)]),
          ("target", [TEXTURES, BUFFERS]))  # fmt: skip
def test_products(tmp_path, rng, kind, name, rows, target):
    shape = (21, depth_of(kind))
    weight, values, size = random_tensor(tmp_path, kind, shape)
    x, data = variable((rows, shape[1])), rng.standard_normal((rows, shape[1]), np.float32) + 1
    module = with_knobs(function_of(x, linear(x, weight) + 0.5), name, target, seed=kind)
    assert_close(module.run({"x": data})["y0"], data @ values.T + 0.5, TIGHT["float32"])
    assert_packed(module, kind, shape, size)


@covering(
    ("kind", BLOCK_TYPES),
    ("words, split", [(1, 1), (2, 4), (8, 2)]),
    ("target", [TEXTURES, BUFFERS]),
)
def test_gated_layers_that_read_ahead(tmp_path, rng, kind, words, split, target):
    shape = (21, depth_of(kind))
    (gate, gates, _), (up, ups, _) = (random_tensor(tmp_path, kind, shape, n) for n in range(2))
    x, data = variable((1, shape[1])), rng.standard_normal((1, shape[1]), np.float32) + 1
    function = function_of(x, (linear(x, gate) + 0.5) * linear(x, up))
    module = with_knobs(function, "matvec", target, words=words, split=split, ahead=1, fused=1)
    expected = (data @ gates.T + 0.5) * (data @ ups.T)
    assert_close(module.run({"x": data})["y0"], expected, TIGHT["float32"])


@one_in(3, "kind", BLOCK_TYPES)
@pytest.mark.parametrize(("rows", "precision"), [(1, "float16_acc32"), (19, "float16")])
def test_half_precisions(tmp_path, rng, kind, rows, precision):
    weight, values, _ = random_tensor(tmp_path, kind, (21, 512))
    x, data = variable((rows, 512)), rng.standard_normal((rows, 512), np.float32)
    module = clmlc.compile(function_of(x, linear(x, weight)), TEXTURES, precision=precision)
    assert_close(module.run({"x": data})["y0"], data @ values.T, TIGHT[precision])


@covering(("kind", BLOCK_TYPES), ("target", [TEXTURES, "opencl"]))
def test_look_ups_are_exact(tmp_path, kind, target):
    shape, rows = (23, depth_of(kind)), np.int32([22, 0, 5, 5, 13])
    table, values, size = random_tensor(tmp_path, kind, shape)
    x = variable(rows.shape, "int32")
    module = clmlc.compile(function_of(x, take(table, x, 0)), target, precision="float32")
    np.testing.assert_array_equal(module.run({"x": rows})["y0"], values[rows])
    assert_packed(module, kind, shape, size)


@KINDS
def test_moves_and_factors_keep_the_form(tmp_path, monkeypatch, kind):
    count_as_large(monkeypatch, 1024)
    (a, first, _), (b, second, _) = (random_tensor(tmp_path, kind, (n, 512), n) for n in (5, 6))
    joined = movement.concatenate([movement.transpose(a), movement.transpose(b)], 1)
    factors = np.float32(2) ** np.arange(-4, 4, dtype=np.float32)
    moved = derived(movement.slice_axes(joined, {0: slice(64, 500), 1: slice(2, 10)}) * factors)
    np.testing.assert_array_equal(moved.value, np.vstack([first, second]).T[64:500, 2:10] * factors)
    before, after = quantized_of(a), quantized_of(moved)
    assert (after.field, after.blocks) == (before.field, before.blocks[::-1])
    assert bool(quantized_of(after.scales)) == kind.endswith("K")


def test_unlike_types_can_be_joined(tmp_path, rng):
    tensors = [random_tensor(tmp_path, kind, (5, 256)) for kind in ("Q4_0", "Q5_1", "Q6_K")]
    nodes, values, _ = zip(*tensors, strict=True)
    x, data = variable((1, 256)), rng.standard_normal((1, 256), np.float32)
    function = function_of(x, linear(x, movement.concatenate(nodes, 0)))
    result = clmlc.compile(function, precision="float32").run({"x": data})["y0"]
    assert_close(result, data @ np.vstack(values).T, TIGHT["float32"])


def test_only_like_projections_merge(tmp_path, rng):
    kinds = ("Q4_K", "Q4_K", "Q6_K", "Q4_1")
    tensors = [random_tensor(tmp_path, kind, (8, 512), n) for n, kind in enumerate(kinds)]
    x, data = variable((1, 512)), rng.standard_normal((1, 512), np.float32)
    sums = [matmul(linear(x, node), constant(np.ones((8, 1), "f"))) for node, *_ in tensors]
    module = clmlc.compile(function_of(x, *sums), precision="float32")
    for result, (_, values, _) in zip(module.run({"x": data}).values(), tensors, strict=True):
        assert_close(result, (data @ values.T).sum(1, keepdims=True), 1e-4)
    sizes = sorted(weight["bytes"] for weight in packed_weights(module))
    assert sizes == [8 * 2 * 160, 8 * 2 * 210, 16 * 2 * 148]


@one_in(4, "kind", list(BLOCK_TYPES)[::-1])
def test_a_tied_table_beyond_an_allocation_is_stored_once(tmp_path, kind):
    table, values, size = random_tensor(tmp_path, kind, (101, 512))
    x, token = variable((1,), "int32"), np.int32([77])
    function = function_of(x, linear(take(table, x, 0), table))
    module = clmlc.compile(function, f"{TEXTURES} -max_allocation=16384", precision="float32")
    assert_close(module.run({"x": token})["y0"], values[token] @ values.T, TIGHT["float32"])
    assert len(packed_weights(module)) >= 4
    assert size < clmlc.inspect(module).memory["constant_bytes"] < 1.07 * size


def test_other_types_are_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match=r"'w' has the type Q3_K.*Q4_K"):
        tensor_in(tmp_path / "w", np.zeros(110, np.uint8), (1, 256), "Q3_K")


@pytest.mark.parametrize("shape", [(3, 64), (2, 48), (0, 32), ()])
def test_a_shape_must_fit_the_bytes(tmp_path, shape):
    with pytest.raises(ModelError, match="'w' has 54 bytes for the shape"):
        tensor_in(tmp_path / "w", np.zeros(54, np.uint8), shape, "Q4_0")


def test_a_scale_must_be_finite(tmp_path):
    raw, x = random_blocks("Q4_0", (8, 64)), variable((1, 64))
    raw[5, 18:20] = np.float16([np.nan]).view(np.uint8)
    with pytest.raises(ModelError, match="scale of the tensor 'w' is not finite"):
        clmlc.compile(function_of(x, linear(x, tensor_in(tmp_path / "w", raw, (8, 64), "Q4_0"))))
