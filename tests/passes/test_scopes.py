import random

import pytest
from hypothesis import strategies as st

import clmlc
from clmlc import ir
from clmlc.testing import assert_scopes, build_run_compare
from tests.support.ir_graphs import conv, random_const
from tests.support.onnx_builder import Model
from tests.support.sweeps import drawn
from tests.support.targets import TEXTURES

G, T, N, W = "global", "global.texture", "global.texture-nhwc", "global.texture-weight"
PULL_REQUEST_13153 = {False: [G, T, N, T, N, T, G, G], True: [G, T, N, T, G, N, T, G]}


@pytest.mark.portable
@pytest.mark.parametrize("precision", ["float32", "float16_acc32"])
@pytest.mark.parametrize("swapped", [False, True])
def test_tvm_pull_request_13153(rng, swapped, precision):
    x = ir.var("data", shape=(1, 4, 40, 40))
    w1, w2 = (ir.var(name, shape=(4, 4, 3, 3)) for name in ("weight1", "weight2"))
    words = {"padding": [1, 1, 1, 1], "channels": 4, "kernel_size": (3, 3), "out_dtype": "float32"}
    mean = ir.mean(x, axis=1, keepdims=True)
    conv1 = ir.nn.conv2d(x, w1, data_layout="NCHW", kernel_layout="OIHW", **words)
    conv2 = ir.nn.conv2d(conv1, w2, **words)
    sides = [ir.add(conv1, conv2), ir.multiply(ir.add(mean, conv1), conv2)]
    build_run_compare(
        ir.Function([x, w1, w2], ir.add(*(sides[::-1] if swapped else sides))),
        params={w.name: rng.uniform(-1, 1, w.shape) for w in (w1, w2)},
        precision=precision,
        scopes=PULL_REQUEST_13153[swapped],
    )


@pytest.mark.parametrize("swapped", [False, True])
def test_tvm_pull_request_13153_from_onnx(swapped):
    m = Model()
    x = m.input(1, 4, 40, 40)
    conv1 = m.Conv(x, m.weight(4, 4, 3, 3), pads=[1] * 4)
    conv2 = m.Conv(conv1, m.weight(4, 4, 3, 3), pads=[1] * 4)
    sides = [m.Add(conv1, conv2), m.Mul(m.Add(m.ReduceMean(x, axes=[1]), conv1), conv2)]
    module = m.check(m.Add(*(sides[::-1] if swapped else sides)))
    assert module.memory_scopes == PULL_REQUEST_13153[swapped]


def test_residual(rng):
    x = ir.var("x", (1, 32, 20, 20))
    stem = conv(rng, x, 32, 1)
    y = ir.nn.relu(ir.nn.bias_add(conv(rng, stem, 32, 1), random_const(rng, 32)) + stem)
    function = ir.Function([x], conv(rng, y, 32, 1))
    build_run_compare(function, scopes=[G, T, W, T, W, W, T, W, G])


def test_branches_concat_and_pooling(rng):
    x = ir.var("x", (1, 32, 20, 20))
    stem = ir.named(conv(rng, x, 96, 1), "stem")
    pooled = ir.named(ir.nn.max_pool2d(stem, 2, 2), "pooled")
    strided = ir.named(conv(rng, stem, 5, strides=2), "strided")
    joined = ir.named(ir.concatenate([strided, pooled], 1), "joined")
    average = ir.named(ir.nn.global_avg_pool2d(conv(rng, joined, 24, 1)), "average")
    scopes = {"stem": N, "pooled": N, "strided": T, "joined": N, "average": W, "output": G}
    build_run_compare(ir.Function([x], conv(rng, average, 8, 1)), scopes=scopes)


def test_shared_weights_are_one_texture(rng):
    x, weight = ir.var("x", (1, 4, 40, 40)), random_const(rng, 4, 4, 3, 3)
    y = ir.nn.conv2d(ir.nn.conv2d(x, weight, padding=1), weight, padding=1)
    build_run_compare(ir.Function([x], y), scopes=[G, T, N, T, G])


def test_readers_that_disagree_get_a_buffer_and_a_copy(rng):
    x = ir.var("x", (1, 4, 40, 40))
    shared = ir.named(conv(rng, x, 4), "shared")
    function = ir.Function([x], [conv(rng, shared, 4), ir.nn.softmax(shared)])
    module = build_run_compare(function, scopes={"shared": G, "shared/texture": T})
    assert [step.ops for step in module.steps] == [
        ("pack",), ("conv2d",), ("copy",), ("conv2d",), ("softmax",),
    ]  # fmt: skip


