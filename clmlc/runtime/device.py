"""What is known of a device, and how a user asks for one."""

import os
from typing import Any, Protocol

from attrs import field, frozen

from clmlc.target import DeviceFacts


@frozen
class Device(DeviceFacts):
    platform: str
    max_allocation: int
    memory_bytes: int
    base_alignment_bits: int
    extensions: frozenset[str]
    handle: Any = field(repr=False)
    """A `pyopencl.Device`."""
    link: str = ""
    """How the C runtime is reached, such as `native` or `adb:SERIAL`. Then there is no handle."""
    pitch_alignment: int = 0
    image_base_alignment: int = 0
    """Both are in texels, for an image on a buffer. Any alignment is 0 if it is not known."""

    def __str__(self) -> str:
        runtime = f"; C runtime, {self.link}" if self.link else ""
        return f"{self.name} ({self.platform}{runtime})"


class OnDevice(Protocol):
    """Such as a workspace."""

    device: Device


DeviceRequest = str | int | OnDevice | None
"""An index, a kind, part of a name, an address or a workspace. None leaves it to `CLMLC_DEVICE`."""


def remote_address(request: DeviceRequest) -> str | None:
    """The request, or else `CLMLC_DEVICE`, if it names the C runtime."""
    address = str(os.environ.get("CLMLC_DEVICE", "") if request is None else request).strip()
    return address if address.partition(":")[0].lower() in ("native", "adb", "ssh") else None
