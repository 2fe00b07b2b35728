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
from clmlc import ir
from clmlc.files import c_sources
from clmlc.plan import Artifact, artifact
from clmlc.runtime.clml_shim import choose_shim
from clmlc.runtime.drivers import opencl_environment
from clmlc.runtime.module import artifact_of
from clmlc.runtime.remote.executor import RemoteArtifact
from clmlc.runtime.remote.links import Link
from clmlc.runtime.remote.session import Session
from clmlc.runtime.state import StateLedger
from tests.support.c_programs import (
    ASAN_WITH_A_DRIVER,
    call,
    calls,
    layer,
    layered,
    sanitized,
    save_case,
    stateful_artifact,
    succeed,
)
from tests.support.comparing import assert_identical
from tests.support.paths import C_TESTS
from tests.support.small_models import pooled_classifier, residual_block, with_clml
from tests.support.sweeps import one_in
from tests.support.targets import CLML
from tests.support.varying import counter, sums

pytestmark = pytest.mark.needs("cc")
EXTREMES = [0, 1, 2, 3, 5, 64, 1024, 2**16, 2**31 - 1, 2**31, 2**32 - 1024, 2**32 - 1]
ONLY_IN_C = "no terminator|lies beyond any memory|has no source|sources overlap"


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


@pytest.mark.parametrize(("is_unified", "direct_transfers"), [(1, 4), (0, 0)])
def test_a_model_in_an_archive_runs_on_the_callers_memory(tmp_path, is_unified, direct_transfers):
    x, index = ir.var("x", (5,)), ir.var("index", (1,), "int32")
    outputs = {"twice": 2 * x, "picked": ir.take(x, index, 0)}
    clmlc.compile(ir.Function([x, index], outputs)).save(tmp_path / "m.clmlc")
    offset = 3 * 2**16 + 4099
    (tmp_path / "archive").write_bytes(bytes(offset) + (tmp_path / "m.clmlc").read_bytes())
    gpu = {"OPENCL_LAYERS": layer("fussy"), "LAYER_INFO_1000": 4, "LAYER_INFO_1035": is_unified}
    program = sanitized(C_TESTS / "spans.c")
    assert not succeed(program, tmp_path / "archive", offset, direct_transfers, **gpu).stderr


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
    version, _, _, tables_end = struct.unpack_from("<IIQQ", content, 8)
    checked = content[32:tables_end] if version >= 4 else content[32:]
    struct.pack_into("<I", content, 12, zlib.crc32(checked))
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


def encoded(compiled):
    entries = {name: without_notes(plan) for name, plan in compiled.entries.items()}
    return artifact.to_bytes(evolve(compiled, entries=entries))


def small_artifact(kind):
    if kind == "format 3":
        return (C_TESTS.parents[1] / "released/artifact-3/float32.clmlc").read_bytes()
    if kind == "entries":
        return encoded(stateful_artifact())
    if kind == "varying":
        return encoded(artifact_of(clmlc.compile({"sums": sums(), "count": counter(seed=True)})))
    m, y = residual_block()
    return encoded(artifact_of(with_clml()[0] if kind == "clml" else clmlc.compile(m.proto(y))))


def refusal_in_python(content):
    try:
        artifact.decode(content, "m")
    except clmlc.ArtifactError as error:
        return error
    return None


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


@pytest.mark.parametrize("kind", ["entries", "format 3"])
def test_every_truncation_and_flipped_bit_is_refused(tmp_path, kind):
    content, damaged = small_artifact(kind), []
    for position in [*range(40), *range(40, len(content), 97), len(content) - 1]:
        flipped = bytearray(content)
        flipped[position] ^= 1 << position % 8
        damaged += [content[:position], bytes(flipped)]
    assert accepted_in_c(tmp_path, [content, *damaged]) == [True] + [False] * len(damaged)


@one_in(2, "kind", ["entries", "plain", "clml", "format 3", "varying"])
def test_both_runtimes_refuse_the_same_mutants(tmp_path, rng, kind):
    contents = list(mutants(small_artifact(kind), rng, 1500))
    verdicts, stricter = accepted_in_c(tmp_path, contents), []
    assert 50 < sum(verdicts) < 1000
    for index, (content, is_accepted) in enumerate(zip(contents, verdicts, strict=True)):
        error = refusal_in_python(content)
        if is_accepted and error:
            # C does not read the notes.
            is_json = isinstance(error.__cause__, json.JSONDecodeError)
            assert is_json or re.search("notes|estimates|aliases", str(error)), error
        elif not is_accepted and not error:
            stricter.append(tmp_path / str(index))
    lines = refusals_in_c(*stricter).splitlines() if stricter else []
    assert [line for line in lines if not re.search(ONLY_IN_C, line)] == []


