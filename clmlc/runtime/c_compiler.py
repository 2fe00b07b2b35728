"""Runs a C compiler, to build the runner or the CLML shim."""

import subprocess
import sys
from collections.abc import Sequence

# As in runtime/CMakeLists.txt. Before r28, the NDK links for 4 KB pages only.
_ANDROID_PAGES = "-Wl,-z,max-page-size=16384,-z,common-page-size=16384"
_MOST_SECONDS = 600


def page_flags(compiler: Sequence[str]) -> list[str]:
    """For Android alone: they would lower the 64 KB that Linux on arm64 may need."""
    is_cross = any("linux-android" in word for word in compiler)
    return [_ANDROID_PAGES] if is_cross or hasattr(sys, "getandroidapilevel") else []


def compile_and_link(
    compiler: Sequence[str], arguments: Sequence[str]
) -> subprocess.CompletedProcess[str]:
    """Raises `OSError` if the compiler does not start, or does not end."""
    try:
        return subprocess.run(
            [*compiler, *arguments, *page_flags(compiler)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise TimeoutError(f"{compiler[0]} did not finish in {_MOST_SECONDS} s") from error
