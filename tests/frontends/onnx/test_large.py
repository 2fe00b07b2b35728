"""Large models, whose weights stay in their files. The thresholds are lowered."""

import os
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import clmlc
from clmlc import ir
from clmlc.backends.opencl.scheduling import workload_of
from clmlc.compiler.kernels import partition_into_kernels
from clmlc.compiler.preparation import prepare
from clmlc.frontends import import_model
from tests.support.comparing import TIGHT, assert_same
from tests.support.large_models import count_as_large, forbid_whole_weights, weights_of
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.targets import BUFFERS, TEXTURES


def convolutions(m):
    """A batch norm to fold, channels to reorder, and Winograd's weights."""
    x = m.conv(m.input(1, 19, 24, 24), 19, 42)
    x = m.BatchNormalization(x, m.weight(42), m.weight(42), m.weight(42), m.weight(42, low=0.5))
    x = m.Transpose(m.Reshape(m.Relu(x), m.ints(1, 2, 21, 24, 24)), perm=[0, 2, 1, 3, 4])
    return m.conv(m.Reshape(x, m.ints(1, 42, 24, 24)), 42, 33, 1)


def transformer(m):
    """A tied table, projections to merge, and a weight in a Constant node."""
    table = m.weight(71, 37)
    x = m.Gather(table, m.input(value=m.rng.integers(71, size=(1, 5))))
    q, k, v = (m.MatMul(x, m.Transpose(m.weight(38, 37, low=-0.3, high=0.3))) for _ in range(3))
    x = m.MatMul(m.Softmax(m.MatMul(q, m.Transpose(k, perm=[0, 2, 1]))), v)
    mix = numpy_helper.from_array(m.rng.uniform(-1, 1, (38, 37)).astype("f"))
    return m.MatMul(m.MatMul(x, m.Constant(value=mix)), m.Transpose(table))


def narrow(dtype, columns=46):
    def build(m):
        if "float" in np.dtype(dtype).name:
            weight = m.Cast(
                m.const(m.rng.uniform(-1, 1, (41, columns)), dtype), to=TensorProto.FLOAT
            )
        else:
            limits = ml_dtypes.iinfo(dtype)
            steps = m.rng.integers(limits.min, limits.max + 1, (41, columns))
            scales = m.weight(columns, low=0.01, high=0.02)
            weight = m.DequantizeLinear(m.const(steps, dtype), scales, m.const(steps[0], dtype))
        return m.Gemm(m.input(3, columns), weight, m.weight(41), transB=1)

    return build


MODELS = {
    "convolutions": convolutions,
    "transformer": transformer,
    "float16": narrow(np.float16),
    "bfloat16": narrow(ml_dtypes.bfloat16),
    "float64": narrow(np.float64),
    "int8": narrow(np.int8),
    "int4": narrow(ml_dtypes.int4),
    "uint4": narrow(ml_dtypes.uint4),
}


def saved(build, folder, is_external=True):
    m = Model(opset=21)
    model, path = m.proto(build(m)), folder / "model.onnx"
    expected = onnxruntime_outputs(model, m.feeds)
    outside = {"location": "weights", "size_threshold": 100, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=is_external, **outside)
    return path, m.feeds, expected


@pytest.mark.parametrize(
    ("is_external", "target", "precision"),
    [(True, TEXTURES, "float32"), (False, BUFFERS, "float16_acc32")],
)
@pytest.mark.parametrize("name", MODELS)
def test_weights_are_read_in_pieces(name, is_external, target, precision, tmp_path, monkeypatch):
    path, feeds, expected = saved(MODELS[name], tmp_path, is_external)
    count_as_large(monkeypatch)
    forbid_whole_weights(monkeypatch)
    assert any(n.lazy and n.type.size > 1000 for n in import_model(path).nodes())
    module = clmlc.compile(path, target, precision=precision)
    for file in tmp_path.iterdir():
        file.unlink()
    assert_same(module.run(feeds), expected, TIGHT[precision])


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("name", ["transformer", "bfloat16", "int4"])
def test_the_same_file_as_from_memory(name, precision, tmp_path, monkeypatch):
    path, *_ = saved(MODELS[name], tmp_path)
    clmlc.compile(path, precision=precision).save(tmp_path / "small.clmlc")
    count_as_large(monkeypatch)
    forbid_whole_weights(monkeypatch)
    for model in (path, onnx.load(path)):
        clmlc.compile(model, precision=precision).save(tmp_path / "large.clmlc")
        assert (tmp_path / "large.clmlc").read_bytes() == (tmp_path / "small.clmlc").read_bytes()


