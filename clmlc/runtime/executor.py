"""What the local and the remote executor both offer."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from clmlc.arrays import Array
from clmlc.plan import Plan
from clmlc.runtime.device import Device
from clmlc.runtime.profile import Profile
from clmlc.runtime.timeline import Timeline
from clmlc.runtime.timing import Timing

if TYPE_CHECKING:
    from clmlc.runtime.local.executor import LocalExecutor

T = TypeVar("T")


class Executor(Protocol):
    """A plan that is loaded on a device. `inputs` are dense arrays of its own shapes and dtypes."""

    plan: Plan
    """The one that runs, which may be the fallback."""
    device: Device

    @property
    def description(self) -> str:
        """The device, and the CLML library if one is in use."""

    @property
    def uses_arena(self) -> bool: ...

    def run(self, inputs: Sequence[Array]) -> list[Array]: ...

    def run_profiled(self, inputs: Sequence[Array]) -> tuple[list[Array], Profile]: ...

    def profile(self, inputs: Sequence[Array]) -> Profile: ...

    def benchmark(self, inputs: Sequence[Array], runs: int | None) -> Timing: ...

    def timelines(self, inputs: Sequence[Array], runs: int, with_events: bool) -> list[Timeline]:
        """Runs so many times on one queue."""

    def exclusively(self, work: Callable[[], T]) -> T:
        """Calls `work` while no other thread can bind a buffer."""

    def beside(self, plan: Plan) -> "Executor":
        """Loads another plan on the same queue."""

    def in_forked_child(self) -> "Executor | None":
        """Itself, if a child can go on using it."""

    def in_process(self) -> "LocalExecutor":
        """For what hands out OpenCL's objects. Raises DeviceError if another process has those."""
