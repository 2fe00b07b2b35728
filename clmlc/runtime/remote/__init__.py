"""Runs modules in the C runtime: on this machine, on a phone over adb, or on a host over ssh."""

import os

from clmlc.errors import DeviceError


class UnreachableError(DeviceError):
    """The device cannot be reached, or the connection was lost. No model is to blame."""


def remote_address(request: str | int | None) -> str | None:
    """The request, or else `CLMLC_DEVICE`, if it names the C runtime."""
    address = str(os.environ.get("CLMLC_DEVICE", "") if request is None else request).strip()
    return address if address.partition(":")[0].lower() in ("native", "adb", "ssh") else None
