"""Builds a benchmark's C program, together with the runtime."""

import subprocess
from pathlib import Path

from clmlc.files import c_sources
from clmlc.runtime.remote.building import host_compiler


def built(name: str, folder: Path) -> Path:
    root = c_sources()
    sources = [Path(__file__).with_name(f"{name}.c"), *root.glob("src/*.c")]
    flags = ["-std=c11", "-O2", "-pthread", f"-I{root / 'include'}"]
    subprocess.check_call([*host_compiler(), *flags, *sources, "-o", folder / name, "-ldl"])
    return folder / name
