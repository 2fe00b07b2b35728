"""Turns a target string into a frozen record of limits."""

import re
from typing import Any

from attrs import evolve, frozen

from clmlc import plugins
from clmlc.device_profile import DeviceProfile, built_in_profile
from clmlc.errors import OptionError, unknown

ADRENO_COMPUTE_UNITS = {
    "630": 2,
    "640": 2,
    "650": 3,
    "660": 3,
    "730": 4,
    "740": 6,
    "750": 6,
    "830": 12,
    "840": 12,
    "x1-85": 6,
}
_SMALL_ALLOCATION, _LARGE_ALLOCATION = 2**28, 2**30
_WITH_LARGE_ALLOCATIONS = ("750", "830", "840", "x1-85")
"""Of the others, some allow less than a gigabyte, and for the rest no limit is published."""
# Attribute: (field, least value).
_NUMBERS = {
    "texture_spatial_limit": ("texture_spatial_limit", 1),
    "max_num_threads": ("max_threads", 1),
    "max_threads_per_block": ("max_threads", 1),
    "max_shared_memory_per_block": ("local_bytes", 0),
    "thread_warp_size": ("wave_size", 1),
    "max_function_args": ("max_arguments", 8),
    "max_allocation": ("max_allocation", 256),
}
_ATTRIBUTES = ("device", "model", "libs", "textures", "keys", *_NUMBERS)
_BOOLEANS = {"0": False, "false": False, "1": True, "true": True}


@frozen
class Target:
    """What the compiler may assume about the device. The defaults are an Adreno's."""

    text: str
    kind: str = "adreno"
    """`adreno`, `gpu` or `cpu`."""
    model: str = "740"
    libs: tuple[str, ...] = ()
    textures: bool = True
    texture_spatial_limit: int = 16384
    """Both sides of an image must be strictly below this."""
    max_threads: int = 256
    local_bytes: int = 16384
    wave_size: int = 64
    max_arguments: int = 128
    max_allocation: int = _SMALL_ALLOCATION
    """In bytes. A larger weight is split."""
    compute_units: int = ADRENO_COMPUTE_UNITS["740"]
    device_name: str = ""
    driver: str = ""
    """With `device_name`, the device at hand; both are empty for a named Adreno."""
    unpacks: bool = True
    """Whether kernels may read packed weights."""
    calibrated: DeviceProfile | None = None

    @property
    def profile(self) -> DeviceProfile:
        return self.calibrated or built_in_profile(self.kind, self.model)


@frozen
class DeviceFacts:
    """What a target takes from the device at hand."""

    name: str
    driver: str
    kind: str
    """`adreno`, `gpu` or `cpu`."""
    adreno_model: int | None
    compute_units: int
    max_work_group: int
    local_bytes: int
    max_image_side: int
    """0 without image support."""
    max_allocation: int = _LARGE_ALLOCATION


def needs_device(text: str) -> bool:
    """A target that names no Adreno means the device at hand."""
    return not _names_an_adreno(_split(text)[0])


def names_a_model(text: str) -> bool:
    return "model" in _split(text)[0]


def parse_target(text: str, device: DeviceFacts | None = None) -> Target:
    """`device` is for a target that `needs_device`."""
    attributes, libs = _split(text)
    for library in libs:
        if not plugins.exists(library):
            raise OptionError(unknown("library", library, plugins.names()))
    if _names_an_adreno(attributes):
        target = _named_adreno(text, attributes.get("model", "740").lower())
    else:
        assert device, f"The target {text!r} needs the facts of a device."
        target = _device_at_hand(text, device)
    changes: dict[str, Any] = {"libs": libs}
    if "textures" in attributes:
        word = attributes["textures"].lower()
        if word not in _BOOLEANS:
            raise OptionError(unknown("value of -textures", word, _BOOLEANS))
        changes["textures"] = _BOOLEANS[word]
    for name, (field, least) in _NUMBERS.items():
        if name in attributes:
            word = attributes[name]
            if not word.isdecimal() or int(word) < least:
                raise OptionError(f"-{name} must be a whole number from {least}, not {word!r}.")
            changes[field] = min(int(word), changes.get(field, int(word)))
    return evolve(target, **changes)


def _split(text: str) -> tuple[dict[str, str], tuple[str, ...]]:
    if not isinstance(text, str):
        raise OptionError("The target must be a string, such as 'opencl -device=adreno'.")
    attributes: dict[str, str] = {}
    libs: list[str] = []
    kinds = []
    # A comma separates targets, except inside the lists that -libs and -keys take.
    joined = re.sub(r"(?:libs|keys)=\S*[^\s,]", lambda found: found[0].replace(",", "+"), text)
    for part in joined.split(","):
        kind, *words = part.split() or [""]
        kinds.append(kind)
        if kind == "llvm":
            # tvmc names a host target too. Here no host code is generated.
            continue
        if kind != "opencl":
            if not plugins.exists(kind):
                raise OptionError(unknown("target", kind, ("opencl", *plugins.names(), "llvm")))
            libs.append(kind)
        for word in words:
            name, _, value = word.lstrip("-").partition("=")
            if name not in _ATTRIBUTES or not word.startswith("-"):
                known = (f"-{attribute}" for attribute in _ATTRIBUTES)
                raise OptionError(unknown("target attribute", word.partition("=")[0], known))
            attributes[name] = value
    if "opencl" not in kinds:
        raise OptionError(f"The target {text!r} has no 'opencl'. Use 'opencl -device=adreno'.")
    libs += attributes["libs"].split("+") if "libs" in attributes else []
    for key in _keys(attributes):
        if key not in ("adreno", "opencl", "gpu"):
            raise OptionError(unknown("key", key, ("adreno", "opencl", "gpu")))
    if attributes.get("device", "adreno") != "adreno":
        raise OptionError(unknown("-device", attributes["device"], ["adreno"]))
    return attributes, tuple(dict.fromkeys(libs))


def _keys(attributes: dict[str, str]) -> list[str]:
    return attributes["keys"].split("+") if "keys" in attributes else []


def _names_an_adreno(attributes: dict[str, str]) -> bool:
    return "device" in attributes or "model" in attributes or "adreno" in _keys(attributes)


def _named_adreno(text: str, model: str) -> Target:
    if model not in ADRENO_COMPUTE_UNITS:
        raise OptionError(unknown("Adreno model", model, ADRENO_COMPUTE_UNITS))
    allocation = _LARGE_ALLOCATION if model in _WITH_LARGE_ALLOCATIONS else _SMALL_ALLOCATION
    return Target(
        text, model=model, compute_units=ADRENO_COMPUTE_UNITS[model], max_allocation=allocation
    )


def _device_at_hand(text: str, device: DeviceFacts) -> Target:
    adreno = device.kind == "adreno"
    return Target(
        text,
        kind=device.kind,
        model=str(device.adreno_model or device.name),
        # A CPU emulates texture reads, at a tenth of the speed of buffer reads.
        textures=adreno and device.max_image_side > 0,
        texture_spatial_limit=device.max_image_side or 1,
        max_threads=min(device.max_work_group, 256),
        local_bytes=min(device.local_bytes, 16384 if adreno else 32768),
        wave_size=64 if adreno else 32,
        max_allocation=device.max_allocation,
        compute_units=device.compute_units,
        device_name=device.name,
        driver=device.driver,
    )
