"""The C runtime under strict compilers and sanitizers, and on other machines."""

import contextlib
import json
import os
import re
import struct
import zlib
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from attrs import evolve

import clmlc
from clmlc.files import c_sources
from clmlc.plan import artifact
from clmlc.runtime.clml.build import build_shim, choose_shim
from clmlc.runtime.devices import choose_device, opencl_environment
from clmlc.runtime.remote.executor import RemoteExecutor
from clmlc.runtime.remote.links import Link
from clmlc.runtime.remote.session import Session
from tests.native import (
    ASAN_WITH_A_DRIVER,
    C_TESTS,
    assert_identical,
    call,
    calls,
    layered,
    pooled_classifier,
    sanitized,
    save_case,
    succeed,
    with_clml,
)
from tests.support import residual_block, run_cli
from tests.test_remote import SMALL_PAGES, desk, no_session_outlives_its_test, script  # noqa: F401

pytestmark = pytest.mark.needs("cc")
EXTREMES = [0, 1, 2, 3, 5, 64, 1024, 2**16, 2**31 - 1, 2**31, 2**32 - 1024, 2**32 - 1]


@pytest.fixture
def case(tmp_path):
    return save_case(tmp_path)


def page_size(binary):
    """The largest with which it loads."""
    loads = re.findall(r"^ *LOAD .* (0x\w+)$", succeed("readelf", "-lW", binary).stdout, re.M)
    return min(int(alignment, 16) for alignment in loads)


def cmake(folder, *settings):
    succeed("cmake", "-S", c_sources(), "-B", folder, "-DCLMLC_WERROR=ON", *settings)
    succeed("cmake", "--build", folder)
    return folder


@pytest.mark.needs("cmake", "make", "c++")
def test_the_library_is_small_and_exports_only_its_header(case, tmp_path):
    library = cmake(tmp_path / "build") / "libclmlc.so"
    header = c_sources() / "include" / "clmlc.h"
    exported = re.findall(r" [A-Z] (\w+)", succeed("nm", "-D", "--defined-only", library).stdout)
    assert set(exported) == set(re.findall(r"CLMLC_API [^(\n]*?(clmlc_\w+)\(", header.read_text()))
    needed = re.findall(r"NEEDED.*\[(\S+?)\.so", succeed("readelf", "-d", library).stdout)
    assert all(re.fullmatch("libc|libdl|libpthread|ld-.*", name) for name in needed)
    assert not re.search(r" U (abort|_?exit|__assert)", succeed("nm", "-D", library).stdout)
    succeed("strip", library)
    assert library.stat().st_size < 200_000
    succeed("c++", "-fsyntax-only", "-Wall", "-Wpedantic", "-Werror", "-x", "c++", header)
    printed = succeed(tmp_path / "build" / "classify", tmp_path / "m.clmlc", tmp_path / "in0.bin")
    best = np.fromfile(tmp_path / "out0.bin", np.float32).argmax()
    assert printed.stdout.startswith(f"class {best},")


@pytest.mark.needs("cmake", "make", "aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_loads_an_artifact_on_aarch64(case, tmp_path):
    cross = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc"]
    android = ["-DANDROID=ON", f"-DCMAKE_C_FLAGS=-D__ANDROID__ {SMALL_PAGES}"]
    folder = cmake(tmp_path / "build", *cross, *android)
    for name in ("libclmlc.so", "clmlc-runner", "classify"):
        assert page_size(folder / name) == 16384
    emulated = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", folder / "clmlc-runner")
    plan, model = case._plan, tmp_path / "m.clmlc"
    assert succeed(*emulated, "check", model).stdout.splitlines() == [
        f"{model} is valid, and needs at most "
        f"{max(plan.device_bytes(True), plan.device_bytes(False))} bytes on a device",
        "  input x0: float32 (1, 32, 5, 7)",
        f"  output {case.outputs[0].name}: float32 (1, 7, 1, 1)",
    ]
    # There is no driver for aarch64 here, so it looks in all of Android's places.
    error = call(*emulated, "run", model, CLMLC_OPENCL_LIBRARY="").stderr
    assert "/vendor/lib64/libOpenCL.so cannot be loaded" in error
    assert "<uses-native-library>" in error


@pytest.mark.needs("cmake", "make")
@pytest.mark.parametrize("is_shared", [False, True])
def test_an_android_app_links_it_as_a_subdirectory_for_16_kb_pages(tmp_path, is_shared):
    (tmp_path / "other.c").write_text("int other(void) { return 0; }")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.10)\nproject(app C)\n"
        f'add_subdirectory("{c_sources()}" c)\n'
        f'add_library(app SHARED "{c_sources()}/examples/classify.c")\n'
        "target_link_libraries(app PRIVATE clmlc -Wl,--no-undefined)\n"
        "add_library(middle STATIC other.c)\ntarget_link_libraries(middle PRIVATE clmlc)\n"
        "add_library(indirect SHARED other.c)\ntarget_link_libraries(indirect PRIVATE middle)\n"
        "add_library(unrelated SHARED other.c)\n"
    )
    folder, settings = tmp_path / "build", ["-DCLMLC_SHARED=ON"] if is_shared else []
    settings += ["-DANDROID=ON", f"-DCMAKE_SHARED_LINKER_FLAGS={SMALL_PAGES}"]
    succeed("cmake", "-S", tmp_path, "-B", folder, *settings)
    succeed("cmake", "--build", folder)
    assert ("libclmlc" in succeed("readelf", "-d", folder / "libapp.so").stdout) == is_shared
    sizes = [page_size(folder / f"lib{name}.so") for name in ("app", "indirect", "unrelated")]
    assert sizes == [16384, 16384, 4096]


def test_what_is_pushed_to_a_phone_suits_16_kb_pages(desk, monkeypatch):  # noqa: F811
    programs = desk.plug() / "tmp" / "clmlc" / "bin"
    monkeypatch.setenv("CLMLC_CLML", "simulator")
    choose_device("adb")
    assert [page_size(program) for program in programs.iterdir()] == [16384, 16384]


def test_a_shim_for_android_suits_16_kb_pages(desk, tmp_path):  # noqa: F811
    sdk, shim = c_sources() / "clml" / "simulator", tmp_path / "shim.so"
    assert run_cli("clml", "build", "--sdk", sdk, "--android", "-o", shim).returncode == 0
    assert page_size(shim) == 16384
    for name, expected in (("aarch64-linux-android24-clang", 16384), ("linux-gcc", 4096)):
        script(tmp_path / name, f'exec cc {SMALL_PAGES} "$@" -O0')
        build_shim(sdk, shim, [str(tmp_path / name)])
        assert page_size(shim) == expected


@pytest.mark.slow
@pytest.mark.needs("cmake", "make", "x86_64-w64-mingw32-gcc")
def test_compiles_for_windows(tmp_path):
    cross = ["-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_C_COMPILER=x86_64-w64-mingw32-gcc"]
    assert (cmake(tmp_path, *cross) / "classify.exe").exists()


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
    return b"".join(artifact.encode(without_notes(module._plan)))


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


@pytest.mark.parametrize("clml", [False, True])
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
        assert_identical(clmlc.Module(module._plan, "native").run(m.feeds), module.run(m.feeds))
    runner.close()
    assert runner._process.returncode == 0
    assert outcomes["loaded"] > 30
    assert outcomes["refused"] > 3