def refusals_in_c(*paths):
    return call(sanitized_runner(), "check", *paths, ASAN_OPTIONS="exitcode=9").stderr


def with_tensors(plan, applies, **changes):
    tensors = tuple(evolve(t, **changes) if applies(t) else t for t in plan.tensors)
    return evolve(plan, tensors=tensors)


def test_both_runtimes_refuse_entries_and_state_that_disagree(tmp_path):
    compiled = stateful_artifact(CLML, keep_small_regions=True)
    content, feed, read = encoded(compiled), compiled.first, compiled.entries["read"]
    h, n = read.state["h"], compiled.state["n"]
    image = next(t for t in feed.fallback.tensors if t.is_temporary and t.is_image)

    def renamed(old, new):
        return repaired(bytearray(content.replace(old + b"\0", new + b"\0", 1)))

    def having(plan, *tensors):
        return evolve(plan, tensors=(*plan.tensors, *tensors))

    def beside(plan):
        return encoded(Artifact({"feed": feed, "other": plan}))

    with_n = evolve(feed, fallback=having(feed.fallback, n))
    cases = [
        ("no entry", encoded(Artifact({}))),
        ("entry 'feed/1x5x4x9' stands twice", renamed(b"feed/1x5x9x4", b"feed/1x5x4x9")),
        ("attachment 'nought' stands twice", renamed(b"labels", b"nought")),
        ("state 'n' stands twice", renamed(b"\1\0\0\0h", b"\1\0\0\0n")),
        ("not UTF-8", renamed(b"labels", b"lab\xed\xa0\x80")),
        ("not UTF-8", renamed(b"labels", b"lab\xe0\x9f\xbf")),
        ("not UTF-8", renamed(b"labels", b"la\xf4\x90\x80\x80")),
        ("zero byte", renamed(b"labels", b"lab\0ls")),
        ("'total' matches no state", renamed(b"total", b"tutal")),
        ("'h' has an unknown dtype", renamed(b"float32", b"float64")),
        ("'h' has the wrong amount of data", renamed(b"float32", b"float16")),
        ("'h' matches no state", beside(with_tensors(read, h.__eq__, shape=(5,)))),
        ("not a dense buffer", beside(with_tensors(read, h.__eq__, storage="int32"))),
        ("tensor 'h' stands twice", beside(having(read, h))),
        ("another model", encoded(Artifact({"feed": with_n, "count": compiled.entries["count"]}))),
        ("another model", beside(having(feed, n))),
        ("does not fit its slot", beside(having(read, evolve(image, storage="float16")))),
    ]
    foreign = [renamed(b"labels", name.encode()) for name in ("é\U0010ffff", "\u0800\ud7ff")]
    assert all(accepted_in_c(tmp_path, [content, beside(having(read, n)), *foreign]))
    for reason, damaged in cases:
        assert refusal_in_python(damaged), reason
        (tmp_path / "m").write_bytes(damaged)
        assert re.fullmatch(f"error: .*{reason}.*\n", refusals_in_c(tmp_path / "m"))


def sources(compiled):
    return {step.source for plan in compiled.entries.values() for step in plan.steps}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "entries"])
def test_valid_mutants_load_or_fail_cleanly(rng, kind):
    """Whatever passes validation is allocated and bound. Running it would trust its kernels."""
    original = small_artifact(kind)
    known, valid = sources(artifact.decode(original, "m")), []
    for content in mutants(original, rng, 1500):
        with contextlib.suppress(clmlc.ArtifactError):
            valid.append(artifact.decode(content, "m"))
    settings = {**opencl_environment(), **os.environ, "ASAN_OPTIONS": ASAN_WITH_A_DRIVER}
    link = Link("sanitized", (), settings)
    runner, outcomes = Session(link, [sanitized_runner(), "serve"]), Counter()
    with mock.patch("clmlc.runtime.remote.executor.session", return_value=runner):
        for mutant in (mutant for mutant in valid if sources(mutant) <= known):
            try:
                RemoteArtifact(mutant, "native", StateLedger())
                outcomes["loaded"] += 1
            except clmlc.Error as error:
                assert runner.is_open, error
                outcomes["refused"] += 1
        m, y = residual_block()
        module = m.check(y)
        assert_identical(
            clmlc.Module(artifact_of(module), "native").run(m.feeds), module.run(m.feeds)
        )
    runner.close()
    assert runner._process.returncode == 0
    assert outcomes["loaded"] > 30
    assert outcomes["refused"] > 3
