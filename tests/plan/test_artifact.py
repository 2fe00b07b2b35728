import struct
import zlib

import numpy as np
import pytest
from attrs import evolve

import clmlc
from clmlc import ir
from clmlc.plan import Artifact, Role, artifact, blobs
from clmlc.runtime.module import internals
from tests.support.onnx_builder import Model
from tests.support.small_models import residual_block
from tests.support.streams import recurrent
from tests.support.targets import BUFFERS, TEXTURES


@pytest.fixture
def saved(tmp_path):
    """It has two entries, state and an attachment."""
    m, y = residual_block()
    model, _, state = recurrent()
    functions = {"block": m.proto(y), "cell": model}
    module = clmlc.compile(functions, precision="float16_acc32", state={"cell": state})
    module.save(tmp_path / "modèle 1.clmlc", {"labels": b"cat\0dog", "none": b""})
    return module, m.feeds, tmp_path / "modèle 1.clmlc"


@pytest.mark.portable
def test_round_trip(saved):
    module, feeds, path = saved
    loaded = clmlc.load(path)
    assert (loaded.steps, loaded.tensors, loaded.ir) == (module.steps, module.tensors, module.ir)
    np.testing.assert_equal(loaded.run(feeds), module.run(feeds))
    assert (loaded.entries, loaded.state) == (module.entries, module.state)
    loaded.save(path, {"more": b"1"})
    assert clmlc.load(path).attachments == {"labels": b"cat\0dog", "none": b"", "more": b"1"}
    with pytest.raises(clmlc.OptionError, match="dict of bytes"):
        loaded.save(path, {"text": "no bytes"})


def test_every_truncation_and_flipped_bit_is_refused(saved):
    content = saved[2].read_bytes()
    for position in [*range(40), *range(40, len(content), 97)]:
        flipped = bytearray(content)
        flipped[position] ^= 1 << position % 8
        for damaged in (content[:position], bytes(flipped)):
            with pytest.raises(clmlc.ArtifactError):
                artifact.decode(damaged, "m")


def test_damage_under_a_right_checksum_never_crashes_the_reader(saved, rng):
    content, refused = saved[2].read_bytes(), 0
    (tables_end,) = struct.unpack_from("<Q", content, 24)
    for _ in range(500):
        damaged = bytearray(content)
        damaged[rng.integers(32, tables_end)] = rng.integers(256)
        struct.pack_into("<I", damaged, 12, zlib.crc32(damaged[32:tables_end]))
        try:
            artifact.decode(bytes(damaged), "m")
        except clmlc.ArtifactError:
            refused += 1
    assert refused > 100


def test_an_inconsistent_plan_is_refused(saved):
    plan = internals(saved[0]).plan
    artifact.save(Artifact.of(evolve(plan, steps=plan.steps[1:])), saved[2])
    with pytest.raises(clmlc.ArtifactError, match="reads a tensor that nothing wrote"):
        clmlc.load(saved[2])


def test_a_newer_version_asks_for_an_upgrade(saved):
    content = bytearray(saved[2].read_bytes())
    content[8] = 99
    with pytest.raises(clmlc.ArtifactError, match=r"version 99.*Upgrade clmlc"):
        artifact.decode(bytes(content), "m")


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    module, _, path = saved
    before = path.read_bytes()

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(clmlc.ArtifactError, match="No space left"):
        module.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.fixture
def on_disk(monkeypatch):
    """Small weights take the paths of large ones."""
    monkeypatch.setattr(blobs, "MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(blobs, "CHUNK_BYTES", 1000)


def large_enough(target=TEXTURES):
    m = Model()
    return m.check(m.conv(m.conv(m.input(1, 21, 5, 3), 21, 37), 37, 22), target=target), m.feeds


@pytest.mark.usefixtures("on_disk")
@pytest.mark.parametrize("target", [TEXTURES, BUFFERS])
def test_weights_on_disk_outlive_their_files_name(target, tmp_path):
    module, feeds = large_enough(target)
    module.save(tmp_path / "m.clmlc")
    loaded = clmlc.load(tmp_path / "m.clmlc")
    for each in (module, loaded):
        largest = max((t for t in each.tensors if t.role is Role.CONSTANT), key=lambda t: t.nbytes)
        assert isinstance(largest.data.source, blobs.OpenFile)
    loaded.save(tmp_path / "m.clmlc")
    (tmp_path / "m.clmlc").unlink()
    np.testing.assert_equal(loaded.run(feeds), module.run(feeds))


@pytest.mark.usefixtures("on_disk")
@pytest.mark.parametrize("change", [lambda old: old[:5000], lambda old: old[::-1]])
def test_a_large_file_that_changes_before_its_first_run_is_refused(change, tmp_path):
    (module, feeds), path = large_enough(), tmp_path / "m.clmlc"
    module.save(path)
    has_run, has_not = clmlc.load(path), clmlc.load(path)
    has_run.run(feeds)
    path.write_bytes(change(path.read_bytes()))
    np.testing.assert_equal(has_run.run(feeds), module.run(feeds))
    for use in (lambda: has_not.run(feeds), lambda: has_run.save(tmp_path / "other.clmlc")):
        with pytest.raises(clmlc.ArtifactError, match="has changed since it was opened"):
            use()


@pytest.mark.usefixtures("on_disk")
def test_damage_to_a_large_file_is_found_as_it_opens(saved):
    content = saved[2].read_bytes()
    for position in [5, 20, 28, *range(40, len(content), 997), len(content) - 1]:
        flipped = bytearray(content)
        flipped[position] ^= 1
        for damaged in (content[:position], flipped):
            saved[2].write_bytes(damaged)
            with pytest.raises(clmlc.ArtifactError):
                clmlc.load(saved[2])


def test_contents_with_one_checksum_stay_apart():
    store, twins = blobs.BlobStore(), (b"plumless", b"buckeroo")
    first, second, again = (store.add([content], 8) for content in (*twins, twins[0]))
    assert first.checksum == second.checksum
    assert (first.read(), second.read(), again is first) == (*twins, True)


def test_a_module_does_not_follow_the_arrays_that_it_was_made_from():
    x, weight = ir.var("x", (5,)), np.arange(5, dtype="f")
    module = clmlc.compile(ir.Function([x], x * ir.const(weight)))
    weight[:] = 0
    assert module(np.ones(5)).tolist() == [0, 1, 2, 3, 4]
