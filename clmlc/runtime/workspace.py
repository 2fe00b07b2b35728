"""The context, queue and events that every module on a device shares."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import pyopencl as cl

from clmlc.errors import DeviceError, Error, OptionError
from clmlc.runtime import qualcomm
from clmlc.runtime.devices import Device, choose_device, describe
from clmlc.runtime.programs import ProgramCache
from clmlc.runtime.remote import DeviceRequest, remote_address

_workspaces: dict[Device, "Workspace"] = {}
_workspaces_lock = threading.Lock()


def workspace(
    device: DeviceRequest = None,
    *,
    queue: cl.CommandQueue | None = None,
    performance: str | None = None,
    priority: str | None = None,
) -> "Workspace":
    """The shared workspace of a device, made on first use.

    With any of the other arguments it is a new one, to pass as `device=` to `compile` or `load`.

    Args:
        queue: your own in-order `pyopencl.CommandQueue`, to adopt with its context.
        performance: Qualcomm's hint, `high`, `normal` or `low`. Other drivers ignore it.
        priority: likewise.
    """
    if queue is not None:
        if device is not None or priority is not None:
            raise OptionError(
                "A queue's device and priority are fixed when its context is made. Leave out "
                "device= and priority=, or queue=."
            )
        return _adopt(queue, performance)
    if address := remote_address(device):
        raise DeviceError(
            f"The workspace of {address!r} is in another process. Use module.profile for device "
            "times, or choose a local device such as 'gpu'."
        )
    if performance is not None or priority is not None:
        chosen = choose_device(device)
        with device_errors(f"open {chosen}"):
            return Workspace(chosen, qualcomm.make_context(chosen, performance, priority))
    if isinstance(device, Workspace):
        return device
    with _workspaces_lock:
        chosen = choose_device(device)
        if chosen not in _workspaces:
            with device_errors(f"open {chosen}"):
                _workspaces[chosen] = Workspace(chosen, cl.Context([chosen.handle]))
        return _workspaces[chosen]


def _adopt(queue: cl.CommandQueue, performance: str | None) -> "Workspace":
    if not isinstance(queue, cl.CommandQueue):
        raise OptionError(
            "queue= takes a pyopencl.CommandQueue. Wrap a handle with its from_int_ptr."
        )
    if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise OptionError("The queue is out of order. Pass an in-order one.")
    device = describe(queue.device)
    qualcomm.set_performance(queue.context, device, performance)
    return Workspace(device, queue.context, queue)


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

    def __init__(
        self, device: Device, context: cl.Context, adopted: cl.CommandQueue | None = None
    ) -> None:
        self.device = device
        self.context = context
        self.programs = ProgramCache(self.context, device)
        self.lock = threading.RLock()
        self._adopted = adopted
        self.queue = adopted or cl.CommandQueue(self.context, device.handle)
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

    def wait_for_caller(self) -> None:
        """While profiling replaces an adopted queue, the caller's work on it is not in order."""
        if self._adopted:
            self._adopted.finish()

    def _replace_queue(self, properties: int) -> None:
        self.queue.finish()
        adopted = None if properties else self._adopted
        self.queue = adopted or cl.CommandQueue(self.context, self.device.handle, properties)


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
