"""What each driver can be trusted with. runtime/src/quirks.c has the same rules."""

import os
import re

from clmlc.errors import OptionError
from clmlc.plan import ARENA_ALIGNMENT, PITCH_ALIGNMENT
from clmlc.runtime.device import Device

_MIDGARD_OR_BIFROST = re.compile(r"Mali-(T\d|G(31|51|52|71|72|76)(?!\d))")
_FIRST_SOUND_POWERVR_DRIVER = 24
_FIRST_PARALLEL_ADRENO = 700
_PHONE_BUILD_THREADS, _MOST_BUILD_THREADS = 4, 16


def why_no_arena(device: Device, with_images: bool) -> str:
    """Empty if the device can have one."""
    if os.environ.get("CLMLC_ARENA") == "0":
        return "CLMLC_ARENA is 0"
    if "cl_khr_image2d_from_buffer" not in device.extensions:
        return "it lacks cl_khr_image2d_from_buffer"
    alignments = [("sub-buffers", device.base_alignment_bits, ARENA_ALIGNMENT * 8, "bits")]
    if with_images:
        if _corrupts_image_views(device):
            return "its driver is known to get images on sub-buffers wrong"
        # Some drivers mean bytes, but what is aligned in texels is aligned in those too.
        alignments += [
            ("the rows of images", device.pitch_alignment, PITCH_ALIGNMENT, "texels"),
            ("images", device.image_base_alignment, PITCH_ALIGNMENT, "texels"),
        ]
    for what, alignment, ours, unit in alignments:
        if not alignment:
            return f"it does not say how it aligns {what}"
        if ours % alignment:
            return f"it aligns {what} to {alignment} {unit}, and an arena to {ours}"
    return ""


def _corrupts_image_views(device: Device) -> bool:
    """Google's ML Drift bans these. They make the image, then crash or give wrong results."""
    if "PowerVR" in device.name + device.platform:
        branch = re.match(r"\s*(\d+)", device.driver)
        return not branch or int(branch[1]) < _FIRST_SOUND_POWERVR_DRIVER
    return bool(_MIDGARD_OR_BIFROST.search(device.name))


def build_threads(device: Device) -> int:
    """How many programs to build at once."""
    if not (asked := os.environ.get("CLMLC_BUILD_THREADS")):
        return min(_safe_build_threads(device), os.cpu_count() or 1)
    if asked.isdecimal() and 0 < int(asked) <= _MOST_BUILD_THREADS:
        return int(asked)
    raise OptionError(
        f"CLMLC_BUILD_THREADS must be a whole number from 1 to {_MOST_BUILD_THREADS}, "
        f"not {asked!r}."
    )


def _safe_build_threads(device: Device) -> int:
    if device.kind == "adreno":
        # The compilers of 6xx run out of memory, or crash, even on one large program.
        is_x_series = re.search(r" X\d", device.name)
        is_recent = is_x_series or (device.adreno_model or 0) >= _FIRST_PARALLEL_ADRENO
        return _PHONE_BUILD_THREADS if is_recent else 1
    # OpenCL allows it everywhere, yet Intel's CPU runtime can hang and Oclgrind crashes. A retry
    # mends neither, so a driver must be known to bear it.
    is_proven = (
        "NVIDIA" in device.platform
        or "Portable Computing Language" in device.platform
        or ("Intel" in device.platform and device.kind == "gpu")
    )
    return _MOST_BUILD_THREADS if is_proven else 1
