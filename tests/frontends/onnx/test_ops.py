"""ONNX ops against onnxruntime, at sizes that are no multiples of any tile."""

import numpy as np
import onnx
import pytest

import clmlc
from clmlc import ir
from clmlc.frontends import import_model
from tests.support.comparing import assert_same
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.small_models import residual_block
from tests.support.sweeps import covering, mostly_slow
from tests.support.targets import BUFFERS, TEXTURES


@pytest.mark.portable
@pytest.mark.parametrize("target", [TEXTURES, BUFFERS, "opencl"])
@pytest.mark.parametrize("precision", ["float32", "float16_acc32", "float16"])
def test_residual_block_at_five_channels(target, precision):
    m, y = residual_block()
    module = m.check(y, target=target, precision=precision)
    assert len(module.steps) == 3
    stored = {tensor.storage for tensor in module.tensors if tensor.role == "activation"}
    assert stored == {"float32" if precision == "float32" else "float16"}


CONVOLUTIONS = [
    ((1, 3, 13, 11), (7, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}, "conv"),
    ((5, 3, 9, 9), (3, 3, 3, 3), {"pads": [1] * 4}, "conv"),
    ((1, 18, 10, 13), (9, 18, 3, 2), {"pads": [2, 0, 1, 3], "dilations": [2, 3]}, "conv"),
    ((1, 6, 20, 20), (5, 6, 9, 9), {"auto_pad": "SAME_LOWER", "strides": [3, 2]}, "conv"),
    ((2, 70, 5, 7), (13, 70, 1, 1), {}, "conv_1x1"),
    ((1, 9, 7, 9), (6, 9, 1, 1), {"strides": [2, 2], "pads": [1, 0, 0, 1]}, "conv_1x1"),
    ((1, 16, 6, 7), (24, 8, 3, 3), {"group": 2, "pads": [1] * 4}, "conv"),
    ((1, 6, 6, 7), (8, 3, 3, 3), {"group": 2, "pads": [1] * 4}, "conv"),
    ((1, 9, 6, 7), (6, 3, 3, 3), {"group": 3}, "generic"),
    ((1, 5, 6, 7), (10, 1, 3, 3), {"group": 5, "pads": [1] * 4}, "generic"),
    (
        (1, 6, 12, 12),
        (6, 1, 5, 5),
        {"group": 6, "strides": [2, 2], "pads": [1, 1, 2, 2]},
        "depthwise",
    ),
    (
        (2, 11, 90, 71),
        (11, 1, 3, 3),
        {"group": 11, "pads": [2] * 4, "dilations": [2, 2]},
        "depthwise",
    ),
    ((2, 5, 37), (7, 5, 4), {"pads": [2, 1], "strides": [2]}, "conv"),
    ((1, 7, 37), (7, 1, 9), {"group": 7, "auto_pad": "SAME_UPPER"}, "depthwise"),
    ((1, 5, 4, 5, 6), (6, 5, 2, 3, 3), {"pads": [1] * 6}, "conv"),
]


@covering(("data, weight, attributes, template", CONVOLUTIONS), ("target", [TEXTURES, BUFFERS]))
def test_convolution(target, data, weight, attributes, template):
    m = Model()
    y = m.Conv(m.input(*data), m.weight(*weight), m.weight(weight[0]), **attributes)
    assert m.check(y, target=target).steps[-1].template == template


