"""Finds the OpenCL devices of this machine, and chooses one."""

import functools
import os
import re
from ctypes import byref, c_size_t, c_uint32, c_void_p

import pyopencl as cl

from clmlc.errors import DeviceError
from clmlc.runtime import forks
from clmlc.runtime.device import Device, DeviceRequest
from clmlc.runtime.drivers import intel_cpu_library
from clmlc.runtime.local.libraries import driver_faults, opencl_library

INSTALL_ADVICE = (
    "Install your GPU's OpenCL driver, or a CPU runtime: `pip install intel-opencl-rt "
    "intel-cmplr-lib-rt` (clmlc's `cpu` extra, x86-64) or `apt install pocl-opencl-icd`. "
    "Avoid `pyopencl[pocl]`, which builds no kernel on current CPUs."
)
_KINDS_BY_PREFERENCE = ("adreno", "gpu", "cpu")
_PLATFORM_NICKNAMES = {"pocl": "portable computing language"}
_IMAGE_PITCH_ALIGNMENT, _IMAGE_BASE_ADDRESS_ALIGNMENT = 0x104A, 0x104B


@functools.cache
def list_devices() -> tuple[Device, ...]:
    """Every device, best first."""
    forks.claim_driver()
    found: dict[int, Device] = {}
    for platform in _platforms():
        try:
            handles = platform.get_devices()
        except cl.Error:
            continue
        # Two loaders can list one platform twice.
        found.update((handle.int_ptr, describe(handle)) for handle in handles)
    return tuple(sorted(found.values(), key=_rank))


def choose_local_device(request: DeviceRequest) -> Device:
    if isinstance(of_workspace := getattr(request, "device", None), Device):
        return of_workspace
    devices = list_devices()
    if not devices:
        raise DeviceError(f"No OpenCL device was found. {INSTALL_ADVICE}{_listed_faults()}")
    wanted = str(os.environ.get("CLMLC_DEVICE", "") if request is None else request).strip()
    if wanted.isdecimal() and int(wanted) < len(devices):
        return devices[int(wanted)]
    for device in devices:
        if _matches(device, wanted.lower()):
            return device
    listing = "".join(f"\n  {index}: {device}" for index, device in enumerate(devices))
    raise DeviceError(
        f"No OpenCL device matches {wanted!r}. Set device= or CLMLC_DEVICE to adreno, gpu, cpu, "
        f"native, adb, ssh://HOST, an index, or part of one of these names:{listing}"
        f"{_listed_faults()}"
    )


def broken_drivers() -> list[str]:
    """Why each driver that is installed, but cannot be loaded, cannot be."""
    return driver_faults(str(intel_cpu_library() or ""))


def _listed_faults() -> str:
    return "".join(f"\n  {fault}" for fault in broken_drivers())


def _matches(device: Device, wanted: str) -> bool:
    if wanted in _KINDS_BY_PREFERENCE:
        return wanted == device.kind or (wanted, device.kind) == ("gpu", "adreno")
    if wanted.isdecimal():
        return device.adreno_model == int(wanted)
    return _PLATFORM_NICKNAMES.get(wanted, wanted) in str(device).lower()


def _rank(device: Device) -> tuple[int, bool, bool, int]:
    # Windows lists an Adreno a second time, with one compute unit, through a translation layer.
    return (
        _KINDS_BY_PREFERENCE.index(device.kind),
        device.max_image_side == 0,
        "cl_khr_fp16" not in device.extensions,
        -device.compute_units,
    )


def _platforms() -> list[cl.Platform]:
    # The loader reads the variable once, at its first call.
    library = intel_cpu_library()
    if library:
        os.environ["OCL_ICD_FILENAMES"] = str(library)
    try:
        return list(cl.get_platforms())
    except cl.Error:
        return []
    finally:
        if library:
            del os.environ["OCL_ICD_FILENAMES"]


def describe(handle: cl.Device) -> Device:
    # Many Adreno drivers give the model in the version string only; Mesa calls it FD740.
    identity = f"{handle.name} {handle.version}"
    model = re.search(r"(?:Adreno\D*|\bFD)(\d{3})\b", identity)
    kind = "gpu" if handle.type & cl.device_type.GPU else "cpu"
    images = handle.image_support
    return Device(
        name=handle.name.strip(),
        platform=handle.platform.name.strip(),
        driver=f"{handle.driver_version} / {handle.platform.version}",
        kind="adreno" if model or "Adreno" in identity else kind,
        adreno_model=int(model[1]) if model else None,
        compute_units=handle.max_compute_units,
        max_work_group=handle.max_work_group_size,
        local_bytes=handle.local_mem_size,
        max_image_side=min(handle.image2d_max_width, handle.image2d_max_height) if images else 0,
        max_allocation=handle.max_mem_alloc_size,
        memory_bytes=handle.global_mem_size,
        base_alignment_bits=query_number(handle, cl.device_info.MEM_BASE_ADDR_ALIGN),
        extensions=frozenset(handle.extensions.split()),
        handle=handle,
        pitch_alignment=query_number(handle, _IMAGE_PITCH_ALIGNMENT),
        image_base_alignment=query_number(handle, _IMAGE_BASE_ADDRESS_ALIGNMENT),
    )


def query_number(handle: cl.Device, name: int) -> int:
    """A `cl_uint`, or 0 if the driver refuses. pyopencl itself refuses some that drivers answer."""
    value, query = c_uint32(), opencl_library().clGetDeviceInfo
    failed = query(c_void_p(handle.int_ptr), name, c_size_t(4), byref(value), None)
    return 0 if failed else value.value