def test_winograd_in_pieces(tmp_path, monkeypatch):
    path, feeds, expected = saved(convolutions, tmp_path)
    count_as_large(monkeypatch)
    forbid_whole_weights(monkeypatch)
    module = clmlc.compile(path, disabled_templates=["conv"])
    assert "winograd" in {step.template for step in module.steps}
    assert_same(module.run(feeds), expected, TIGHT["float32"])


def test_rows_of_four_bits_that_end_inside_a_byte(tmp_path, monkeypatch):
    path, feeds, expected = saved(narrow(ml_dtypes.int4, 45), tmp_path)
    count_as_large(monkeypatch)
    assert_same(clmlc.compile(path).run(feeds), expected, TIGHT["float32"])


@pytest.mark.parametrize("target", [TEXTURES, BUFFERS])
def test_halves_that_the_model_widens_stay_halves(target, tmp_path, monkeypatch):
    def build(m):
        def half(*shape):
            return m.Cast(m.const(m.rng.uniform(-1, 1, shape), "e"), to=TensorProto.FLOAT)

        x = m.Gather(half(50, 34), m.input(value=m.rng.integers(50, size=(1, 6, 5))))
        x = m.MatMul(m.LayerNormalization(x, half(34), half(34)), m.Transpose(half(13, 34)))
        x = m.Conv(m.Conv(x, half(10, 6, 3, 3), half(10)), half(10, 1, 3, 3), group=10)
        return m.Add(x, half(1, 10, 1, 9))

    def keys():
        return [workload_of(spec) for spec in partition_into_kernels(*prepare(path, target))[1]]

    path, feeds, expected = saved(build, tmp_path)
    as_float32 = keys()
    count_as_large(monkeypatch)
    module = clmlc.compile(path, target)
    assert {weight.storage for weight in weights_of(module)} == {"float16"}
    assert_same(module.run(feeds), expected, TIGHT["float32"])
    assert keys() == as_float32


def test_an_adreno_gets_tiny_halves_widened(tmp_path, monkeypatch):
    def build(m):
        weight = m.const(m.rng.uniform(-1e-4, 1e-4, (9, 7)), "e")
        return m.MatMul(m.input(2, 9), m.Cast(weight, to=TensorProto.FLOAT))

    path, feeds, expected = saved(build, tmp_path)
    count_as_large(monkeypatch)
    module = clmlc.compile(path)
    assert [weight.storage for weight in weights_of(module)] == ["float32"]
    assert_same(module.run(feeds), expected, TIGHT["float32"])


@pytest.mark.parametrize("is_external", [True, False])
def test_the_tools(is_external, tmp_path, monkeypatch):
    path, feeds, expected = saved(transformer, tmp_path, is_external)
    count_as_large(monkeypatch)
    result = clmlc.verify(path, feeds)
    assert (result.ok, result.reference) == (True, "onnxruntime")
    sent = pickle.dumps(prepare(path))
    for file in tmp_path.iterdir():
        file.unlink()
    assert_same(ir.interpret(pickle.loads(sent)[0], feeds), expected, TIGHT["float32"])


@pytest.mark.parametrize(
    ("file", "message"), [("weights", "bytes do not hold"), ("model.onnx", "is damaged")]
)
def test_a_file_that_is_cut_short(file, message, tmp_path, monkeypatch):
    path, *_ = saved(transformer, tmp_path, file == "weights")
    count_as_large(monkeypatch)
    function = import_model(path)
    for size in (os.path.getsize(tmp_path / file) - 99, 9001, 300):
        os.truncate(tmp_path / file, size)
        with pytest.raises(clmlc.ModelError, match=message):
            clmlc.compile(path)
    with pytest.raises(clmlc.ModelError, match="changed while the model was in use"):
        clmlc.compile(function)


def test_data_that_does_not_fill_its_shape(tmp_path, monkeypatch):
    path, *_ = saved(transformer, tmp_path)
    model = onnx.load(path, load_external_data=False)
    count_as_large(monkeypatch)
    for dims in ([72, 37], [70, 37], [-71, -37]):
        model.graph.initializer[0].dims[:] = dims
        path.write_bytes(model.SerializeToString())
        with pytest.raises(clmlc.ModelError, match="'c0' is damaged"):
            clmlc.compile(path)
