"""Runs kernels in Oclgrind, which finds invalid accesses, races and divergent barriers."""

import os
import re
from pathlib import Path

from clmlc.runtime.local.programs import ProgramCache

DRIVER = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
# Oclgrind has no half functions for images, and it lets any coordinate through.
_PRELUDE = """\
#undef cl_khr_fp16
int2 checked(int2 at, int2 sides) {
  if (any(at < 0) || any(at >= sides)) *(volatile __global int *)(size_t)sides.x = 0;
  return at;
}
"""
_WITHOUT_SAMPLER = re.compile(
    r"\b(read_imagef|read_real4|write_imagef|write_half_image)\((\w+), \(int2\)\("
)


def environment(folder):
    """For a new process, which must call `instrument`."""
    (folder / "oclgrind.icd").write_text(f"{DRIVER}\n")
    return {
        "OCL_ICD_VENDORS": str(folder),
        "CLMLC_DEVICE": "oclgrind",
        "CLMLC_PROGRAM_CACHE": "0",
        # Optimised, some concatenations give wrong values here, and on no other device.
        "OCLGRIND_BUILD_OPTIONS": "-cl-opt-disable",
        "OCLGRIND_DATA_RACES": "1",
        "OCLGRIND_UNIFORM_WRITES": "1",
        "OCLGRIND_NUM_THREADS": "1",
    }


def instrument():
    """Returns a function that raises if Oclgrind has reported anything since its last call."""
    log = Path(os.environ["OCL_ICD_VENDORS"], f"{os.getpid()}.log")
    log.touch()
    os.environ["OCLGRIND_LOG"] = str(log)
    reports, get = log.open(errors="replace"), ProgramCache.get

    def build(cache, source):
        return get(cache, _PRELUDE + _with_checks(source))

    ProgramCache.get = build

    def assert_clean():
        if text := reports.read().strip():
            raise AssertionError(f"Oclgrind: {' '.join(text[:700].split())}")

    return assert_clean


def _with_checks(source):
    source = _WITHOUT_SAMPLER.sub(r"\1(\2, inside_\2(", source)
    images = sorted(set(re.findall(r"\binside_(\w+)\(", source)))
    macros = (
        f"#define inside_{image}(x, y) checked((int2)(x, y), get_image_dim({image}))\n"
        for image in images
    )
    return "".join(macros) + source
