"""float64, bfloat16, and integers of 4 and 2 bits."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import clmlc
from clmlc import onnx_backend
from clmlc.frontends.onnx.registry import CONVERTERS
from clmlc.testing import assert_close
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.sweeps import one_in

FLOAT, DOUBLE, BFLOAT16 = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.BFLOAT16
RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}

pytestmark = pytest.mark.filterwarnings("ignore::clmlc.ClmlcWarning")


def element_type(dtype):
    return getattr(TensorProto, dtype.upper())


def reference(model, feeds):
    names = [output.name for output in model.graph.output]
    return dict(zip(names, ReferenceEvaluator(model).run(None, feeds), strict=True))


def assert_equal_values(actual, expected, dtype):
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual, expected.astype(dtype))


@one_in(2, "dtype", RANGES)
def test_quantising_to_few_bits(dtype, rng):
    m, (low, high) = Model(opset=25), RANGES[dtype]
    x, outputs = m.input(3, 7, 5, low=-12, high=12), []
    for shape, how in [((), {}), ((7,), {}), ((5,), {"axis": -1}), ((3, 3, 5), {"block_size": 3})]:
        scale = m.weight(*shape, low=0.1, high=0.6)
        zero = m.const(rng.integers(low, high + 1, shape), dtype)
        for rest, typed in (([zero], {}), ([], {"output_dtype": element_type(dtype)})):
            steps = m.QuantizeLinear(x, scale, *rest, **how, **typed)
            outputs += [steps, m.DequantizeLinear(steps, scale, *rest, **how)]
    model = m.proto(*outputs)
    actual, expected = clmlc.compile(model).run(m.feeds), reference(model, m.feeds)
    for steps, real in zip(outputs[::2], outputs[1::2], strict=True):
        assert_equal_values(actual[steps], expected[steps], "int8" if low else "uint8")
        assert (actual[steps].min(), actual[steps].max()) == (low, high)
        assert_close(actual[real], expected[real], 1e-6)


@pytest.mark.parametrize("precision", ["float32", "float16_acc32"])
def test_a_layer_between_four_bit_pairs(precision):
    m = Model(opset=21)

    def pair(x, scale, zero):
        grid = m.const(scale, np.float32), m.const(*zero)
        return m.DequantizeLinear(m.QuantizeLinear(x, *grid), *grid)

    x, weights = pair(m.input(5, 9), 0.125, (7, "uint4")), pair(m.weight(9, 3), 0.125, (1, "int4"))
    y = pair(m.MatMul(x, weights), 0.25, (-1, "int4"))
    m.check(y, precision=precision, tolerance=1e-6)
    assert clmlc.verify(m.proto(y)).ok


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_casts_through_four_bits_round_and_wrap(dtype):
    m = Model(opset=21)
    floats = np.float32([0.4, 0.5, 0.49999997, 1.5, 2.5, -0.5, -1.6, 7.6, -9, 100, 300])
    integers = np.int32([-17, -9, -8, 0, 7, 8, 15, 16, 1000])
    sources = m.input(value=floats), m.input(value=integers), m.const(floats), m.const(integers)
    narrow = [m.Cast(x, to=element_type(dtype)) for x in sources]
    narrow.append(m.Cast(narrow[1], to=element_type("uint4" if dtype == "int4" else "int4")))
    narrow.append(m.CastLike(sources[0], narrow[1]))
    m.check(*(m.Cast(x, to=to) for x in narrow for to in (FLOAT, TensorProto.INT32)))


def test_four_bit_inputs_and_outputs_are_bytes():
    m = Model(opset=21)
    values = np.int8([[-8, 7, 0], [3, -1, 5], [1, 2, -4]])
    x, zero = m.input(value=values.astype("int4")), m.input(value=np.array(2, "int4"))
    real, moved = m.DequantizeLinear(x, m.const(0.5, np.float32), zero), m.Transpose(x)
    model = m.proto(real, moved)
    module = clmlc.compile(model)
    for given in (m.feeds, {x: values, zero: 2}):
        outputs = module.run(given)
        assert_equal_values(outputs[real], (values - 2) / 2, "float32")
        assert_equal_values(outputs[moved], values.T, "int8")
    with pytest.raises(clmlc.RunError, match=r"'x0'.*int4 is out of range: .* from -8 to 7"):
        module.run({x: values + 1, zero: 2})
    assert_equal_values(
        clmlc.compile(model, params={x: values}).run({zero: 2})[moved], values.T, "int8"
    )
    with pytest.raises(clmlc.InputError, match="int4 cannot hold"):
        clmlc.compile(model, params={x: values + 1})
    result = clmlc.verify(model)
    assert (result.ok, result.reference) == (True, "onnxruntime")


def test_verify_makes_up_no_bytes_for_four_bits():
    m = Model(opset=21)
    steps = m.Cast(m.input(value=np.ones((3, 5), "uint4")), to=FLOAT)
    result = clmlc.verify(m.proto(m.Mul(steps, m.input(5))))
    assert result.ok and len(result.inputs) == 4


def stray_double(m):
    wide = m.Cast(m.conv(m.input(1, 3, 7, 5), 3, 5), to=DOUBLE)
    return m.Relu(m.Cast(m.Div(wide, m.const(2.7), name="step"), to=FLOAT))


def bfloat16_layers(m):
    x = m.Cast(m.input(5, 301), to=BFLOAT16)
    weights, bias = (m.const(m.rng.uniform(-1, 1, s), "bfloat16") for s in ((301, 7), 7))
    hidden = m.Add(m.Transpose(m.Transpose(m.MatMul(x, weights, name="step"))), bias)
    return m.Tanh(m.Cast(m.Mul(hidden, m.const(0.1, "bfloat16")), to=FLOAT))


@pytest.mark.parametrize("build", [stray_double, bfloat16_layers])
def test_steps_in_other_floats_run_with_one_warning(build):
    m = Model(opset=21)
    model = m.proto(y := build(m))
    with pytest.warns(clmlc.ClmlcWarning, match="in float32.*'step'") as caught:
        module = clmlc.compile(model)
    assert len(caught) == 1
    assert_close(module.run(m.feeds)[y], reference(model, m.feeds)[y], 1e-5)
    for precision in ("float32", "float16_acc32"):
        result = clmlc.verify(model, precision=precision)
        assert (result.ok, result.reference) == (True, "onnxruntime")


def test_a_stray_double_costs_no_launch():
    m, plain = Model(), Model()
    y = plain.Relu(plain.Div(plain.conv(plain.input(1, 3, 7, 5), 3, 5), plain.weight()))
    assert len(m.check(stray_double(m)).steps) == len(plain.check(y).steps)


@pytest.mark.parametrize("build", [stray_double, bfloat16_layers])
def test_verify_finds_a_fault_among_other_floats(build, monkeypatch):
    m = Model(opset=21)
    model = m.proto(build(m))
    for op_type in ("Div", "Mul"):
        monkeypatch.setitem(CONVERTERS, op_type, lambda node: node[0] * 0.5)
    result = clmlc.verify(model)
    assert (result.ok, result.cause) == (False, "import")
    assert result.misread_node.startswith(("step", "mul"))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-6), ("bfloat16", 0)])
def test_other_floats_wherever_they_can_stand(dtype, tolerance):
    m = Model(opset=22)

    def values(*shape):
        return m.rng.uniform(-1, 1, shape).astype(dtype)

    x, flag = m.input(value=values(3, 5)), m.input(value=True)
    filled = m.ConstantOfShape(m.ints(3, 5), value=numpy_helper.from_array(values(1)))
    total = m.Add(m.Mul(x, m.Constant(value=numpy_helper.from_array(values(5)))), filled)
    branches = {
        "then_branch": m.branch(lambda: m.Sub(total, m.CastLike(m.input(5), x))),
        "else_branch": m.branch(lambda: m.Neg(total)),
    }
    chosen = m.Mul(m.If(flag, **branches), m.const(values(3, 1)))
    joined = m.ConcatFromSequence(m.SplitToSequence(chosen), axis=1) if tolerance else chosen
    best, places = m.TopK(joined, m.ints(2), outputs=2)
    model = m.proto(chosen, best, x, filled, places)
    module = clmlc.compile(model)
    assert {tensor.dtype for tensor in module.inputs} == {"float32", "bool"}
    for m.feeds[flag] in np.array([True, False]):
        actual, expected = module.run(m.feeds), reference(model, m.feeds)
        for name in (chosen, best, x, filled):
            assert actual[name].dtype == np.float32
            assert_close(actual[name], expected[name].astype(np.float32), tolerance, name)
        assert_equal_values(actual[places], expected[places], "int64")
    result = clmlc.verify(model)
    assert result.ok, result.not_verified


def test_bfloat16_state_of_a_loop_and_in_a_function():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "own": 1]>
        g (bfloat16[3, 5] x, bfloat16[5] w) => (bfloat16[3, 5] y) <int64 n = {3}, bool go = {1}> {
            y = Loop(n, go, x) <body = b (int64 i, bool c, bfloat16[3, 5] s)
                => (bool d, bfloat16[3, 5] t) { d = Identity(c)  t = own.Step(s, w) }>
        }
        <domain: "own", opset_import: ["": 21]>
        Step (a, b) => (c) { product = Mul(a, b)  c = Add(product, b) }
    """)
    x, w = (np.random.default_rng(0).normal(size=s).astype("bfloat16") for s in ((3, 5), 5))
    (y,) = onnx_backend.run_model(model, [x, w])
    assert_equal_values(y, ((x * w + w) * w + w) * w + w, "bfloat16")
    assert clmlc.verify(model, params={"w": w}).ok


