"""What TFLite's newer schema adds: narrow integers, weights in other files, signatures' names."""

import pickle

import numpy as np
import pyopencl as cl
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.interpreter import Interpreter

import clmlc
from clmlc.frontends import import_model
from clmlc.frontends.tflite.registry import CONVERTERS, REFUSALS
from clmlc.preprocess import Pipeline
from clmlc.testing import assert_close
from tests.operator_tables import NOT_OPS
from tests.support.processes import run_cli, run_forked
from tests.support.tflite_builder import Model, litert_outputs


@pytest.mark.parametrize(("dtype", "size"), [("int2", 4), ("int4", 8), ("uint4", 8)])
def test_integers_of_a_few_bits(m, rng, dtype, size):
    def stored(**fields):
        return m.stored(rng.integers(0, 256, size, np.uint8), (3, 5), dtype, **fields)

    x = m.input(40, low=-20, high=20)
    weights = m.DEQUANTIZE(stored(grid=(0.3, 1))), m.CAST(stored())
    m.check(*(m.MUL(w, m.input(5)) for w in weights), m.CAST(m.CAST(x, dtype=dtype)))


def test_layers_with_two_bit_weights(m, rng):
    table = m.stored(rng.integers(0, 256, 10, np.uint8), (5, 8), "int2", grid=(rng.random(5), 0))
    # LiteRT rounds the data to 8 bits, which these whole numbers survive.
    x = m.input(value=[[127, *rng.integers(-99, 99, 7)] for _ in range(3)])
    ids = m.input(value=[4, 0, 3], dtype="int32")
    m.check(m.FULLY_CONNECTED(x, table, m.weight(5)), m.EMBEDDING_LOOKUP(ids, table))


def test_results_of_four_unsigned_bits(m):
    m.check(m.DEQUANTIZE(m.QUANTIZE(m.input(99, low=-3, high=9), dtype="uint4", grid=(0.37, 3))))


def external(m, file="weights/w.bin", packing="unpacked"):
    """A layer whose two tensors lie in another file."""
    content = m.rng.uniform(-1, 1, 64).astype("f").tobytes()
    (m.path.parent / "weights").mkdir(parents=True)
    (m.path.parent / "weights" / "w.bin").write_bytes(content)
    m.file.externalBufferGroups = [schema.ExternalBufferGroupT(n) for n in ("unused", file)]
    m.file.externalBuffers = [
        schema.ExternalBufferT(2**31 + 7, 1, 128, 60, packing),
        schema.ExternalBufferT(2**31 + 2, 1, 64, 12, packing),
    ]
    weight, bias = (
        m.tensor((3, 5), externalBuffer=2**31 + 7),
        m.tensor((3,), externalBuffer=2**31 + 2),
    )
    m.graph.outputs = [m.FULLY_CONNECTED(m.input(2, 5), weight, bias, shape=(2, 3))]
    m.sign("serving_default", 0)
    return m.save(*m.graph.outputs)


def test_external_buffers(m):
    path = external(m)
    theirs = CompiledModel.from_file(str(path))
    inputs, outputs = theirs.create_input_buffers(0), theirs.create_output_buffers(0)
    inputs[0].write(m.feeds["t2"])
    theirs.run_by_index(0, inputs, outputs)
    assert_close(clmlc.compile(path)(m.feeds["t2"]).ravel(), outputs[0].read(6, np.float32), 1e-5)
    assert clmlc.verify(path).ok


def test_external_buffers_in_a_hub_cache(tmp_path):
    m = Model(tmp_path / "snapshot" / "m.tflite")
    expected = clmlc.compile(external(m))(m.feeds["t2"])
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate((m.path, m.path.parent / "weights" / "w.bin")):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    np.testing.assert_array_equal(clmlc.compile(m.path)(m.feeds["t2"]), expected)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"file": "lost.bin"}, "'lost.bin': there is no such file"),
        ({"file": "../private.bin"}, "leads outside"),
        ({"file": "short.bin"}, "do not hold 60"),
        ({"packing": "tiled"}, "the packing 'tiled'"),
    ],
)
def test_external_buffers_that_cannot_be_read_are_named(tmp_path, settings, cause):
    path = external(Model(tmp_path / "model" / "m.tflite"), **settings)
    (tmp_path / "private.bin").write_bytes(bytes(256))
    (path.parent / "short.bin").write_bytes(bytes(150))
    with pytest.raises(clmlc.ModelError, match=cause):
        import_model(path)


