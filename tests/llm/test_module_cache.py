"""When `load` compiles, and when it takes what it compiled before."""

import os

import numpy as np
import pytest

import clmlc
from clmlc.frontends.language import turn_markers
from clmlc.llm import load, module_cache
from tests.support.chat_models import OPTIONS, expected_logits, write_model


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("CLMLC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / module_cache.FOLDER


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def compiles(saved, kept, folder, monkeypatch):
    """Tells whether a load had to compile. The compiler is replaced, since it takes seconds."""
    calls = []
    monkeypatch.setattr(
        module_cache, "compile", lambda *_, **__: calls.append(1) or clmlc.load(saved)
    )

    def check(**options):
        calls.clear()
        attachments = load(folder, **OPTIONS | options).module.attachments
        assert attachments == clmlc.load(saved).attachments
        return bool(calls)

    return check


@pytest.mark.slow
def test_a_search_for_turn_markers_that_timed_out_is_not_kept(kept, folder, monkeypatch):
    with monkeypatch.context() as busy, pytest.warns(clmlc.ClmlcWarning, match="still running"):
        busy.setattr(turn_markers, "PATIENCE_SECONDS", 0)
        load(folder, **OPTIONS)
    assert not load(folder, **OPTIONS).module.attachments["turn_markers"].startswith(b"error")


@pytest.mark.slow
def test_new_weights_give_new_logits(kept, folder, tmp_path):
    for turn, seed in enumerate((0, 0, 1)):
        model = load(write_model(folder, seed), **OPTIONS)
        model.save(tmp_path / f"{turn}.clmlc")
        np.testing.assert_allclose(model.logits([1, 2]), expected_logits([1, 2], seed), atol=1e-4)
    assert (tmp_path / "0.clmlc").read_bytes() == (tmp_path / "1.clmlc").read_bytes()
    assert len(list(kept.iterdir())) == 2


def test_each_option_and_each_file_that_one_names_counts(compiles, tmp_path):
    (records := tmp_path / "records").write_text("a")
    for options in (
        {},
        {"context": 64},
        {"weights": "int8"},
        {"target": "opencl -textures=1"},
        {"disabled_templates": ["unpacking"]},
        {"tuning": records},
    ):
        assert [compiles(**options), compiles(**options)] == [True, False]
    records.write_text("b")
    assert compiles(tuning=records)
    assert not compiles(device=os.environ.get("CLMLC_DEVICE"))


def test_each_file_of_the_model_counts(compiles, folder, monkeypatch):
    monkeypatch.setattr(module_cache, "_LARGEST_HASHED_BYTES", 1000)
    assert compiles()
    (folder / "saved.clmlc").write_bytes(b"")
    assert not compiles()
    (folder / "chat_template.jinja").write_text("a")
    assert compiles()
    before = (folder / "model.safetensors").stat()
    with (folder / "model.safetensors").open("r+b") as weights:
        weights.seek(-1, os.SEEK_END)
        weights.write(b"\1")
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [compiles(), compiles()] == [True, False]


def test_the_sources_of_clmlc_count(compiles, tmp_path, monkeypatch):
    (source := tmp_path / "package" / "llm" / "module_cache.py").parent.mkdir(parents=True)
    for text in "ab":
        source.write_text(text)
        monkeypatch.setattr(
            module_cache, "_COMPILER", module_cache._digests_of_code(source.parents[1])
        )
        assert [compiles(), compiles()] == [True, False]


def test_a_damaged_or_foreign_file_is_replaced(compiles, kept, saved):
    assert compiles()
    (path,) = kept.iterdir()
    whole = path.read_bytes()
    flipped = whole[:-200] + bytes([whole[-200] ^ 1]) + whole[-199:]
    for content in (b"", whole[:-100], flipped, saved.read_bytes()):
        path.write_bytes(content)
        assert [compiles(), compiles()] == [True, False]
    path.chmod(0o666)
    assert [compiles(), compiles()] == [True, False]
    path.unlink()
    path.mkdir()
    assert [compiles(), compiles()] == [True, True]
    assert list(kept.iterdir()) == [path]


def test_a_cache_that_cannot_be_written(compiles, kept):
    kept.parent.write_text("A file is in the way.")
    assert [compiles(), compiles()] == [True, True]


def test_a_disk_is_not_filled(compiles, kept, monkeypatch):
    monkeypatch.setattr(module_cache, "_SPARE_BYTES", 10**18)
    assert compiles()
    assert list(kept.iterdir()) == []


@pytest.mark.parametrize("limit", ["MOST_FILES", "MOST_BYTES"])
def test_what_was_used_longest_ago_goes(compiles, kept, saved, monkeypatch, limit):
    most = 2 if limit == "MOST_FILES" else 2.5 * saved.stat().st_size
    monkeypatch.setattr(module_cache, limit, most)
    assert [compiles(context=context) for context in (1, 2)] == [True, True]
    (kept / ".clmlc-of-a-killed-process.tmp").touch()
    for path in kept.iterdir():
        os.utime(path, (0, 0))
    assert [compiles(context=context) for context in (1, 3, 1, 3)] == [False, True, False, False]
    assert len(list(kept.iterdir())) == 2
