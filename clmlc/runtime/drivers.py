"""Where the OpenCL libraries that pip installs are."""

import importlib.util
import os
import site
import sys
from pathlib import Path


def opencl_environment() -> dict[str, str]:
    """The variables with which the C runtime finds the devices that this process does."""
    pyopencl = importlib.util.find_spec("pyopencl")
    sites = [Path(pyopencl.origin).parents[1]] if pyopencl and pyopencl.origin else []
    patterns = ("pyopencl/.libs/libOpenCL*", "pyopencl.libs/libOpenCL*")
    loaders = [path for folder in sites for pattern in patterns for path in folder.glob(pattern)]
    environment = {"CLMLC_OPENCL_LIBRARY": str(loaders[0])} if loaders else {}
    if library := intel_cpu_library():
        environment["OCL_ICD_FILENAMES"] = str(library)
    return environment


def intel_cpu_library() -> Path | None:
    # The .icd file in Intel's wheel names a path that does not exist, so name the library itself.
    # A user's own settings win.
    if os.environ.keys() & {"OCL_ICD_FILENAMES", "OCL_ICD_VENDORS"}:
        return None
    candidates = (
        Path(prefix, name)
        for prefix in (sys.prefix, site.getuserbase(), sys.base_prefix)
        for name in ("lib/libintelocl.so", "Library/bin/intelocl64.dll")
    )
    return next((path for path in candidates if path.exists()), None)
