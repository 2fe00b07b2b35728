"""Chooses between this process and the C runtime.

Both are imported late, so that compiling and saving work where there is no OpenCL at all.
"""

from clmlc.errors import UnreachableError
from clmlc.plan import Plan
from clmlc.runtime import forks
from clmlc.runtime.device import Device, DeviceRequest, remote_address
from clmlc.runtime.executor import Executor
from clmlc.target import Target, needs_device, parse_target


def choose_device(request: DeviceRequest = None) -> Device:
    if address := remote_address(request):
        with forks.importing():
            from clmlc.runtime.remote.session import session
        return session(address).device
    with forks.importing():
        from clmlc.runtime.local.devices import choose_local_device
    return choose_local_device(request)


def resolve_target(text: str, request: DeviceRequest = None) -> Target:
    """Opens a device only for a target that means the one at hand."""
    return parse_target(text, choose_device(request) if needs_device(text) else None)


def open_executor(plan: Plan, request: DeviceRequest) -> Executor:
    if address := remote_address(request):
        return _connect(plan, address)
    if forks.has_inherited_driver():
        return _connect_after_fork(plan, device_word(request))
    with forks.importing():
        from clmlc.runtime.local.executor import LocalExecutor
        from clmlc.runtime.local.workspace import workspace

    return LocalExecutor(plan, workspace(request))


def device_word(request: DeviceRequest) -> str | None:
    """What names the device in another process."""
    device = getattr(request, "device", request)
    return None if device is None else str(device)


def _connect(plan: Plan, address: str) -> Executor:
    with forks.importing():
        from clmlc.runtime.remote.executor import RemoteExecutor

    return RemoteExecutor(plan, address)


def _connect_after_fork(plan: Plan, word: str | None) -> Executor:
    """A runner is a new process, so its driver works."""
    try:
        return _connect(plan, "native" if word is None else f"native:{word}")
    except UnreachableError as error:
        raise UnreachableError(
            "This process was forked from one that had opened OpenCL, so modules run in the C "
            f"runtime. {forks.ADVICE} Or mend this: {error}"
        ) from error
