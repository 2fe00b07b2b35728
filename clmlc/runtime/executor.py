"""Runs one plan on a workspace. All allocation, building and binding happens once, at load."""

import contextlib
import os
from collections.abc import Sequence

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clmlc.errors import DeviceError
from clmlc.plan import KernelStep, Plan
from clmlc.runtime.kernels import BoundKernel
from clmlc.runtime.memory import DeviceMemory
from clmlc.runtime.profile import Profile, StepTime
from clmlc.runtime.workspace import Workspace, device_errors

Array = NDArray[np.generic]


class Executor:
    def __init__(self, plan: Plan, workspace: Workspace) -> None:
        self.plan = plan
        self.workspace = workspace
        self._poison = os.environ.get("CLMLC_POISON") == "1"
        steps = [step for step in plan.steps if isinstance(step, KernelStep)]
        with device_errors("load the model"):
            self.memory = DeviceMemory(plan, workspace)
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

    def _execute(self, inputs: Sequence[Array]) -> tuple[list[Array], list[cl.Event]]:
        workspace, objects = self.workspace, self.memory.objects
        if self._poison:
            self.memory.poison()
        # Dropping a transfer's event waits for the transfer, so they are kept to the end.
        transfers = [
            cl.enqueue_copy(workspace.queue, objects[index], array, is_blocking=False)
            for index, array in zip(self.plan.inputs, inputs, strict=True)
            if array.size
        ]
        events = self._enqueue_steps()
        outputs = []
        for index in self.plan.outputs:
            tensor = self.plan.tensors[index]
            outputs.append(np.empty(tensor.shape, tensor.dtype))
            if tensor.elements:
                transfers.append(
                    cl.enqueue_copy(workspace.queue, outputs[-1], objects[index], is_blocking=False)
                )
        workspace.queue.finish()
        if events:
            workspace.count_events()
        return outputs, events

    def _enqueue_steps(self) -> list[cl.Event]:
        if not self.workspace.is_profiling:
            for kernel in self.kernels:
                kernel.enqueue()
            return []
        events = [kernel.enqueue() for kernel in self.kernels]
        self.workspace.events += events
        return events
