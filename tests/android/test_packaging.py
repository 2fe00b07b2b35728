"""`clmlc android-library`, and as much of the module's build as needs no NDK and no Gradle."""

import json
import os
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree
from zipfile import ZipFile

import numpy as np
import pytest
from typer.testing import CliRunner

import clmlc
from clmlc import android_library
from clmlc.android_library import RECORD, write_module
from clmlc.cli import app
from tests.support import jvm
from tests.support.c_programs import page_size, save_case, succeed
from tests.support.paths import ANDROID, JAVA_TESTS, ROOT
from tests.support.processes import run_cli
from tests.support.remote import SMALL_PAGES

RUNTIME = "src/main/cpp/clmlc"
APP = JAVA_TESTS / "PackagedApp.java", JAVA_TESTS / "Checks.java"


def files_in(folder):
    paths = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def command(*words):
    words = ["android-library", *map(str, words)]
    return CliRunner().invoke(app, words, catch_exceptions=False).stdout


def append(path, text="// Mine.\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as stream:
        stream.write(text)


@pytest.fixture
def module(tmp_path):
    write_module(folder := tmp_path / "My app [2]" / "clmlc")
    return folder


@pytest.fixture
def upgrade(module, tmp_path, monkeypatch):
    """The next release changes cache.c, drops hash.c and adds new.c. Gives its files."""
    runtime = shutil.copytree(ROOT / "runtime", tmp_path / "next" / "runtime")
    shutil.copy(ROOT / "LICENSE", runtime.parent)
    append(runtime / "src/cache.c", "/* Newer. */\n")
    (runtime / "src/hash.c").rename(runtime / "src/new.c")
    monkeypatch.setattr(android_library, "c_sources", lambda: runtime)
    write_module(tmp_path / "fresh")
    return files_in(tmp_path / "fresh")


def test_writes_a_module_and_the_lines_that_add_it(tmp_path):
    (tmp_path / "settings.gradle.kts").touch()
    (tmp_path / "clmlc").mkdir()
    result = run_cli("android-library", "clmlc", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert [line.strip() for line in result.stdout.splitlines() if line.startswith(" ")] == [
        'include(":clmlc")',
        'implementation(project(":clmlc"))',
        'android { androidResources { noCompress += "clmlc" } }',
    ]
    assert str(tmp_path / "settings.gradle.kts") in result.stdout
    written = files_in(tmp_path / "clmlc")
    assert written["LICENSE"] == (ROOT / "LICENSE").read_bytes()
    assert written.items() >= files_in(ANDROID).items()
    named = re.findall(r'(?:file|Files)\("(.*?)"\)', written["build.gradle.kts"].decode())
    assert len(named) == 2 and set(named) <= set(written)


@pytest.mark.parametrize(
    ("folder", "name", "location"),
    [
        ("app/../gpu engine", '":gpu engine"', None),
        ("libs/größe/", '":libs:größe"', None),
        ("$x${y}", r'":\$x\${y}"', None),
        ('a:"b\\\n', '":clmlc"', r'"a:\"b\\\u000a"'),
        (".hidden/ml", '":clmlc"', '".hidden/ml"'),
        ("../outside", '":clmlc"', '"{}/outside"'),
    ],
)
def test_the_lines_suit_the_folder(tmp_path, monkeypatch, folder, name, location):
    append(tmp_path / "root" / "settings.gradle")
    append(tmp_path / "root" / "app" / "build.gradle")
    monkeypatch.chdir(tmp_path / "root")
    result = json.loads(command(folder, "--json"))
    lines = [f"include({name})"]
    if location:
        lines.append(f"project({name}).projectDir = file({location.format(tmp_path)})")
    assert result["settings"] == lines
    assert result["dependency"] == f"implementation(project({name}))"
    assert Path(folder, "build.gradle.kts").is_file()
    is_outside = "outside" in folder
    assert result["settings_file"] == (None if is_outside else str(Path.cwd() / "settings.gradle"))
    assert ("No Gradle project" in command(folder)) == is_outside


def test_an_upgrade_replaces_only_what_clmlc_wrote(module, upgrade):
    mine = ["build.gradle.kts", "build/a.aar", ".cxx/a.o", f"{RUNTIME}/src/mine.c"]
    for name in mine:
        append(module / name)
    (module / "consumer-rules.pro").unlink()
    expected = upgrade | {name: (module / name).read_bytes() for name in mine}
    for _ in range(2):
        assert command(module).endswith("Left as you edited them:\n    build.gradle.kts\n")
        assert files_in(module) == expected
    assert f"{RUNTIME}/src/hash.c" not in expected


def test_running_it_again_makes_gradle_rebuild_nothing(module):
    for name in files_in(module):
        os.utime(module / name, (0, 0))
    assert write_module(module) == []
    assert {(module / name).stat().st_mtime for name in files_in(module)} == {0}


def test_an_upgrade_that_would_lose_work_changes_nothing(module, upgrade):
    mine = [f"{RUNTIME}/src/{name}.c" for name in ("cache", "hash", "new")]
    for name in mine:
        append(module / name)
    (module / "LICENSE").unlink()
    before = files_in(module)
    with pytest.raises(clmlc.OptionError, match="made or edited") as refusal:
        write_module(module)
    assert str(refusal.value).split("\n  ")[1:] == mine
    assert files_in(module) == before
    for name in mine:
        (module / name).unlink()
    write_module(module)
    assert files_in(module) == upgrade


def test_line_ends_are_no_edit(module, upgrade):
    for name, data in files_in(module).items():
        (module / name).write_bytes(data.replace(b"\n", b"\r\n"))
    assert write_module(module) == []
    assert {name: data.replace(b"\r", b"") for name, data in files_in(module).items()} == upgrade


def test_nothing_is_changed_through_a_link_or_outside(module, upgrade, tmp_path):
    shared = (module / RUNTIME).rename(tmp_path / "shared")
    (module / RUNTIME).symlink_to(shared)
    record = json.loads((module / RECORD).read_text())
    outside = ["../LICENSE", str(module.parent / "LICENSE")]
    shutil.copy(module / "LICENSE", module.parent)
    (module / RECORD).write_text(json.dumps(record | dict.fromkeys(outside, record["LICENSE"])))
    before = files_in(tmp_path)
    with pytest.raises(clmlc.OptionError, match=r"src/cache\.c") as refusal:
        write_module(module)
    assert set(outside) < set(str(refusal.value).split("\n  "))
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("is_update", [False, True])
def test_a_run_that_was_cut_short_can_be_repeated(module, upgrade, monkeypatch, is_update):
    def failing(path, durable, replacing=android_library.replacing):
        if path.name == "new.c":
            raise PermissionError(13, "Permission denied", str(path))
        return replacing(path, durable)

    folder = module if is_update else module.with_name("other")
    with monkeypatch.context() as patches, pytest.raises(clmlc.Error, match=r"denied.*new\.c"):
        patches.setattr(android_library, "replacing", failing)
        write_module(folder)
    assert write_module(folder) == []
    assert files_in(folder) == upgrade


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        (".", "is not empty.*such as .*clmlc"),
        ("notes", "is not a folder"),
        ("notes/clmlc", "Cannot write the module to notes/clmlc.*Not a directory"),
        ("merged", "is damaged"),
    ],
)
def test_other_places_are_refused(tmp_path, folder, message):
    append(tmp_path / "notes")
    append(tmp_path / "merged" / RECORD, "<<<<<<< HEAD\n")
    before = files_in(tmp_path)
    result = run_cli("android-library", folder, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.match(f"error: .*{message}", result.stderr)
    assert files_in(tmp_path) == before


def test_the_manifest_names_what_the_runtime_opens_and_requires_none():
    source = (ROOT / "runtime/src/opencl.c").read_text()
    opened = set(re.findall(r'["/](lib[\w-]+\.so)"', source))
    entries = ElementTree.parse(ANDROID / "src/main/AndroidManifest.xml").findall("application/*")
    android = "{http://schemas.android.com/apk/res/android}"
    assert {(e.tag, e.get(f"{android}name"), e.get(f"{android}required")) for e in entries} == {
        ("uses-native-library", name, "false") for name in opened
    }


@jvm.needs_jdk
def test_the_classes_use_only_packages_that_android_7_has():
    """Java 8 also has java.nio.file, java.time, and java.lang.invoke for its lambdas."""
    used = set()
    for path in jvm.classes().rglob("*.class"):
        used |= set(re.findall(r"(javax?(?:/[a-z]+)+)/[A-Z]", path.read_text("latin-1")))
    allowed = r"java/(io|lang(/ref)?|nio(/charset)?|util(/regex|/concurrent(/atomic|/locks)?)?)"
    assert "java/lang/ref" in used
    assert [package for package in used if not re.fullmatch(allowed, package)] == []


def build_native(module, folder, *settings):
    """With the arguments and the targets of build.gradle.kts, and the simulator as CLML's SDK."""
    script = (module / "build.gradle.kts").read_text()
    script = script.replace("$folder", str(module / RUNTIME / "clml" / "simulator"))
    arguments, targets = (
        re.findall(rf'{key} \+= "(.*)"', script) for key in ("arguments", "targets")
    )
    source = module / "src/main/cpp"
    succeed("cmake", "-S", source, "-B", folder, "-DCLMLC_WERROR=ON", *arguments, *settings)
    succeed("cmake", "--build", folder, "--target", *targets)
    return {library.name: library for library in folder.rglob("*.so")}


def check_app(case, folder, **options):
    printed = jvm.java("PackagedApp", folder, **options).split()
    assert printed == [case.outputs[0].name, case.device.kind, str(len(case.steps)), "ARTIFACT"]
    result, expected = (np.fromfile(folder / f"{n}.bin", np.float32) for n in ("result", "out0"))
    np.testing.assert_array_equal(result, expected)


@pytest.mark.slow
@jvm.needs_jdk
@pytest.mark.needs("cmake", "make")
def test_the_module_builds_alone_and_gives_pythons_answer(module, tmp_path):
    built = build_native(module, tmp_path / "native")
    assert set(built) == {"libclmlc_jni.so", "libclmlc_clml.so"}
    jvm.javac("-d", tmp_path / "classes", *module.glob("src/main/java/**/*.java"), *APP)
    options = {"class_path": [tmp_path / "classes"], "libraries": tmp_path / "native"}
    check_app(save_case(tmp_path), tmp_path, **options)


@pytest.mark.slow
@jvm.needs_jdk
@pytest.mark.needs("cmake", "make", "aarch64-linux-gnu-gcc")
def test_the_modules_libraries_suit_16_kb_pages(module, tmp_path):
    headers = " ".join(f"-I{path.parent}" for path in jvm.jdk().glob("include/**/jni*.h"))
    cross = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc"]
    android = ["-DANDROID=ON", f"-DCMAKE_C_FLAGS=-D__ANDROID__ {SMALL_PAGES} {headers}"]
    built = build_native(module, tmp_path / "native", *cross, *android)
    assert [page_size(library) for library in built.values()] == [16384, 16384]


def java_11_library(path):
    """Debian's ProGuard cannot read a newer JDK's classes, so it gets those of `--release 11`."""
    with ZipFile(jvm.jdk() / "lib" / "ct.sym") as releases, ZipFile(path, "w") as jar:
        for name in releases.namelist():
            if found := re.fullmatch(r"\w*B\w*/java\.base/(java/.*)\.sig", name):
                data = releases.read(name)
                jar.writestr(f"{found[1]}.class", data[:6] + (55).to_bytes(2) + data[8:])
    return path


@pytest.mark.slow
@jvm.needs_jdk
@pytest.mark.needs("proguard")
def test_an_app_survives_the_shrinker_with_all_the_rules_and_no_fewer(tmp_path):
    case, classes = save_case(tmp_path), tmp_path / "classes"
    jvm.javac("--release", "11", "-d", classes, *jvm.SOURCES, *APP)
    platform = java_11_library(tmp_path / "java.jar")

    def check_shrunk(rules):
        (tmp_path / "app.jar").unlink(missing_ok=True)
        options = [
            f"-injars '{classes}' -outjars '{tmp_path / 'app.jar'}'",
            f"-libraryjars '{platform}'",
            "-keep class PackagedApp { public static void main(java.lang.String[]); }",
            # As in Android's default rules.
            "-keepclassmembers enum * { public static **[] values(); }",
        ]
        succeed("proguard", *options, *rules)
        check_app(case, tmp_path, class_path=[tmp_path / "app.jar"])

    rules = re.findall(r"^-.*", (ANDROID / "consumer-rules.pro").read_text(), re.M)
    check_shrunk(rules)
    for left_out in rules:
        with pytest.raises(AssertionError, match=r"UnsatisfiedLinkError|Cannot load libclmlc_jni"):
            check_shrunk([rule for rule in rules if rule != left_out])
