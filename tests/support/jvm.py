"""Builds the Android library for a desktop JVM, and runs the programs in tests/android with it."""

import functools
import os
import shutil
from pathlib import Path

import pytest

from clmlc.files import c_sources, cache_directory
from tests.support.c_programs import built_once, call, compiled, succeed
from tests.support.paths import ANDROID, C_TESTS, JAVA_TESTS

needs_jdk = pytest.mark.needs("java", "javac", "cc")
SOURCES = sorted((ANDROID / "src" / "main" / "java").rglob("*.java"))
JNI = ANDROID / "src" / "main" / "cpp" / "jni.c"


def jdk():
    return Path(shutil.which("javac")).resolve().parents[1]


def javac(*words):
    succeed("javac", "-J-XX:TieredStopAtLevel=1", "-encoding", "UTF-8", *words)


@functools.cache
def classes():
    """The library's, as Java 8, and the header that javac makes of its native methods."""
    flags = "--release", "8", "-Xlint:all,-options", "-Werror"
    return built_once(
        (jdk(), flags), SOURCES, lambda to: javac(*flags, "-h", to, "-d", to, *SOURCES)
    )


@functools.cache
def native_folder():
    """javac's header makes the compiler check each function against its Java declaration."""
    folders = [c_sources() / "include", *(p.parent for p in jdk().glob("include/**/jni*.h"))]
    own = ["-std=c11", "-Wall", "-Wconversion", "-Werror", *(f"-I{folder}" for folder in folders)]
    own += ["-include", classes() / "dev_clmlc_Native.h", "-fPIC", "-c", JNI]
    runtime = [*sorted(c_sources().glob("src/*.c")), C_TESTS / "counted_heap.c"]
    runtime += [f"-Wl,--wrap={name}" for name in ("malloc", "calloc", "realloc", "free")]
    library = compiled("-shared", "-fPIC", compiled(*own), *runtime)

    def link(folder):
        folder.mkdir()
        (folder / "libclmlc_jni.so").symlink_to(library)

    return built_once(library, [], link)


@functools.cache
def programs():
    files = sorted(JAVA_TESTS.glob("*.java"))
    return built_once(classes(), files, lambda to: javac("-cp", classes(), "-d", to, *files))


def java(*words, class_path=None, libraries=None, **environment):
    """Runs a class under -Xcheck:jni, and gives what it prints. A warning of the JVM fails."""
    path = os.pathsep.join(map(str, class_path or [classes(), programs()]))
    flags = "-Xcheck:jni", "-ea", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"
    properties = [f"-Djava.library.path={libraries or native_folder()}", "-Dfile.encoding=UTF-8"]
    properties.append(f"-Dcache={cache_directory()}")
    # CPU drivers hold LLVM, which takes over the signals that a JVM lives on. Android chains them.
    chaining = {"LD_PRELOAD": jdk() / "lib" / "libjsig.so", "LC_ALL": "C.UTF-8"}
    result = call("java", *flags, *properties, "-cp", path, *words, **chaining | environment)
    printed = result.stdout + result.stderr
    assert result.returncode == 0, printed
    assert "WARNING" not in printed and "Warning:" not in printed, printed
    return result.stdout
