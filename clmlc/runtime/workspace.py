"""The context, queue and events that every module on a device shares."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import pyopencl as cl

from clmlc.errors import DeviceError, Error
from clmlc.runtime.devices import Device, choose_device
from clmlc.runtime.programs import ProgramCache
from clmlc.runtime.remote import remote_address

_workspaces: dict[Device, "Workspace"] = {}
_workspaces_lock = threading.Lock()


def workspace(device: str | int | None = None) -> "Workspace":
    """The shared workspace of a device, made on first use."""
    if address := remote_address(device):
        raise DeviceError(
            f"The workspace of {address!r} is in another process. Use module.profile for device "
            "times, or choose a local device such as 'gpu'."
        )
    with _workspaces_lock:
        chosen = choose_device(device)
        if chosen not in _workspaces:
            with device_errors(f"open {chosen}"):
                _workspaces[chosen] = Workspace(chosen)
        return _workspaces[chosen]


@contextmanager
def device_errors(action: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(
            f"OpenCL failed to {action}: {error}. Free device memory, update the driver, "
            "or choose another device with CLMLC_DEVICE."
        ) from error


class Workspace:
    """Hold `lock` while enqueueing, and never keep `queue`: profiling replaces it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.context = cl.Context([device.handle])
        self.programs = ProgramCache(self.context, device)
        self.lock = threading.RLock()
        self.queue = cl.CommandQueue(self.context, device.handle)
        self.events: list[cl.Event] = []
        """Events of launches that were profiled and are not yet counted."""
        self._profilers = 0
        self._counted_ns = 0

    @property
    def is_profiling(self) -> bool:
        return self._profilers > 0

    def timer(self) -> "Timer":
        return Timer(self)

    def start_profiling(self) -> None:
        with self.lock:
            if not self._profilers:
                self._replace_queue(cl.command_queue_properties.PROFILING_ENABLE)
            self._profilers += 1

    def stop_profiling(self) -> None:
        with self.lock:
            self._profilers -= 1
            if not self._profilers:
                self.count_events()
                self._replace_queue(0)

    def count_events(self) -> int:
        """Waits for the kept events and drops them. Returns all device time so far, in ns."""
        with self.lock:
            self.queue.finish()
            events, self.events = self.events, []
            self._counted_ns += sum(event.profile.end - event.profile.start for event in events)
            return self._counted_ns

    def _replace_queue(self, properties: int) -> None:
        self.queue.finish()
        self.queue = cl.CommandQueue(self.context, self.device.handle, properties)


class Timer:
    """Sums the device time of all steps that run between `start` and `stop`. Timers nest."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._started_ns: int | None = None
        self.milliseconds = 0.0

    def start(self) -> Self:
        if self._started_ns is not None:
            raise Error("This timer is already running. Make another one to nest timers.")
        self._workspace.start_profiling()
        self._started_ns = self._workspace.count_events()
        return self

    def stop(self) -> float:
        if self._started_ns is None:
            raise Error("This timer is not running. Call start() first.")
        self.milliseconds = (self._workspace.count_events() - self._started_ns) / 1e6
        self._started_ns = None
        self._workspace.stop_profiling()
        return self.milliseconds

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()
