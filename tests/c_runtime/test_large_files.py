"""Weights and state of several chunks, and files above 4 GB, through examples/stream.c."""

import os
import zlib

import numpy as np
import pytest
from attrs import evolve

import clmlc
from clmlc.files import c_sources
from clmlc.plan import Artifact, Role, artifact
from clmlc.plan.blobs import Blob, OpenFile
from clmlc.runtime.module import artifact_of
from tests.support.c_programs import call, compiled, runner, sanitized, starting_at, succeed
from tests.support.onnx_builder import Model, onnxruntime_outputs
from tests.support.targets import BUFFERS, TEXTURES

pytestmark = pytest.mark.needs("cc")
STREAM = c_sources() / "examples" / "stream.c"
CHUNK_BYTES = 1 << 20


def recurrent(rng, folder, width, target=TEXTURES):
    """The artifact, its frames, which go to frames.bin, and onnxruntime's result for each."""
    m = Model()
    x, h = m.input(1, width, 1, 1), m.input(1, width, 1, 1)
    h = m.Tanh(m.conv(m.Add(x, h), width, width, size=1))
    model = m.proto(m.ReduceSum(m.Mul(h, m.weight(width, 1, 1))), h)
    frames = rng.uniform(-1, 1, (4, 1, width, 1, 1)).astype(np.float32)
    frames.tofile(folder / "frames.bin")
    state, expected = np.zeros_like(frames[0]), []
    for frame in frames:
        result, state = onnxruntime_outputs(model, {"x0": frame, "x1": state}).values()
        expected.append(result.item())
    return artifact_of(clmlc.compile(model, target, state={"x1": h})), frames, expected


def files(folder):
    return folder / "m.clmlc", folder / "frames.bin"


def streamed(program, folder):
    return [float(line) for line in succeed(program, *files(folder)).stdout.splitlines()]


@pytest.mark.parametrize("target", [TEXTURES, BUFFERS])
def test_a_weight_arrives_in_chunks(tmp_path, rng, target):
    made, _, expected = recurrent(rng, tmp_path, 1501, target)
    weight = max((t for t in made.tensors if t.role is Role.CONSTANT), key=lambda t: t.nbytes)
    assert weight.nbytes > CHUNK_BYTES
    assert weight.is_image == (target == TEXTURES)
    artifact.save(made, tmp_path / "m.clmlc")
    assert streamed(sanitized(STREAM), tmp_path) == pytest.approx(expected, abs=2e-4)


def test_a_state_arrives_in_chunks(tmp_path):
    m = Model()
    x, h = m.input(1), m.input(CHUNK_BYTES // 4 + 3)
    model = m.proto(m.ReduceMin(h), h := m.Add(h, x))
    plan = artifact_of(clmlc.compile(model, state={"x1": h})).first
    descending = np.arange(m.feeds["x1"].size, 0, -1, dtype=np.float32)
    artifact.save(Artifact.of(starting_at(plan, "x1", descending)), tmp_path / "m.clmlc")
    (tmp_path / "frames.bin").write_bytes(np.float32([2, 3, 4]).tobytes() + b"\0")
    result = call(sanitized(STREAM), *files(tmp_path))
    assert (result.stdout.split(), result.returncode) == (["1", "3", "6"], 1)
    assert "cut short" in result.stderr


def test_a_file_beyond_the_address_space_is_refused(tmp_path):
    (tmp_path / "m.clmlc").touch()
    os.truncate(tmp_path / "m.clmlc", 5 << 30)
    result = call("sh", "-c", 'ulimit -v 3000000; "$0" check "$1"', runner(), tmp_path / "m.clmlc")
    assert "too large for the address space of this 64-bit process" in result.stderr


def hole(path, size):
    """A blob of zeros that takes no space."""
    path.touch()
    os.truncate(path, size)
    zeros, checksum = memoryview(bytes(1 << 24)), 0
    for start in range(0, size, len(zeros)):
        checksum = zlib.crc32(zeros[: size - start], checksum)
    return Blob(size, checksum, OpenFile(path.open("rb"), path.name))


@pytest.mark.slow
@pytest.mark.heavy
def test_weights_past_four_gigabytes(tmp_path, rng):
    made, frames, expected = recurrent(rng, tmp_path, 37)
    filler, path = hole(tmp_path / "hole", 2**32 + 5), tmp_path / "m.clmlc"
    with path.open("wb") as file:
        for piece in artifact.encode(evolve(made, attachments={"filler": filler})):
            if piece is filler:
                assert file.tell() < 1 << 20
                file.seek(piece.nbytes, os.SEEK_CUR)
            else:
                file.write(piece.read())
    optimised = compiled("-O2", STREAM, *sorted(c_sources().glob("src/*.c")))
    assert streamed(optimised, tmp_path) == pytest.approx(expected, abs=1e-5)
    module = clmlc.load(path)
    assert min(t.data.start for t in module.tensors if t.role is Role.CONSTANT) > 2**32
    assert [module(frame).item() for frame in frames] == pytest.approx(expected, abs=1e-5)

    with path.open("r+b") as file:
        file.seek(2**32 + 1)
        file.write(b"\1")
    assert "the checksum of a blob is wrong" in call(runner(), "check", path).stderr
    with pytest.raises(clmlc.ArtifactError, match="the checksum of a blob is wrong"):
        clmlc.load(path)