@pytest.mark.parametrize(("limit", "scope"), [(16384, T), (81, T), (80, G)])
def test_a_tensor_that_no_image_holds_becomes_a_buffer(rng, limit, scope):
    x = ir.var("x", (1, 4, 8, 30))
    wide = ir.named(conv(rng, x, 40, 1), "wide")
    target = f"{TEXTURES} -texture_spatial_limit={limit}"
    function = ir.Function([x], conv(rng, wide, 4))
    module = build_run_compare(function, target=target, scopes={"wide": scope})
    assert all(max(tensor.width, tensor.height) < limit for tensor in module.tensors)


@pytest.mark.parametrize("shape", [(1, 4, 1, 16385), (1, 4, 16385, 1)])
def test_an_axis_past_the_real_limit_wraps(shape):
    m = Model()
    module = m.check(m.conv(m.Relu(m.conv(m.input(*shape), 4, 4, 1)), 4, 4, 1))
    activations = [tensor for tensor in module.tensors if tensor.role == "activation"]
    assert {(t.width, t.height) for t in activations} == {(2048, 9)}


def test_the_helper_shows_which_scope_differs(rng):
    x = ir.var("x", (1, 4, 40, 40))
    module = clmlc.compile(ir.Function([x], conv(rng, x, 4)))
    assert_scopes(module, ["", T, N, ""])
    with pytest.raises(AssertionError, match=r"!\s+x/packed .* global.texture\s+global "):
        assert_scopes(module, [G, G, N, G])
    with pytest.raises(AssertionError, match="4 tensors, 3 expected"):
        assert_scopes(module, [G, T, N])
    with pytest.raises(AssertionError, match="Unknown tensor 'y'"):
        assert_scopes(module, {"y": G})


def random_model(recipe):
    m = Model()
    values = [m.input(1, 4, 6, 6)]
    for kind, first, second in recipe:
        a, b = values[first % len(values)], values[second % len(values)]
        values.append(
            {
                "conv": lambda a=a: m.conv(a, 4, 4),
                "pool": lambda a=a: m.MaxPool(a, kernel_shape=[3, 3], pads=[1] * 4),
                "add": lambda a=a, b=b: m.Add(a, b),
                "mean": lambda a=a, b=b: m.Mul(m.ReduceMean(a, axes=[1]), b),
                "softmax": lambda a=a: m.Softmax(a),
                "swap": lambda a=a: m.Transpose(a, perm=[0, 1, 3, 2]),
            }[kind]()
        )
    return m, values[1:][-3:]


KINDS = st.sampled_from(["conv", "conv", "pool", "add", "add", "mean", "softmax", "swap"])


@drawn(
    st.lists(st.tuples(KINDS, st.integers(0, 9), st.integers(0, 9)), min_size=3, max_size=9),
    st.integers(),
    quick=20,
    slow=60,
)
def test_no_scope_depends_on_the_order_of_building_or_visiting(recipe, seed):
    m, outputs = random_model(recipe)
    original = clmlc.compile(m.proto(*outputs))
    random.Random(seed).shuffle(m.nodes)
    assert clmlc.compile(m.proto(*outputs)).memory_scopes == original.memory_scopes

    def described(module):
        """What each kernel reads and writes. Names may differ, where twins were merged."""
        scopes = module.memory_scopes
        return sorted(
            (step.ops, [scopes[i] for i in (*step.reads, *step.writes)]) for step in module.steps
        )

    assert described(clmlc.compile(m.proto(*outputs[::-1]))) == described(original)


@pytest.mark.parametrize(
    "layer",
    [
        lambda m, x: m.Conv(x, m.weight(1, 5, 1, 2, 3)),
        lambda m, x: m.Conv(x, m.weight(6, 5, 1, 2, 3)),
        lambda m, x: m.MaxPool(x, kernel_shape=[1, 2, 3]),
        lambda m, x: m.ConvTranspose(x, m.weight(5, 6, 1, 2, 1), pads=[0, 0, 1, 0, 0, 1]),
    ],
)
def test_a_product_reads_the_result_of_a_window_in_three_dimensions(layer):
    m = Model()
    m.check(m.MatMul(layer(m, m.input(1, 5, 2, 3, 12)), m.weight(10, 3)))
