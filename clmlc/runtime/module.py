"""The compiled model, as users hold it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from clmlc.arrays import Array
from clmlc.errors import InputError, OptionError
from clmlc.files import PathLike
from clmlc.plan import Plan, Role, Step, Tensor, artifact
from clmlc.runtime import forks
from clmlc.runtime.device import Device, DeviceRequest
from clmlc.runtime.footprint import device_bytes, peak_bytes
from clmlc.runtime.internals import ModuleInternals
from clmlc.runtime.profile import Profile
from clmlc.runtime.selection import choose_device, device_word
from clmlc.runtime.timing import Timing
from clmlc.text import escape_controls

if TYPE_CHECKING:
    from clmlc.runtime.local.executor import Buffers, PendingRun
    from clmlc.runtime.local.workspace import Workspace


def load(path: PathLike, device: DeviceRequest = None) -> "Module":
    """Opens a file written by `Module.save`."""
    return Module(artifact.load(path), device)


def _unpickle(content: bytes, device: DeviceRequest) -> "Module":
    return Module(artifact.decode(content, "The pickled module"), device)


class Module:
    """Made by `clmlc.compile` and `clmlc.load`. It opens the device when it first runs."""

    def __init__(self, plan: Plan, device: DeviceRequest = None) -> None:
        self._plan = plan
        self._internals = ModuleInternals(plan, device)
        self.inputs: tuple[Tensor, ...] = self._internals.inputs
        self.outputs: tuple[Tensor, ...] = self._internals.outputs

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
        return self._internals.in_process.workspace

    @property
    def device(self) -> Device:
        """The device that this module runs on, with `.name` and `.kind`. Loads the module."""
        return self._internals.executor.device

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Runs once, and returns new arrays by name, in the model's output order."""
        return self._internals.run(inputs)

    def __call__(self, *inputs: ArrayLike) -> Array | tuple[Array, ...]:
        names = [tensor.name for tensor in self._internals.unbound_inputs]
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
        return self._internals.with_arrays(inputs, lambda executor, x: executor.profile(x))

    def benchmark(self, inputs: Mapping[str, ArrayLike], runs: int | None = None) -> Timing:
        """Times `runs` runs, or a second's worth, from input to output on the device's own host."""
        if runs is not None and not (isinstance(runs, int) and 0 < runs < 2**31):
            raise OptionError(f"runs must be a whole number from 1, or None, not {runs!r}.")
        return self._internals.with_arrays(inputs, lambda executor, x: executor.benchmark(x, runs))

    def start(self, inputs: Mapping[str, ArrayLike]) -> "PendingRun":
        """Enqueues a run and returns at once. The result has `done()` and `result()`."""
        return forks.in_child(self._internals.start(inputs), forks.abandon)

    def bind(self, inputs: "Buffers | None" = None, outputs: "Buffers | None" = None) -> None:
        """Makes kernels use your `pyopencl.Buffer`s, by name, with no copy. None undoes that.

        A run neither takes a bound input nor returns a bound output.
        """
        executor = self._internals.in_process
        with executor.workspace.lock:
            executor.bind({} if inputs is None else inputs, {} if outputs is None else outputs)
            self._internals.unbound_inputs, self._internals.unbound_outputs = executor.unbound()

    def record(self, wanted: bool = True) -> bool:
        """Replays recorded launches from now on, where the driver can. Returns whether it does."""
        return self._internals.in_process.record(wanted)

    @property
    def flush_interval(self) -> int:
        """The steps between flushes of the queue; 0 for none. Loads the module."""
        return self._internals.in_process.flush_interval

    @flush_interval.setter
    def flush_interval(self, steps: int) -> None:
        if not isinstance(steps, int) or steps < 0:
            raise OptionError(f"flush_interval must be a whole number from 0, not {steps!r}.")
        executor = self._internals.in_process
        executor.flush_interval = steps
        executor.record(executor.recordings is not None)

    @property
    def peak_memory(self) -> int:
        """The bytes of tensors on the device, foretold until it loads. An estimate with CLML."""
        if loaded := self._internals.loaded:
            return device_bytes(loaded.plan, loaded.uses_arena)
        return peak_bytes(self._plan, choose_device(self._internals.device_request))

    def save(self, path: PathLike) -> None:
        artifact.save(self._plan, path)

    def __repr__(self) -> str:
        return f"<clmlc.Module: {len(self._plan.steps)} steps, {self.precision}, {self.target!r}>"

    def __reduce__(self) -> tuple[object, ...]:
        content = b"".join(artifact.encode(self._plan))
        return _unpickle, (content, device_word(self._internals.device_request))

    def __copy__(self) -> "Module":
        """It shares the plan, which never changes, and has its own memory on the device."""
        return Module(self._plan, self._internals.device_request)

    def __deepcopy__(self, memo: object) -> "Module":
        return self.__copy__()


def internals(module: Module) -> ModuleInternals:
    """The one way in, for clmlc's own tools."""
    return module._internals