def test_only_the_operands_of_an_output_give_it_bfloat16():
    m = Model(opset=21)
    x, power = m.input(4, 3, low=1, high=2), m.input(value=np.array(1.5, "bfloat16"))
    y = m.Pow(x, power)
    assert_close(clmlc.compile(m.proto(y)).run(m.feeds)[y], m.feeds[x] ** 1.5, 1e-6)


def test_verify_runs_what_onnxruntime_has_no_kernel_for():
    m = Model()
    x = m.input(value=m.rng.normal(size=(1, 3, 5, 7)))
    y = m.Conv(x, m.const(m.rng.normal(size=(2, 3, 3, 3))), m.const([0.5, -1]))
    result = clmlc.verify(m.proto(y))
    assert (result.ok, result.reference) == (True, "onnx.reference")


def test_constants_fold_in_float64_without_a_warning():
    m = Model()
    small = m.Sub(m.Mul(m.const(1e200), m.const([3e-191, 5e-191])), m.const(2999999999.25))
    with warnings.catch_warnings(action="error", category=clmlc.ClmlcWarning):
        m.check(m.Mul(m.input(2), m.Cast(small, to=FLOAT)))


@pytest.mark.parametrize("value", [1e300, -1e39, 1e-60])
def test_a_constant_outside_float32_is_refused(value):
    m = Model()
    filled = m.ConstantOfShape(m.ints(3), value=numpy_helper.from_array(np.array([value])))
    for factor in (m.const(value), filled):
        with pytest.raises(clmlc.ModelError, match="outside the range of float32"):
            clmlc.compile(m.proto(m.Mul(m.Cast(m.input(3), to=DOUBLE), factor)))


