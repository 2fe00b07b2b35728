"""The compiled model, as users hold it."""

import sys
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import ArrayLike, NDArray

from clmlc.errors import DeviceError, InputError, OptionError, UnreachableError
from clmlc.files import PathLike
from clmlc.plan import Plan, Role, Step, Tensor, artifact
from clmlc.plan.names import by_name
from clmlc.runtime import forks
from clmlc.runtime.inputs import accepted_inputs, prepare_inputs, seeded_inputs
from clmlc.runtime.profile import Profile, profiling_requested
from clmlc.runtime.remote import DeviceRequest, remote_address
from clmlc.runtime.timing import Timing, time_calls
from clmlc.text import escape_controls

if TYPE_CHECKING:
    from clmlc.runtime.devices import Device
    from clmlc.runtime.embedding import Buffers, EmbeddedExecutor, PendingRun
    from clmlc.runtime.remote.executor import RemoteExecutor
    from clmlc.runtime.workspace import Workspace

T = TypeVar("T")
Arrays = list[NDArray[Any]]


def load(path: PathLike, device: DeviceRequest = None) -> "Module":
    """Opens a file written by `Module.save`."""
    return Module(artifact.load(path), device)


def _unpickle(content: bytes, device: DeviceRequest) -> "Module":
    return Module(artifact.decode(content, "The pickled module"), device)


