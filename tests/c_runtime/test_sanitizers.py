"""The C runtime under ASan and UBSan, on sound and damaged files."""

import contextlib
import json
import os
import re
import struct
import zlib
from collections import Counter
from unittest import mock

import pytest
from attrs import evolve

import clmlc
from clmlc.files import c_sources
from clmlc.plan import artifact
from clmlc.runtime.clml_shim import choose_shim
from clmlc.runtime.drivers import opencl_environment
from clmlc.runtime.module import internals
from clmlc.runtime.remote.executor import RemoteExecutor
from clmlc.runtime.remote.links import Link
from clmlc.runtime.remote.session import Session
from tests.support.c_programs import (
    ASAN_WITH_A_DRIVER,
    call,
    calls,
    layered,
    sanitized,
    save_case,
    succeed,
)
from tests.support.comparing import assert_identical
from tests.support.paths import C_TESTS
from tests.support.small_models import pooled_classifier, residual_block, with_clml
from tests.support.sweeps import one_in

pytestmark = pytest.mark.needs("cc")
EXTREMES = [0, 1, 2, 3, 5, 64, 1024, 2**16, 2**31 - 1, 2**31, 2**32 - 1024, 2**32 - 1]


@pytest.fixture
def case(tmp_path):
    return save_case(tmp_path)


@pytest.mark.portable
def test_an_application_under_sanitizers(case, tmp_path):
    files = [tmp_path / name for name in ("m.clmlc", "in0.bin", "out0.bin", "in1.bin", "out1.bin")]
    result = succeed(sanitized(C_TESTS / "app.c"), *files, **layered(tmp_path / "log"))
    assert int(result.stdout) == case.peak_memory
    kinds = {line.split()[0] for line in calls(tmp_path / "log", "replay", "performance 40C5")}
    assert kinds == {"replay", "performance"}


@pytest.mark.parametrize("clml", [False, True])
def test_modules_outlive_their_model_their_workspace_and_their_file(tmp_path, monkeypatch, clml):
    monkeypatch.setenv("CLMLC_CLML", "simulator")
    m, y = pooled_classifier()
    module, feeds = with_clml() if clml else (m.check(y), m.feeds)
    files = [tmp_path / name for name in ("m.clmlc", "x.bin", "y.bin")]
    module.save(files[0])
    feeds["x0"].tofile(files[1])
    module(feeds["x0"]).tofile(files[2])
    settings = layered(tmp_path / "log", CLMLC_CLML_SHIM=choose_shim() if clml else "")
    result = succeed(sanitized(C_TESTS / "lifetimes.c"), *files, **settings)
    assert set(result.stdout.splitlines()) == {" ".join(row.name for row in module.profile(feeds))}
    assert not result.stderr


def sanitized_runner():
    return sanitized(*sorted(c_sources().glob("runner/*.c")))


def test_clml_under_sanitizers(tmp_path, monkeypatch):
    monkeypatch.setenv("CLMLC_CLML", "simulator")
    module, feeds = with_clml()
    module.save(tmp_path / "m.clmlc")
    feeds["x0"].tofile(tmp_path / "x.bin")
    words = [tmp_path / "m.clmlc", tmp_path / "x.bin", "--record", "--output", tmp_path / "y"]
    settings = layered(tmp_path / "log", CLMLC_CLML_SHIM=choose_shim())
    table = succeed(sanitized_runner(), "profile", *words, **settings).stdout
    assert [line.split()[0] for line in table.splitlines()[2:-1]] == [
        row.name for row in module.profile(feeds)
    ]
    assert (tmp_path / "y0.bin").read_bytes() == module(feeds["x0"]).tobytes()
    assert calls(tmp_path / "log", "replay")
    printed = succeed(sanitized_runner(), "check", tmp_path / "m.clmlc", CLMLC_ARENA=0).stdout
    assert int(re.search(r"at most (\d+)", printed)[1]) >= module.peak_memory