def test_bounds_and_masks_outside_float32_do_no_harm():
    m = Model()
    x = m.Clip(m.Cast(m.input(2, 3), to=DOUBLE), m.const(-0.5), m.const(np.finfo(float).max))
    masked = m.Add(x, m.const([0.25, -np.inf, 1e-300]))
    m.check(m.Cast(m.Softmax(m.Mul(masked, m.const(3.0))), to=FLOAT))


# Each has a formula, a result type, inputs that float32 gets right, and inputs that it would not.
AT_RISK = {
    "round trip": (lambda m, x: x, "int64", [5, 1 - 2**24], [5, 2**24 + 1]),
    "difference": (lambda m, x: m.Sub(x, m.ReduceMin(x)), "float", [7, 9], [2**40, 2**40 + 1]),
    "hash": (
        lambda m, x: m.Mod(m.Mul(x, m.const(1000003.0)), m.const(97.0), fmod=1),
        "int64", [3, 16], [3, 19],
    ),
    "to integers": (lambda m, x: m.Mul(x, m.const(1000.0)), "int64", [1.5, 2.25], [1.5, 123456.7]),
    "overflow": (lambda m, x: m.Log(m.Exp(x)), "float", [1.0, 80.0], [1.0, 100.0]),
    "underflow": (lambda m, x: m.Log(m.Exp(x)), "float", [1.0, -80.0], [1.0, -200.0]),
    "root": (lambda m, x: m.Pow(m.Exp(x), m.const(0.01)), "float", [1.0, -80.0], [1.0, -120.0]),
    "remainder": (
        lambda m, x: m.Mod(m.Mul(x, m.const(4001.0)), m.const(10.0), fmod=1),
        "float", [3.0, 7.0], [5001.0, 7001.0],
    ),
    "norm": (lambda m, x: m.Div(x, m.ReduceL2(x)), "float", [3.0, 4.0], [3e30, 4e30]),
}  # fmt: skip