class Module:
    """Made by `clmlc.compile` and `clmlc.load`. It opens the device when it first runs."""

    def __init__(self, plan: Plan, device: DeviceRequest = None) -> None:
        self._plan = plan
        self._device = device
        self._loaded: EmbeddedExecutor | None = None
        self._remote: RemoteExecutor | None = None
        self._load_lock = threading.Lock()
        self.inputs: tuple[Tensor, ...] = tuple(plan.tensors[index] for index in plan.inputs)
        self.outputs: tuple[Tensor, ...] = tuple(plan.tensors[index] for index in plan.outputs)
        self._unbound_inputs, self._unbound_outputs = self.inputs, self.outputs
        forks.in_child(self, Module._leave_to_parent)

    @property
    def target(self) -> str:
        return self._plan.target

    @property
    def precision(self) -> str:
        return self._plan.precision

    @property
    def keep_float32(self) -> tuple[str, ...]:
        """The pinned nodes: those that were given, then those that the samples needed."""
        return tuple(self._plan.notes.get("options", {}).get("keep_float32", ()))

    @property
    def steps(self) -> list[Step]:
        """The steps in launch order."""
        return list(self._plan.steps)

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors left after fusion, constants included, in TVM's order."""
        return [t for t in self._plan.tensors if t.role not in (Role.SCRATCH, Role.STATUS)]

    @property
    def memory_scopes(self) -> list[str]:
        """The scope of each of `tensors`."""
        return [tensor.scope for tensor in self.tensors]

    @property
    def ir(self) -> str:
        """The fused graph as text, with its subgraphs and scopes."""
        return escape_controls(str(self._plan.notes.get("ir", "")))

    @property
    def workspace(self) -> "Workspace":
        """The shared workspace that this module runs on. Loads the module."""
        return self._executor.workspace

    @property
    def device(self) -> "Device":
        """The device that this module runs on, with `.name` and `.kind`. Loads the module."""
        runner = self._runner
        return runner.device if runner else self.workspace.device

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Runs once, and returns new arrays by name, in the model's output order."""
        return self._with_arrays(inputs, self._run)

    def _run(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        executor = self._loaded or self._runner or self._executor
        if profiling_requested():
            results, profile = executor.run_profiled(arrays)
            print(profile, file=sys.stderr)
        else:
            results = executor.run(arrays)
        return by_name(self._unbound_outputs, results)

    def __call__(self, *inputs: ArrayLike) -> NDArray[Any] | tuple[NDArray[Any], ...]:
        names = [tensor.name for tensor in self._unbound_inputs]
        if len(names) > 1 and self._plan.notes.get("needs_names"):
            raise InputError(
                "The program was exported with keyword arguments, which have no order. "
                f"Pass {names} by name, to run()."
            )
        if len(inputs) != len(names):
            raise InputError(f"Got {len(inputs)} inputs. Pass one array for each of {names}.")
        results = tuple(self.run(dict(zip(names, inputs, strict=True))).values())
        return results[0] if len(results) == 1 else results

    def profile(self, inputs: Mapping[str, ArrayLike]) -> Profile:
        """Runs once, and returns the device time of each step."""
        if runner := self._runner:
            return self._with_arrays(inputs, runner.profile)
        return self._with_arrays(inputs, self._executor.run_profiled)[1]

    def benchmark(self, inputs: Mapping[str, ArrayLike], runs: int | None = None) -> Timing:
        """Times `runs` runs, or a second's worth, from input to output on the device's own host."""
        if runs is not None and not (isinstance(runs, int) and 0 < runs < 2**31):
            raise OptionError(f"runs must be a whole number from 1, or None, not {runs!r}.")
        if runner := self._runner:
            return self._with_arrays(inputs, lambda arrays: runner.benchmark(arrays, runs))
        run = self._executor.run
        return self._with_arrays(inputs, lambda arrays: time_calls(lambda: run(arrays), runs))

    def start(self, inputs: Mapping[str, ArrayLike]) -> "PendingRun":
        """Enqueues a run and returns at once. The result has `done()` and `result()`."""
        return forks.in_child(self._with_arrays(inputs, self._executor.start), forks.abandon)

    def bind(self, inputs: "Buffers | None" = None, outputs: "Buffers | None" = None) -> None:
        """Makes kernels use your `pyopencl.Buffer`s, by name, with no copy. None undoes that.

        A run neither takes a bound input nor returns a bound output.
        """
        executor = self._executor
        with executor.workspace.lock:
            executor.bind({} if inputs is None else inputs, {} if outputs is None else outputs)
            self._unbound_inputs, self._unbound_outputs = executor.unbound()

    def record(self, wanted: bool = True) -> bool:
        """Replays recorded launches from now on, where the driver can. Returns whether it does."""
        return self._executor.record(wanted)

    @property
    def flush_interval(self) -> int:
        """The steps between flushes of the queue; 0 for none. Loads the module."""
        return self._executor.flush_interval

    @flush_interval.setter
    def flush_interval(self, steps: int) -> None:
        if not isinstance(steps, int) or steps < 0:
            raise OptionError(f"flush_interval must be a whole number from 0, not {steps!r}.")
        executor = self._executor
        executor.flush_interval = steps
        executor.record(executor.recordings is not None)

    @property
    def peak_memory(self) -> int:
        """The bytes of tensors on the device, foretold until it loads. An estimate with CLML."""
        with forks.importing():
            from clmlc.runtime.devices import choose_device
            from clmlc.runtime.footprint import device_bytes, peak_bytes

        if loaded := self._loaded or self._remote:
            return device_bytes(loaded.plan, loaded.uses_arena)
        return peak_bytes(self._plan, choose_device(self._device))

    def save(self, path: PathLike) -> None:
        artifact.save(self._plan, path)

    def _sample_inputs(self) -> dict[str, NDArray[Any]]:
        """For the tools, where the user gives none."""
        tensors = self._unbound_inputs
        return accepted_inputs(tensors, self.run) if self._plan.faults else seeded_inputs(tensors)

    def __repr__(self) -> str:
        return f"<clmlc.Module: {len(self._plan.steps)} steps, {self.precision}, {self.target!r}>"

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (b"".join(artifact.encode(self._plan)), self._device_word)

    def __copy__(self) -> "Module":
        """It shares the plan, which never changes, and has its own memory on the device."""
        return Module(self._plan, self._device)

    def __deepcopy__(self, memo: object) -> "Module":
        return self.__copy__()

    @property
    def _device_word(self) -> str | None:
        """What names the device in another process."""
        device = getattr(self._device, "device", self._device)
        return None if device is None else str(device)

    def _with_arrays(self, inputs: Mapping[str, ArrayLike], work: Callable[[Arrays], T]) -> T:
        """Calls `work` with the inputs that are not bound, while no other thread can bind."""
        tensors = self._unbound_inputs
        arrays = prepare_inputs(tensors, inputs)
        if not self._loaded and self._runner:
            return work(arrays)

        def under_the_lock() -> T:
            now = self._unbound_inputs
            return work(arrays if now is tensors else prepare_inputs(now, inputs))

        return (self._loaded or self._executor).workspace.leaving_no_timer(under_the_lock)

    def _leave_to_parent(self) -> None:
        self._load_lock = threading.Lock()
        if self._loaded:
            forks.abandon(self._loaded)
            self._loaded = None

    @property
    def _runner(self) -> "RemoteExecutor | None":
        """The executor in the C runtime, if that is where this module runs."""
        with self._load_lock:
            if not (self._loaded or self._remote):
                if address := remote_address(self._device):
                    self._remote = self._connect(address)
                elif forks.has_inherited_driver():
                    self._remote = self._connect_after_fork()
            return self._remote

    def _connect(self, address: str) -> "RemoteExecutor":
        with forks.importing():
            from clmlc.runtime.remote.executor import RemoteExecutor

        return RemoteExecutor(self._plan, address)

    def _connect_after_fork(self) -> "RemoteExecutor":
        """A runner is a new process, so its driver works."""
        if (self._unbound_inputs, self._unbound_outputs) != (self.inputs, self.outputs):
            forks.claim_driver()
        word = self._device_word
        try:
            return self._connect("native" if word is None else f"native:{word}")
        except UnreachableError as error:
            raise UnreachableError(
                "This process was forked from one that had opened OpenCL, so modules run in the C "
                f"runtime. {forks.ADVICE} Or mend this: {error}"
            ) from error

    @property
    def _executor(self) -> "EmbeddedExecutor":
        if forks.has_inherited_driver() and not remote_address(self._device):
            forks.claim_driver()
        if runner := self._runner:
            raise DeviceError(
                f"This module runs in another process, on {runner.device}. For its workspace or "
                "its buffers, choose a local device such as 'gpu'."
            )
        with self._load_lock:
            if self._loaded is None:
                # Compiling and saving must work where there is no OpenCL at all.
                with forks.importing():
                    from clmlc.runtime.embedding import EmbeddedExecutor
                    from clmlc.runtime.workspace import workspace

                self._loaded = EmbeddedExecutor(self._plan, workspace(self._device))
            return self._loaded