def repaired(content):
    struct.pack_into("<I", content, 12, zlib.crc32(content[32:]))
    return bytes(content)


def mutants(content, rng, count):
    """Damage in the header's sizes and in the tables, under a right checksum."""
    (tables_end,) = struct.unpack_from("<Q", content, 24)
    for _ in range(count):
        damaged = bytearray(content)
        for position in rng.integers(16, tables_end, rng.choice([1, 1, 1, 3])):
            if rng.random() < 0.5:
                damaged[position] = rng.integers(256)
            else:
                struct.pack_into("<I", damaged, position, rng.choice(EXTREMES))
        yield repaired(damaged)


def without_notes(plan):
    return evolve(plan, notes={}, fallback=plan.fallback and without_notes(plan.fallback))


def small_artifact(clml=False):
    m, y = residual_block()
    module = with_clml()[0] if clml else clmlc.compile(m.proto(y))
    return b"".join(artifact.encode(without_notes(internals(module).plan)))


def accepted_in_c(folder, contents):
    paths = [folder / str(index) for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    # This needs no driver, so leaks count too.
    result = call(sanitized_runner(), "check", *paths, ASAN_OPTIONS="exitcode=9")
    assert result.returncode in (0, 1)
    assert not re.search("Sanitizer|runtime error", result.stderr), result.stderr[-3000:]
    valid = set(re.findall(r"^(\S+) is valid", result.stdout, re.MULTILINE))
    assert len(re.findall("^error: ", result.stderr, re.MULTILINE)) == len(paths) - len(valid)
    return [str(path) in valid for path in paths]


def test_every_truncation_and_flipped_bit_is_refused(tmp_path):
    content, damaged = small_artifact(), []
    for position in [*range(40), *range(40, len(content), 97)]:
        flipped = bytearray(content)
        flipped[position] ^= 1 << position % 8
        damaged += [content[:position], bytes(flipped)]
    assert accepted_in_c(tmp_path, [content, *damaged]) == [True] + [False] * len(damaged)


@one_in(2, "clml", [False, True])
def test_mutants_that_python_finds_inconsistent_are_refused(tmp_path, rng, clml):
    contents = list(mutants(small_artifact(clml), rng, 3000))
    verdicts = accepted_in_c(tmp_path, contents)
    assert 50 < sum(verdicts) < 2000
    for content, is_accepted in zip(contents, verdicts, strict=True):
        try:
            if is_accepted:
                artifact.decode(content, "m")
        except clmlc.ArtifactError as error:
            # C decodes neither texts nor notes.
            assert isinstance(error.__cause__, UnicodeError | json.JSONDecodeError), error


@pytest.mark.slow
def test_valid_mutants_load_or_fail_cleanly(rng):
    """Whatever passes validation is allocated and bound. Running it would trust its kernels."""
    original = small_artifact()
    plans = []
    for content in mutants(original, rng, 1500):
        with contextlib.suppress(clmlc.ArtifactError):
            plans.append(artifact.decode(content, "m"))
    known = {step.source for step in artifact.decode(original, "m").steps}
    plans = [p for p in plans if all(step.source in known for step in p.steps)]
    settings = {**opencl_environment(), **os.environ, "ASAN_OPTIONS": ASAN_WITH_A_DRIVER}
    link = Link("sanitized", (), settings)
    runner, outcomes = Session(link, [sanitized_runner(), "serve"]), Counter()
    with mock.patch("clmlc.runtime.remote.executor.session", return_value=runner):
        for plan in plans:
            try:
                RemoteExecutor(plan, "native")
                outcomes["loaded"] += 1
            except clmlc.Error as error:
                assert runner.is_open, error
                outcomes["refused"] += 1
        m, y = residual_block()
        module = m.check(y)
        assert_identical(
            clmlc.Module(internals(module).plan, "native").run(m.feeds), module.run(m.feeds)
        )
    runner.close()
    assert runner._process.returncode == 0
    assert outcomes["loaded"] > 30
    assert outcomes["refused"] > 3