@pytest.fixture
def signed(m):
    x = m.input(1, 4, 6, 3, name="serving_default_x:0", shapeSignature=[-1, 4, 6, 3])
    y = m.input(3, name="serving_default_y:0")
    m.graph.outputs = [m.SUB(x, y, name="Call:1"), m.MUL(x, y, name="Call:0")]
    m.sign("serving_default", 0)
    m.save(*m.graph.outputs)
    return dict(zip(("input_0", "input_1"), m.feeds.values(), strict=True))


def test_a_signatures_names_work_beside_the_tensors(m, signed, tmp_path):
    expected = Interpreter(str(m.path)).get_signature_runner()(**signed)
    module = clmlc.compile(m.path)
    module.save(tmp_path / "m.clmlc")
    assert [tensor.aliases for tensor in module.inputs] == [("input_0",), ("input_1",)]
    mixed = {"input_1": signed["input_1"], "serving_default_x:0": signed["input_0"]}
    for found in (
        module.run(signed),
        module.start(mixed).result(),
        clmlc.load(tmp_path / "m.clmlc").run(signed),
        pickle.loads(pickle.dumps(module.run(signed))),
    ):
        assert list(found) == ["Call:1", "Call:0"]
        for name, wanted in expected.items():
            assert name in found
            assert found.get(name) is found[name]
            assert_close(found[name], wanted, 1e-6)
    with pytest.raises(clmlc.InputError, match="name the same tensor"):
        module.run(signed | m.feeds)
    with pytest.raises(clmlc.InputError, match="Did you mean 'input_1'"):
        module.run({"input_0": signed["input_0"], "input1": signed["input_1"]})


def test_every_option_takes_a_signatures_names(m, signed, tmp_path):
    frozen = {"params": {"input_1": signed["input_1"]}, "shapes": {"input_0": (2, 4, 6, 3)}}
    assert clmlc.verify(m.path, {"input_0": np.ones((2, 4, 6, 3))}, **frozen).ok
    stacks = {name: np.stack([array] * 2) for name, array in signed.items()}
    clmlc.compile(m.path, precision="float16", samples=stacks)
    assert clmlc.compile(m.path, preprocess=Pipeline(input="input_0")).inputs[0].dtype == "uint8"
    module = clmlc.compile(m.path)
    module.save(saved := tmp_path / "m.clmlc")
    np.savez(tmp_path / "in.npz", **signed)
    shape = ("--shape", "input_0=1,4,6,3")
    assert "Call:1" in run_cli("run", saved, "--input", tmp_path / "in.npz", *shape).stdout
    buffer = cl.Buffer(module.workspace.context, cl.mem_flags.READ_WRITE, 288)
    module.bind(outputs={"output_0": buffer})
    assert list(module.run(signed)) == ["Call:0"]


def test_a_tensors_own_name_goes_before_an_alias(m):
    m.graph.outputs = [m.SUB(m.input(3, name="x"), m.input(3, name="input_0"))]
    m.sign("serving_default", 0)
    m.check(*m.graph.outputs)


def test_an_input_that_is_returned_has_other_names_as_an_output(m):
    current, previous = m.input(2), m.input(2)
    delta = m.SUB(current, previous)
    ports = [("cur", current), ("prev", previous)], [("prev", current), ("cur", delta)]
    sides = ([schema.TensorMapT(*pair) for pair in side] for side in ports)
    m.file.signatureDefs = [schema.SignatureDefT(*sides, "serving_default", 0)]
    clmlc.compile(m.save(current, delta)).save(saved := m.path.with_suffix(".clmlc"))
    found = clmlc.load(saved).run({"cur": [5, 7], "prev": [1, 2]})
    assert (found["cur"].tolist(), found["prev"].tolist()) == ([4, 5], [5, 7])


def test_every_kernel_of_litert_is_converted_or_refused_for_a_reason(m):
    builtin = {name for name in vars(schema.BuiltinOperator) if name.isupper()} - NOT_OPS
    assert not CONVERTERS.keys() & REFUSALS.keys()
    for op_type in builtin - CONVERTERS.keys() - REFUSALS.keys():
        m = Model(m.path)
        with pytest.raises(ValueError, match="Didn't find op"):
            litert_outputs(m.save(getattr(m, op_type)(m.input(1))), m.feeds)


def test_the_missing_reader_is_named(m):
    path = m.save(m.SIN(m.input(3)))
    script = (
        f"import sys, clmlc; sys.modules['ai_edge_litert'] = None; clmlc.compile({str(path)!r})"
    )
    assert "pip install ai-edge-litert" in run_forked("-c", script).stderr
