import struct
import zlib

import numpy as np
import pytest
from attrs import evolve

import clmlc
from clmlc.plan import Artifact, artifact
from clmlc.runtime.module import internals
from tests.support.small_models import residual_block


@pytest.fixture
def saved(tmp_path):
    m, y = residual_block()
    module = clmlc.compile(m.proto(y), precision="float16_acc32")
    module.save(tmp_path / "modèle 1.clmlc")
    return module, m.feeds, tmp_path / "modèle 1.clmlc"


@pytest.mark.portable
def test_round_trip(saved):
    module, feeds, path = saved
    loaded = clmlc.load(path)
    assert (loaded.steps, loaded.tensors, loaded.ir) == (module.steps, module.tensors, module.ir)
    np.testing.assert_equal(loaded.run(feeds), module.run(feeds))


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
