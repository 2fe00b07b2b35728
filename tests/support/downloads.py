"""Fetches the real models of the slow tests into clmlc's cache."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from clmlc.files import cache_directory, replacing

# The files are data, so one platform's wheel serves every machine.
_ANY_MACHINE = [
    "--only-binary=:all:",
    "--python-version=3.11",
    "--platform=manylinux2014_x86_64",
    "--platform=manylinux_2_28_x86_64",
]


def from_wheel(requirement, member):
    """The path of one file out of a pinned wheel, which is downloaded but never installed.

    `member` is the file's path in the wheel, or its last parts:
    `from_wheel("mediapipe==0.10.14", "pose_detection.tflite")`.
    """
    folder = cache_directory() / "downloads" / requirement.replace("==", "-")
    path = folder / member
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(_wheel(requirement, folder)) as wheel:
            found = [name for name in wheel.namelist() if f"/{name}".endswith(f"/{member}")]
            assert len(found) == 1, f"{requirement} has {len(found)} files named {member}"
            with replacing(path) as stream:
                stream.write(wheel.read(found[0]))
    return path


def _wheel(requirement, folder):
    path = folder / "package.whl"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            subprocess.run([*pip, *_ANY_MACHINE, "--dest", scratch, requirement], check=True)
            next(Path(scratch).glob("*.whl")).replace(path)
    return path
