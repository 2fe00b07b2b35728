"""Runs one plan on a workspace. All allocation, building and binding happens once, at load."""

import contextlib
import os
from collections.abc import Sequence
from ctypes import c_void_p

import pyopencl as cl

from clmlc.errors import DeviceError
from clmlc.plan import KernelStep, Plan
from clmlc.runtime.kernels import BoundKernel
from clmlc.runtime.memory import DeviceMemory
from clmlc.runtime.profile import Profile, StepTime
from clmlc.runtime.transfers import Array, Transfers
from clmlc.runtime.workspace import Workspace, device_errors

# Lets the GPU start while the host still enqueues. MNN uses this interval on Adreno.
_ADRENO_FLUSH_INTERVAL = 10


class Executor:
    def __init__(self, plan: Plan, workspace: Workspace) -> None:
        self.plan = plan
        self.workspace = workspace
        self.flush_interval = _ADRENO_FLUSH_INTERVAL if workspace.device.kind == "adreno" else 0
        """Launches between flushes of the queue; 0 for none."""
        self._poison = os.environ.get("CLMLC_POISON") == "1"
        steps = [step for step in plan.steps if isinstance(step, KernelStep)]
        with device_errors("load the model"):
            self.memory = DeviceMemory(plan, workspace)
            self.transfers = Transfers(plan, workspace)
            # Builds in parallel. Binding reports a failure, unless it has a variant to turn to.
            with contextlib.suppress(DeviceError):
                workspace.programs.get_all(step.source for step in steps)
            self.kernels = [BoundKernel(step, workspace, self.memory.objects) for step in steps]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """`inputs` are dense arrays of the plan's own shapes and dtypes."""
        with self.workspace.lock, device_errors("run the model"):
            return self._execute(inputs)[0]

    def run_profiled(self, inputs: Sequence[Array]) -> tuple[list[Array], Profile]:
        with self.workspace.lock, device_errors("run the model"), self.workspace.timer():
            outputs, events = self._execute(inputs)
            rows = [
                StepTime.of(self.plan, step, (event.profile.end - event.profile.start) / 1e6)
                for step, event in zip(self.plan.steps, events, strict=True)
            ]
        return outputs, Profile(str(self.workspace.device), tuple(rows))

    def enqueue(self) -> list[cl.Event]:
        """Enqueues every step, with no transfer and no wait. Hold the workspace's lock.

        Returns an event for each step while the workspace profiles.
        """
        workspace = self.workspace
        if workspace.is_profiling:
            events = [kernel.enqueue_with_event() for kernel in self.kernels]
            workspace.events += events
            return events
        queue, interval = c_void_p(workspace.queue.int_ptr), self.flush_interval
        for count, kernel in enumerate(self.kernels, 1):
            kernel.enqueue(queue)
            if interval and count % interval == 0:
                workspace.queue.flush()
        return []

    def rebind(self, tensor: int, memory: cl.MemoryObject) -> None:
        """Puts another buffer in the place of an input or an output."""
        with self.workspace.lock, device_errors("bind a buffer"):
            self.memory.objects[tensor] = memory
            for kernel in self.kernels:
                if tensor in kernel.launch.arguments:
                    kernel.bind(self.memory.objects)

    def _execute(self, inputs: Sequence[Array]) -> tuple[list[Array], list[cl.Event]]:
        if self._poison:
            self.memory.poison()
        self.transfers.upload(inputs, self.memory.objects)
        events = self.enqueue()
        outputs = self.transfers.download(self.memory.objects)
        if events:
            self.workspace.count_events()
        return outputs, events