@pytest.mark.portable
@pytest.mark.parametrize(
    ("data", "weight", "attributes"),
    [
        ((1, 6, 5, 7), (6, 3, 4, 4), {"strides": [2, 2], "pads": [1] * 4}),
        (
            (1, 6, 5, 7),
            (6, 3, 3, 3),
            {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1], "group": 2},
        ),
        ((2, 5, 4, 6), (5, 9, 3, 2), {"strides": [1, 3], "dilations": [2, 2]}),
        ((1, 8, 4, 5), (8, 4, 3, 3), {"strides": [3, 2], "output_shape": [11, 10], "group": 2}),
        ((1, 3, 4, 5), (3, 2, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((1, 5, 9), (5, 6, 5), {"strides": [2], "pads": [0, 3]}),
    ],
)
def test_transposed_convolution(data, weight, attributes):
    m = Model()
    bias = m.weight(weight[1] * attributes.get("group", 1))
    m.check(m.ConvTranspose(m.input(*data), m.weight(*weight), bias, **attributes))


def test_convolution_with_weights_given_at_run_time():
    m = Model()
    m.check(m.Conv(m.input(1, 6, 7, 5), m.input(5, 6, 3, 3), m.input(5), pads=[1] * 4))


@mostly_slow("channels", [1, 2, 3, 5, 7], quick=[0, 2, 3])
def test_padding_lanes_never_leak(channels):
    m = Model()
    a, b = (m.conv(m.input(1, 3, 6, 5), 3, channels, 1) for _ in range(2))
    ratio = m.Div(a, m.Add(m.Abs(b), m.Exp(m.Log(m.Sigmoid(b)))))
    m.check(m.conv(ratio, channels, 3), m.ReduceMin(ratio, axes=[1]), m.Softmax(ratio, axis=1))


@pytest.mark.portable
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
        (
            "MaxPool",
            {"kernel_shape": [2, 3], "dilations": [2, 1], "strides": [3, 2], "ceil_mode": 1},
        ),
        ("MaxPool", {"kernel_shape": [5, 5], "auto_pad": "SAME_UPPER"}),
        (
            "AveragePool",
            {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1},
        ),
        (
            "AveragePool",
            {
                "kernel_shape": [4, 4],
                "strides": [2, 2],
                "pads": [1] * 4,
                "ceil_mode": 1,
                "count_include_pad": 1,
            },
        ),
        ("AveragePool", {"kernel_shape": [3, 3], "pads": [0, 2, 1, 1], "dilations": [2, 2]}),
        ("GlobalAveragePool", {}),
        ("GlobalMaxPool", {}),
    ],
)
def test_pooling(op, attributes):
    m = Model(opset=22)
    # All negative, so that a border of zeros would win a maximum.
    m.check(getattr(m, op)(m.input(2, 5, 17, 14, low=-2, high=-1), **attributes))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 517), (517, 33)),
        ((37, 19), (19, 6)),
        ((2, 3, 5, 24), (24, 8)),
        ((2, 1, 5, 7), (3, 7, 9)),
        ((6,), (2, 6, 3)),
        ((4, 6), (6,)),
    ],
)
def test_matmul(left, right):
    m = Model()
    x = m.input(*left)
    m.check(m.MatMul(x, m.weight(*right)), m.MatMul(x, m.input(*right)))


def test_gemm():
    m = Model()
    y = m.Gemm(m.input(9, 5), m.weight(7, 9), m.weight(7), transA=1, transB=1, alpha=0.5, beta=2.0)
    assert len(m.check(y).steps) == 1


@pytest.mark.parametrize(
    "op",
    ["Relu", "Sigmoid", "Tanh", "LeakyRelu", "Elu", "Selu", "HardSigmoid", "HardSwish", "Softplus",
     "Softsign", "Mish", "Gelu", "Erf", "Abs", "Neg", "Exp", "Floor", "Ceil", "Round", "Sign",
     "Sin", "Cos", "Reciprocal", "Identity", "Dropout"],
)  # fmt: skip
def test_activation(op):
    m = Model(opset=20)
    m.check(getattr(m, op)(m.input(3, 20, low=-30, high=30)))


def test_batch_norm_prelu_and_clip():
    m = Model()
    statistics = (m.weight(5), m.weight(5), m.weight(5), m.weight(5, low=0.1))
    y = m.BatchNormalization(m.input(2, 5, 3, 7), *statistics, epsilon=0.01)
    y = m.PRelu(y, m.weight(5, 1, 1))
    upper = m.input(value=np.float32(0.3))
    m.check(
        m.Clip(y, m.const(-0.2, "f")),
        m.Clip(y, "", upper),
        m.InstanceNormalization(y, *statistics[:2]),
    )


@pytest.mark.parametrize(
    ("left", "right"),
    [((1, 160, 1), (384,)), ((17, 1), (17, 8)), ((), (3, 5)), ((2, 1, 3, 1, 5), (4, 1, 7, 1))],
)
def test_broadcasting(left, right):
    m = Model()
    a, b = m.input(*left, low=0.5), m.input(*right, low=0.5)
    m.check(m.Sub(a, b), m.Div(b, a), m.Pow(a, b), m.Max(a, b), m.Where(m.Less(a, b), a, b))


def test_broadcasting_onto_blocked_tensors():
    m = Model()
    x = m.input(2, 3, 5, 6)
    wide, thin = m.conv(x, 3, 6), m.conv(x, 3, 1)
    m.check(m.Mul(thin, wide), m.Add(wide, m.input(6)), m.Sub(wide, m.weight(3, 1, 1, 1, 1)))


@pytest.mark.portable
@covering(("keepdims", [0, 1]), ("axes", [[1], [2, 3], [0, 2], [-1], [0, 1, 2, 3]]))
def test_reductions(axes, keepdims):
    m = Model(opset=18)
    x = m.conv(m.input(2, 3, 23, 19), 3, 6, 1)
    kinds = ("ReduceMean", "ReduceMax", "ReduceL2")
    m.check(*(getattr(m, kind)(x, m.ints(*axes), keepdims=keepdims) for kind in kinds))