@pytest.mark.parametrize("name", AT_RISK)
def test_a_double_is_right_or_fails_the_run(name):
    m, (formula, dtype, safe, unsafe) = Model(), AT_RISK[name]
    x = m.input(value=np.array(safe, np.int64 if isinstance(safe[0], int) else np.float32))
    module = m.check(m.Cast(formula(m, m.Cast(x, to=DOUBLE)), to=element_type(dtype)))
    with pytest.raises(clmlc.RunError, match="float64 in float32"):
        module.run({x: np.array(unsafe, m.feeds[x].dtype)})


@pytest.mark.parametrize("rounding", ["Ceil", "Floor", "Identity"])
def test_lengths_that_are_scaled_in_doubles(rounding):
    m = Model()
    n = m.Cast(m.input(value=np.arange(1, 2000)), to=DOUBLE)
    scaled = m.Mul(n, m.const(0.3)), m.Div(n, m.const(3.0))
    m.check(*(m.Cast(getattr(m, rounding)(x), to=TensorProto.INT64) for x in scaled))


def test_ordinary_doubles_pass_the_checks():
    m = Model()
    values = [0, 1, 2, 3], [1, 1, 0, 1], [5000, -30000, 7, 0]
    x, mask, sound = (
        m.Cast(m.input(value=np.array(value, dtype)), to=DOUBLE)
        for value, dtype in zip(values, ("float32", "int64", "int16"), strict=True)
    )
    size = m.Abs(m.Reshape(x, m.ints(4)))
    results = (
        m.Softmax(m.Add(x, m.Mul(m.Sub(m.const(1.0), mask), m.const(-1e9)))),
        m.Sqrt(m.ReduceMean(m.Mul(sound, sound))),
        m.Where(m.Greater(size, m.const(0.0)), m.Mul(m.Div(x, size), m.Log(size)), m.const(0.0)),
    )
    m.check(*(m.Cast(y, to=FLOAT) for y in results))


def test_a_double_in_the_branch_not_taken_fails_nothing():
    m = Model()
    x = m.input(value=np.float32([100, 1]))
    risky = m.branch(lambda: m.Cast(m.Log(m.Exp(m.Cast(x, to=DOUBLE))), to=FLOAT))
    m.check(m.If(m.input(value=False), then_branch=risky, else_branch=m.branch(lambda: x)))


def test_doubles_and_bfloat16_respect_a_length():
    m = Model(opset=21)
    boxes, scores = m.input(1, 9, 4, low=0), m.input(1, 1, 9, low=0)
    rows = m.NonMaxSuppression(boxes, scores, m.ints(9), *(m.const([n], "f") for n in (0.9, 0.5)))
    picked = m.Gather(m.Reshape(scores, m.ints(9)), m.Gather(rows, m.const(2), axis=1))
    wide = m.Log(m.Mul(m.Cast(picked, to=DOUBLE), m.const(3.0)))
    model = m.proto(m.Cast(wide, to=FLOAT), picked)
    logs, kept = onnxruntime_outputs(model, m.feeds).values()
    assert 0 < kept.size < 9
    narrow = m.Cast(picked, to=BFLOAT16)
    actual = clmlc.compile(m.proto(wide, m.Mul(narrow, narrow))).run(m.feeds)
    assert_close(actual.pop(wide), logs, 1e-5)
    assert_equal_values(*actual.values(), kept.astype("bfloat16") ** 2, "float32")


def test_the_backend_gives_the_models_own_types():
    x = np.array([1.5, -2.25])
    (y,) = onnx_backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [x])
    assert_equal_values(y, -x, "float64")


@pytest.mark.parametrize("axes", [[0, 2], []])
def test_mean_variance_normalization_with_an_epsilon(axes, rng):
    node = helper.make_node("MeanVarianceNormalization", ["x"], ["y"], epsilon=0.25)
    node.attribute.append(helper.make_attribute("axes", axes, attr_type=onnx.AttributeProto.INTS))
    x, over = rng.normal(2, 1, (3, 5, 7)), {"axis": tuple(axes) or None, "keepdims": True}
    (y,) = onnx_backend.run_node(node, [x])
    assert_close(y, (x - x.mean(**over)) / (x.std(**over) + 0.25), 1e-5)
