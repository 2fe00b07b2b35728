"""Runs modules in the C runtime: on this machine, on a phone over adb, or on a host over ssh."""

import os
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from clmlc.runtime.workspace import Workspace

DeviceRequest: TypeAlias = "str | int | Workspace | None"


def remote_address(request: DeviceRequest) -> str | None:
    """The request, or else `CLMLC_DEVICE`, if it names the C runtime."""
    address = str(os.environ.get("CLMLC_DEVICE", "") if request is None else request).strip()
    return address if address.partition(":")[0].lower() in ("native", "adb", "ssh") else None