@pytest.mark.parametrize("last", [0, 1])
def test_arg_max_breaks_ties_as_asked(rng, last):
    m = Model()
    x = m.input(value=rng.integers(4, size=(3, 1500, 5)).astype(np.float32))
    m.check(
        m.ArgMax(x, axis=1, select_last_index=last),
        m.ArgMin(x, axis=2, keepdims=0, select_last_index=last),
    )


@pytest.mark.parametrize("opset", [11, 17])
def test_softmax_on_every_axis(opset):
    m = Model(opset)
    x = m.input(2, 5, 3, 37, low=-50, high=50)
    m.check(*(m.Softmax(x, axis=axis) for axis in range(4)), m.LogSoftmax(x, axis=-1))


@pytest.mark.parametrize(
    "shape", [(1009,), (1, 3, 1031), (2, 3, 5, 7, 11), (1, 1, 1, 1), (2, 4100)]
)
def test_any_launch_size(shape):
    m = Model()
    x = m.input(*shape)
    m.check(m.Tanh(x), m.Softmax(x), m.Transpose(x), m.ReduceSum(x, m.ints(-1)))


@pytest.mark.parametrize("axis", [0, 1, 3])
def test_concat_and_slice_across_slices(axis):
    m = Model()
    x = m.input(2, 3, 6, 6)
    parts = [m.conv(x, 3, n if axis == 1 else 5, 1) for n in (3, 5, 2)]
    joined = m.Concat(*parts, axis=axis)
    cut = m.Slice(joined, m.ints(1, -1), m.ints(8, -100), m.ints(1, 2), m.ints(1, -2))
    m.check(m.MaxPool(joined, kernel_shape=[2, 2]), cut)


def test_concat_of_more_inputs_than_a_kernel_takes():
    m = Model()
    y = m.Concat(*(m.input(2, 1 + n % 3) for n in range(140)), axis=1)
    for limit in (8, 128):
        module = m.check(y, target=f"{TEXTURES} -max_function_args={limit}")
        assert max(len(step.reads) for step in module.steps) < limit


def test_channel_shuffle_is_one_kernel():
    m = Model()
    groups = m.Reshape(m.input(1, 6, 4, 5), m.ints(0, 2, -1, 4, 5))
    y = m.Reshape(m.Transpose(groups, perm=[0, 2, 1, 3, 4]), m.ints(1, 6, 4, 5))
    assert len(m.check(y).steps) == 1


def test_shape_ops():
    m = Model()
    x = m.input(1, 8, 2, 6)
    batch = m.Unsqueeze(m.Gather(m.Shape(x), m.const(1, np.int64)), m.ints(0))
    m.check(
        m.Reshape(x, m.Concat(batch, m.ints(-1), axis=0)),
        m.Flatten(x, axis=-1),
        m.Squeeze(x),
        m.Expand(x, m.ints(3, 1, 1, 1)),
        *m.Split(x, m.ints(3, 5), axis=1, outputs=2),
        m.DepthToSpace(x, blocksize=2),
        m.DepthToSpace(x, blocksize=2, mode="CRD"),
        m.SpaceToDepth(x, blocksize=2),
        m.Gather(x, m.input(value=np.int64([[7, -1], [0, -8]])), axis=1),
        m.Slice(x, m.ints(2), m.ints(2), m.ints(1)),
    )


def test_attributes_of_old_opsets():
    m = Model(opset=9)
    x = m.input(1, 8, 1, 10)
    m.check(
        m.Transpose(m.Squeeze(x, axes=[2]), perm=[0, 2, 1]),
        m.Slice(x, starts=[1], ends=[5], axes=[3]),
        m.Pad(x, pads=[0, 1, 0, 2, 0, 0, 1, 0], value=1.5),
        m.Clip(x, min=-0.5, max=0.25),
        m.Upsample(x, m.const([1, 1, 2, 1.5], "f")),
    )


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    m = Model(opset=19)
    x = m.conv(m.input(1, 3, 5, 6), 3, 5)
    m.check(m.Pad(x, m.ints(0, 2, 1, 0, 0, 1, 3, 2), m.const(0.5, "f"), mode=mode))


