"""The C runtime under strict compilers, and on other machines."""

import re

import numpy as np
import pytest

from clmlc.files import c_sources
from clmlc.runtime.clml_shim import build_shim
from clmlc.runtime.module import internals
from clmlc.runtime.selection import choose_device
from tests.support.c_programs import call, page_size, save_case, succeed
from tests.support.paths import SIMULATOR
from tests.support.processes import run_cli, script
from tests.support.remote import SMALL_PAGES
from tests.support.sweeps import one_in

pytestmark = pytest.mark.needs("cc")


@pytest.fixture
def case(tmp_path):
    return save_case(tmp_path)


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
    for name in ("libclmlc.so", "clmlc-runner", "classify", "stream", "generate"):
        assert page_size(folder / name) == 16384
    emulated = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", folder / "clmlc-runner")
    plan, model = internals(case).plan, tmp_path / "m.clmlc"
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
@one_in(2, "is_shared", [False, True])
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


def test_what_is_pushed_to_a_phone_suits_16_kb_pages(desk, monkeypatch):
    programs = desk.plug() / "tmp" / "clmlc" / "bin"
    monkeypatch.setenv("CLMLC_CLML", "simulator")
    choose_device("adb")
    assert [page_size(program) for program in programs.iterdir()] == [16384, 16384]


def test_a_shim_for_android_suits_16_kb_pages(desk, tmp_path):
    sdk, shim = SIMULATOR, tmp_path / "shim.so"
    assert run_cli("clml", "build", "--sdk", sdk, "--android", "-o", shim).returncode == 0
    assert page_size(shim) == 16384
    for name, expected in (("aarch64-linux-android24-clang", 16384), ("linux-gcc", 4096)):
        script(tmp_path / name, f'exec cc {SMALL_PAGES} "$@" -O0')
        build_shim(sdk, shim, [str(tmp_path / name)])
        assert page_size(shim) == expected


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.needs("cmake", "make", "x86_64-w64-mingw32-gcc")
def test_compiles_for_windows(tmp_path):
    cross = ["-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_C_COMPILER=x86_64-w64-mingw32-gcc"]
    assert (cmake(tmp_path, *cross) / "classify.exe").exists()
