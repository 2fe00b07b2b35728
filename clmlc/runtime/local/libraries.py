"""Opens shared libraries, and says why one cannot be. The C runtime has the same words."""

import ctypes
import errno
import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyopencl as cl

_VENDORS = "/etc/OpenCL/vendors"


@functools.cache
def opencl_library() -> ctypes.CDLL:
    """The one that pyopencl uses, since its handles belong to that one."""
    return ctypes.CDLL("OpenCL.dll" if os.name == "nt" else cl._cl.__file__)


def open_library(name: str) -> ctypes.CDLL:
    """Raises OSError with the reason."""
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        # glibc passes over a library for another processor, and then says that there is none.
        reason = str(error)
        is_denied = reason.startswith(f"{name}: ") and reason.endswith(os.strerror(errno.ENOENT))
        if is_denied and "/" in name and os.path.exists(name):
            raise OSError("it is built for another processor") from error
        raise


def driver_faults(*also_named: str) -> list[str]:
    """Loads again each driver that the OpenCL loader was told of: it drops them in silence."""
    faults = []
    for name in dict.fromkeys(filter(None, (*also_named, *_named_drivers()))):
        try:
            if not hasattr(open_library(name), "clGetExtensionFunctionAddress"):
                faults.append(f"The driver {name} lacks clGetExtensionFunctionAddress")
        except OSError as error:
            faults.append(f"The driver {name} cannot be loaded: {error}")
    return faults


def _named_drivers() -> Iterator[str]:
    yield from os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    for path in sorted(Path(os.environ.get("OCL_ICD_VENDORS") or _VENDORS).glob("*.icd")):
        with suppress(OSError):
            yield path.read_text(errors="replace").partition("\n")[0]