@pytest.mark.parametrize(("op", "opset", "least"), [("Resize", 10, 0.6), ("Upsample", 9, 1.2)])
def test_old_resizing_rounds_each_axis_by_its_own_scale(op, opset, least):
    m = Model(opset=opset)
    x = m.input(1, 2, 21, 19)
    scales = [m.const([1, 1, *pair], "f") for pair in ((least, 1.7), (2.4, least))]
    m.check(*(getattr(m, op)(x, s, mode=mode) for s in scales for mode in ("nearest", "linear")))


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "half_pixel_symmetric"])
def test_the_nearest_element_is_found_in_float32(coordinates):
    m = Model(opset=19)
    x = m.input(1, 1, 19, 55)
    results = [
        m.Resize(x, "", scales, coordinate_transformation_mode=coordinates, nearest_mode=rounding)
        for scales in (m.const([1, 1, *pair], "f") for pair in ((3.5, 1.2), (2.4, 3.1), (0.3, 2.9)))
        for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    ]
    model = m.proto(*results)
    assert_same(ir.interpret(import_model(model), m.feeds), onnxruntime_outputs(model, m.feeds), 0)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"]
)
def test_resize(mode, coordinates):
    m = Model(opset=18)
    x = m.conv(m.input(1, 3, 6, 7), 3, 5)
    words = {"mode": mode, "coordinate_transformation_mode": coordinates}
    m.check(
        m.Resize(x, "", m.const([1, 1, 1.5, 2], "f"), **words),
        m.Resize(x, "", m.const([1, 1, 1.15, 1.1], "f"), **words),
        m.Resize(x, "", "", m.ints(1, 5, 4, 10), nearest_mode="floor", **words),
    )


@pytest.mark.parametrize("precision", ["float16_acc32", "float16"])
def test_sums_beyond_the_range_of_half(precision):
    m = Model()
    x = m.input(1, 8, 112, 112, low=5, high=7)
    total = m.ReduceSum(x, m.ints(2, 3))
    m.check(m.GlobalAveragePool(x), m.Div(x, total), precision=precision)


@pytest.mark.portable
@pytest.mark.parametrize("target", [TEXTURES, BUFFERS])
def test_half_storage_rounds_to_nearest_up_to_its_end(target):
    m = Model()
    values = np.float32([1.0009, -1.0009, 1.0004, 65519, np.inf, -np.inf, np.nan, 0])
    values = values.reshape(1, 4, 1, 2)
    y = m.MaxPool(m.input(value=values), kernel_shape=[1, 1])
    module = clmlc.compile(m.proto(y), target, precision="float16_acc32")
    np.testing.assert_array_equal(module(values), values.astype(np.float16))
    for beyond in (65520, -65520, 3e38):
        with pytest.raises(clmlc.RunError, match="overflows a half"):
            module(np.where(values == 0, np.float32(beyond), values))


def test_nan_is_not_hidden_by_activations():
    m = Model()
    x = m.input(value=np.float32([np.nan, -np.inf, np.inf, -1]))
    y = m.Max(m.const(-1, "f"), m.Clip(m.Relu(x), m.const(0, "f"), m.const(6, "f")))
    np.testing.assert_array_equal(clmlc.compile(m.proto(y))(m.feeds[x]), [np.nan, 0, 6, 0])


def test_outputs_that_are_inputs_constants_or_used_again():
    m = Model()
    x = m.input(1, 3, 4, 4)
    first = m.conv(x, 3, 5)
    m.check(m.conv(first, 5, 2), first, m.Identity(first), m.Identity(x), m.Neg(m.weight(3)))


def test_every_unsupported_node_is_listed_by_name():
    m = Model()
    x = m.input(3, 3)
    y = m.Relu(m.Det(x, name="first det"))
    y = m.Frobnicate(m.Det(y, name="second det"), name="custom", domain="com.example")
    z = m.Reshape(x, m.input(value=np.int64([9])), name="open reshape")
    with pytest.raises(clmlc.ModelError) as error:
        clmlc.compile(m.proto(y, z))
    for word in (
        "Det",
        "'first det', 'second det'",
        "com.example.Frobnicate",
        "'open reshape'",
        "params=",
    ):
        assert word in str(error.value)


def test_open_dimensions_need_shapes():
    m = Model()
    model = m.proto(m.Relu(m.input(2, 3)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    with pytest.raises(clmlc.Error, match=r"\(batch, 3\).*--shape x0=1,3"):
        clmlc.compile(model)
    with pytest.raises(clmlc.Error, match="fixes input 'x0'"):
        clmlc.compile(model, shapes={"x0": (2, 4)})
    assert clmlc.compile(model, shapes={"x0": (5, 3)})(np.ones((5, 3))).shape == (5, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"\xff" * 100, "not an ONNX model"),
    ],
)
def test_files_that_are_no_models(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(clmlc.ModelError, match=message):
        clmlc.compile(tmp_path / "m.onnx")


def test_external_data(tmp_path):
    m, y = residual_block()
    expected = clmlc.compile(m.proto(y)).run(m.feeds)[y]
    onnx.save(
        m.proto(y), tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    np.testing.assert_array_equal(clmlc.compile(tmp_path / "m.onnx").run(m.feeds)[y], expected)
    (tmp_path / "w").unlink()
    with pytest.raises(clmlc.ModelError, match="keeps in 'w': there is no such file"):
        clmlc.compile(tmp_path / "m.onnx")
