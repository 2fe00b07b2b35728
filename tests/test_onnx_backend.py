"""`clmlc.onnx_backend`, and ONNX's own node tests through it."""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.runner import Runner

import clmlc
from clmlc import onnx_backend
from clmlc.frontends.onnx.stand_ins import STAND_INS
from clmlc.plan import ITEM_SIZES
from tests.support.onnx_builder import Model
from tests.support.sweeps import HEAVY

ELEMENT_TYPES = {
    helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in (*ITEM_SIZES, *STAND_INS)
}
# The casts expect what the standard leaves undefined: floats that are out of an integer's range.
LEFT_OUT = "_expanded|training|random|bernoulli|cast(like)?_FLOAT(16)?_to_U?INT[24]"
REFUSED = (
    "adagrad|adam|momentum|ai_onnx_ml|bitcast_bool|compress|dequantizepacked|_det_"
    "|image_decoder|melweight|nonzero|tf_crop|tfidf|unique"
    "|bitcast.*float64|log1p_(near_negative_one|special_values)_float64"
    "|dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)
# These expect the 2e-7 that a float32 FFT leaves where the answer is 0, and allow only 1e-7.
NOISY = {"test_dft_inverse": {"atol": 1e-6}}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        found = collect_testcases(None)

    def has_our_types(graph):
        values = (*graph.input, *graph.output)
        return all(value.type.tensor_type.elem_type in ELEMENT_TYPES for value in values)

    return [c for c in found if not re.search(LEFT_OUT, c.name) and has_our_types(c.model.graph)]


def outcome(case):
    def arrays(values):
        return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]

    tolerances = {"rtol": case.rtol, "atol": case.atol}
    tolerances |= NOISY.get(case.name.removesuffix("_opset19"), {})
    try:
        prepared = onnx_backend.prepare(case.model)
        for inputs, expected in case.data_sets:
            outputs = prepared.run(arrays(inputs))
            Runner.assert_similar_outputs(arrays(expected), outputs, **tolerances)
    except (clmlc.ModelError, clmlc.RunError):
        return "refused" if re.search(REFUSED, case.name) else "newly refused"
    except AssertionError:
        return "wrong"
    return "passed"


@pytest.mark.filterwarnings("ignore::clmlc.ClmlcWarning")
@pytest.mark.parametrize(
    "stride", [pytest.param(23, marks=pytest.mark.slow), pytest.param(1, marks=HEAVY)]
)
def test_onnx_node_tests(cases, stride):
    outcomes = {case.name: outcome(case) for case in cases[::stride]}
    counts = Counter(outcomes.values())
    print(dict(counts))
    assert not {name: o for name, o in outcomes.items() if o not in ("passed", "refused")}
    assert counts["passed"] >= 0.85 * len(outcomes)


def test_only_what_sets_a_shape_is_frozen():
    m = Model()
    x, shape = m.input(2, 6), m.input(value=np.int64([3, 4]))
    y = m.Neg(m.Reshape(x, shape))
    prepared = onnx_backend.prepare(m.proto(y))
    assert prepared.frozen == (shape,)
    for extents in ([3, 4], [12, 1], [3, 4]):
        outputs = prepared.run([m.feeds[x], np.int64(extents)])
        np.testing.assert_array_equal(outputs[y], -m.feeds[x].reshape(extents))
    with pytest.raises(clmlc.InputError, match="one array for each"):
        prepared.run([m.feeds[x]])


def test_data_is_never_frozen():
    m = Model()
    x = m.input(2, 6)
    y = m.CumSum(x, m.ArgMax(m.ReduceMax(x, axes=[1], keepdims=0), keepdims=0))
    with pytest.raises(clmlc.ModelError, match="known at compile time"):
        onnx_backend.prepare(m.proto(y))


def test_open_dimensions_follow_the_inputs():
    m = Model()
    model = m.proto(m.Abs(m.input(1)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    prepared = onnx_backend.prepare(model, precision="float16")
    for length in (2, 3):
        assert prepared.run(-np.ones(length, "f"))[0].tolist() == [1] * length
    with pytest.raises(clmlc.OptionError, match="Did you mean 'precision'"):
        onnx_backend.prepare(model, precison="float16")
    with pytest.raises(clmlc.OptionError, match="Pass the device 'CPU'"):
        onnx_backend.prepare(model, "CUDA")
    with pytest.raises(clmlc.OptionError, match="Pass the device 'CPU'"):
        onnx_backend.prepare(model, "CPU:1")
    with pytest.raises(clmlc.OptionError, match="got precision"):
        prepared.run(np.ones(2, "f"), precision="float32")


def test_run_node():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert onnx_backend.run_node(node, [np.int32([1, 5]), np.int32(3)]).y.tolist() == [1, 3]
    twice, x = helper.make_node("Add", ["x", "x"], ["y"]), np.int32([1, 5])
    assert onnx_backend.run_node(twice, [x, x], outputs_info=[(x.dtype, (2,))]).y[1] == 10
    with pytest.raises(clmlc.OptionError, match="outputs_info"):
        onnx_backend.run_node(twice, [x, x], outputs_info=[(np.float32, (2,))])
    with pytest.raises(clmlc.InputError, match="same array"):
        onnx_backend.run_node(twice, [x, -x])
