"""Chooses between this process and the C runtime.

Both are imported late, so that compiling and saving work where there is no OpenCL at all.
"""

from clmlc.errors import UnreachableError
from clmlc.plan import Artifact
from clmlc.runtime import forks
from clmlc.runtime.device import Device, DeviceRequest, remote_address
from clmlc.runtime.executor import LoadedArtifact
from clmlc.runtime.state import StateLedger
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


def load_artifact(
    artifact: Artifact, request: DeviceRequest, ledger: StateLedger
) -> LoadedArtifact:
    if address := remote_address(request):
        return _connect(artifact, address, ledger)
    if forks.has_inherited_driver():
        return _connect_after_fork(artifact, device_word(request), ledger)
    with forks.importing():
        from clmlc.runtime.local.executor import LocalArtifact
        from clmlc.runtime.local.workspace import workspace

    return LocalArtifact(artifact, workspace(request), ledger)


def device_word(request: DeviceRequest) -> str | None:
    """What names the device in another process."""
    device = getattr(request, "device", request)
    return None if device is None else str(device)


def _connect(artifact: Artifact, address: str, ledger: StateLedger) -> LoadedArtifact:
    with forks.importing():
        from clmlc.runtime.remote.executor import RemoteArtifact

    return RemoteArtifact(artifact, address, ledger)


def _connect_after_fork(
    artifact: Artifact, word: str | None, ledger: StateLedger
) -> LoadedArtifact:
    """A runner is a new process, so its driver works."""
    try:
        return _connect(artifact, "native" if word is None else f"native:{word}", ledger)
    except UnreachableError as error:
        raise UnreachableError(
            "This process was forked from one that had opened OpenCL, so modules run in the C "
            f"runtime. {forks.ADVICE} Or mend this: {error}"
        ) from error
