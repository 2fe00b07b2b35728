"""The context, queue and events that every module on a device shares."""

import threading
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from typing import Self, TypeVar

import pyopencl as cl

from clmlc.errors import DeviceError, Error, OptionError
from clmlc.runtime import forks
from clmlc.runtime.device import Device, DeviceRequest, remote_address
from clmlc.runtime.local import qualcomm
from clmlc.runtime.local.devices import choose_local_device, describe
from clmlc.runtime.local.programs import ProgramCache

T = TypeVar("T")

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
    forks.claim_driver()
    if performance is not None or priority is not None:
        chosen = choose_local_device(device)
        with device_errors(f"open {chosen}"):
            return Workspace(chosen, qualcomm.make_context(chosen, performance, priority))
    if isinstance(device, Workspace):
        return device
    with _workspaces_lock:
        chosen = choose_local_device(device)
        if chosen not in _workspaces:
            with device_errors(f"open {chosen}"):
                _workspaces[chosen] = Workspace(chosen, cl.Context([chosen.handle]))
        return _workspaces[chosen]


def _adopt(queue: cl.CommandQueue, performance: str | None) -> "Workspace":
    forks.claim_driver()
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
    forks.claim_driver()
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
        self._is_adopted = adopted is not None
        self._plain_queue = adopted or cl.CommandQueue(self.context, device.handle)
        self._profiling_queue: cl.CommandQueue | None = None
        self.events: list[cl.Event] = []
        """Events of launches that were profiled and are not yet counted."""
        # Whether it profiles, and on which queue, follow from this alone. So no exception can
        # leave a switch half made.
        self._timers: frozenset[Timer] = frozenset()
        self._counted_ns = 0
        forks.in_child(self, Workspace._leave_to_parent)

    @property
    def queue(self) -> cl.CommandQueue:
        return self._profiling_queue if self._timers else self._plain_queue

    @property
    def is_profiling(self) -> bool:
        return bool(self._timers)

    def timer(self) -> "Timer":
        return Timer(self)

    def leaving_no_timer(self, work: Callable[[], T]) -> T:
        """Ctrl-C can strike as a timer's `__exit__` is entered, where only a caller can help."""
        with self.lock:
            timers = self._timers
            try:
                return work()
            except BaseException:
                self._end_timers(self._timers - timers)
                raise

    def count_events(self) -> int:
        """Waits for the kept events and drops them. Returns all device time so far, in ns."""
        with self.lock:
            self.queue.finish()
            events, self.events = self.events, []
            self._counted_ns += sum(event.profile.end - event.profile.start for event in events)
            return self._counted_ns

    def wait_for_caller(self) -> None:
        """While profiling replaces an adopted queue, the caller's work on it is not in order."""
        if self._is_adopted:
            self._plain_queue.finish()

    def _begin_timer(self, timer: "Timer") -> int:
        with self.lock:
            if self._profiling_queue is None:
                profiles = cl.command_queue_properties.PROFILING_ENABLE
                self._profiling_queue = cl.CommandQueue(self.context, self.device.handle, profiles)
            counted_ns = self.count_events()
            self._timers |= {timer}
            return counted_ns

    def _end_timers(self, timers: Set["Timer"]) -> None:
        with self.lock:
            if self._timers.isdisjoint(timers):
                return
            try:
                # What was launched must end before the other queue takes over.
                with suppress(cl.Error):
                    self.queue.finish()
            finally:
                self._timers -= timers
                if not self._timers:
                    self.events = []

    def _leave_to_parent(self) -> None:
        forks.abandon(self)
        self.lock, self._timers = threading.RLock(), frozenset()


class Timer:
    """Sums the device time of all steps that run between `start` and `stop`. Timers nest."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._started_ns = 0
        self.milliseconds = 0.0

    def start(self) -> Self:
        if self in self._workspace._timers:
            raise Error("This timer is already running. Make another one to nest timers.")
        try:
            with device_errors("start a timer"):
                self._started_ns = self._workspace._begin_timer(self)
            return self
        except BaseException:
            self._workspace._end_timers({self})
            raise

    def stop(self) -> float:
        workspace = self._workspace
        try:
            with device_errors("read a timer"):
                if self not in workspace._timers:
                    raise Error("This timer is not running. Call start() first.")
                self.milliseconds = (workspace.count_events() - self._started_ns) / 1e6
                workspace._end_timers({self})
        except BaseException:
            workspace._end_timers({self})
            raise
        return self.milliseconds

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.stop()
        except BaseException as failure:
            self._workspace._end_timers({self})
            # The body's own exception is the cause, and must not be hidden.
            if error is None or not isinstance(failure, Error):
                raise
