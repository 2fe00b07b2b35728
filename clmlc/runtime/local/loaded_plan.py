"""One plan on a workspace. All allocation, building and binding happens once, at load."""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Sequence
from ctypes import c_void_p

import pyopencl as cl

from clmlc.arrays import Array
from clmlc.plan import KernelStep, Plan
from clmlc.plan.clml import ClmlStep
from clmlc.runtime.local.clml import BoundRegion, load_or_fall_back
from clmlc.runtime.local.kernels import BoundKernel, KernelRun
from clmlc.runtime.local.memory import DeviceMemory
from clmlc.runtime.local.transfers import Transfers
from clmlc.runtime.local.workspace import Workspace, device_errors
from clmlc.runtime.profile import Profile
from clmlc.runtime.timeline import Timeline

# Lets the GPU start while the host still enqueues. MNN uses this interval on Adreno.
_ADRENO_FLUSH_INTERVAL = 10


class LoadedPlan:
    def __init__(self, plan: Plan, workspace: Workspace) -> None:
        plan, self.clml = load_or_fall_back(plan, workspace)
        self.plan = plan
        self.workspace, self.device = workspace, workspace.device
        self.flush_interval = _ADRENO_FLUSH_INTERVAL if workspace.device.kind == "adreno" else 0
        """Launches between flushes of the queue; 0 for none."""
        self._poison = os.environ.get("CLMLC_POISON") == "1"
        steps = [step for step in plan.steps if isinstance(step, KernelStep)]
        with device_errors("load the model"):
            self.memory = DeviceMemory(plan, workspace)
            self.transfers = Transfers(plan, workspace, self.memory.results)
            workspace.programs.prebuild(step.launches[0].source for step in steps)
            objects, refused = self.memory.objects, set[str]()
            self.kernels = [BoundKernel(step, workspace, objects, refused) for step in steps]
        self._bound = self._in_launch_order()
        self._batches = functools.cache(functools.partial(_in_batches, self._bound))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        with self.workspace.lock, device_errors("run the model"):
            return self._execute(inputs)[0]

    def run_profiled(self, inputs: Sequence[Array]) -> tuple[list[Array], Profile]:
        with self.workspace.lock, device_errors("run the model"), self.workspace.timer():
            outputs, events = self._execute(inputs)
            times = [(e.profile.end - e.profile.start) / 1e6 if e else 0.0 for e in events]
        return outputs, Profile.of(self.plan, self.description, times)

    @property
    def uses_arena(self) -> bool:
        return self.memory.uses_arena

    @property
    def description(self) -> str:
        library = f", with {self.clml.description}" if self.clml else ""
        return f"{self.device}{library}"

    def timelines(self, inputs: Sequence[Array], runs: int, with_events: bool) -> list[Timeline]:
        workspace = self.workspace

        def sample() -> list[Timeline]:
            with workspace.timer() if with_events else contextlib.nullcontext():
                return [self._timeline(inputs) for _ in range(runs)]

        with device_errors("run the model"):
            return workspace.leaving_no_timer(sample)

    def enqueue(self) -> list[cl.Event]:
        """Enqueues every step, with no transfer and no wait. Hold the workspace's lock.

        Returns an event for each kernel and each CLML call while the workspace profiles.
        """
        workspace = self.workspace
        if workspace.is_profiling:
            events = []
            for step in self._bound:
                events += (
                    step.enqueue_with_events()
                    if isinstance(step, BoundRegion)
                    else [step.enqueue_with_event()]
                )
            workspace.events += filter(None, events)
            return events
        queue, interval = c_void_p(workspace.queue.int_ptr), self.flush_interval
        for runs, is_full in self._batches(interval):
            for run in runs:
                run.enqueue(queue)
            if is_full:
                workspace.queue.flush()
        return []

    def rebind(self, tensor: int, memory: cl.MemoryObject) -> None:
        """Puts another buffer in the place of an input or an output."""
        with self.workspace.lock, device_errors("bind a buffer"):
            self.memory.objects[tensor] = memory
            for kernel in self.kernels:
                if tensor in kernel.launch.arguments:
                    kernel.bind(self.memory.objects)

    def _in_launch_order(self) -> list[BoundKernel | BoundRegion]:
        kernels, programs = iter(self.kernels), itertools.count()
        return [
            BoundRegion(step, next(programs), self.clml, self.workspace, self.memory.objects)
            if self.clml and isinstance(step, ClmlStep)
            else next(kernels)
            for step in self.plan.steps
        ]

    def _timeline(self, inputs: Sequence[Array]) -> Timeline:
        start = time.perf_counter()
        self.transfers.upload(inputs, self.memory.objects)
        uploads, first = len(self.transfers.events), time.perf_counter()
        launches = self.enqueue()
        last = time.perf_counter()
        self.transfers.download(self.memory.objects)
        times = (time.perf_counter() - start) * 1e3, (last - first) * 1e3
        if not self.workspace.is_profiling:
            return Timeline(*times)
        self.workspace.count_events()
        kinds = (self.transfers.events[:uploads], launches, self.transfers.events[uploads:])
        spans = ([e and (e.profile.start, e.profile.end) for e in events] for events in kinds)
        return Timeline.of(*times, *spans)

    def _execute(self, inputs: Sequence[Array]) -> tuple[list[Array], list[cl.Event]]:
        if self._poison:
            self.memory.poison()
        self.transfers.upload(inputs, self.memory.objects)
        events = self.enqueue()
        outputs = self.transfers.download(self.memory.objects)
        if events:
            self.workspace.count_events()
        return outputs, events


def _in_batches(
    steps: Sequence[BoundKernel | BoundRegion], interval: int
) -> list[tuple[list[KernelRun | BoundRegion], bool]]:
    """What lies between flushes, and whether one follows."""
    size, batches = interval or len(steps) + 1, []
    for start in range(0, len(steps), size):
        runs: list[KernelRun | BoundRegion] = []
        for _, alike in itertools.groupby(batch := steps[start : start + size], type):
            own = list(alike)
            kernels = [step for step in own if isinstance(step, BoundKernel)]
            runs += (
                [KernelRun(kernels)] if kernels else [s for s in own if isinstance(s, BoundRegion)]
            )
        batches.append((runs, len(batch) == size))
    return batches
