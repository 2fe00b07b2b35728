"""Moves inputs and outputs between the host and the device."""

from collections.abc import Sequence
from ctypes import c_size_t, c_void_p
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clmlc.plan import Plan, Tensor
from clmlc.plan.status import conclude
from clmlc.runtime.kernels import entry_point
from clmlc.runtime.workspace import Workspace

Array = NDArray[Any]
_LARGEST_STAGED_BYTES = 1 << 26
"""Pinned memory is scarce, so larger tensors are left to the driver's own copy."""
# pyopencl makes an event for every transfer, which costs as much as a launch.
_READ, _WRITE = entry_point("clEnqueueReadBuffer"), entry_point("clEnqueueWriteBuffer")


class Transfers:
    def __init__(self, plan: Plan, workspace: Workspace) -> None:
        self._plan, self._workspace = plan, workspace
        self._staging: dict[int, Array] = {}
        self._varies = any(plan.tensors[index].varying_axes for index in plan.outputs)
        self._may_hold_fault = True
        self.fetched = plan.outputs if plan.status is None else (*plan.outputs, plan.status)
        # Dropping a transfer's event waits for the transfer, so they are kept until the end.
        self.events: list[cl.Event] = []
        # A discrete GPU reads pinned memory directly. Others share the host's memory anyway.
        if workspace.device.kind == "gpu":
            for index in (*plan.inputs, *self.fetched):
                if 0 < plan.tensors[index].nbytes <= _LARGEST_STAGED_BYTES:
                    self._staging[index] = self._pinned(plan.tensors[index])
        self._raw_calls = {
            index: (False, c_size_t(0), c_size_t(a.nbytes), c_void_p(a.ctypes.data), 0, None, None)
            for index, a in self._staging.items()
        }

    def upload(self, inputs: Sequence[Array], objects: Sequence[cl.MemoryObject]) -> None:
        self.events = []
        self.clear_status(objects)
        for index, array in zip(self._plan.inputs, inputs, strict=True):
            if index in self._staging:
                self._staging[index][...] = array
            if array.size and not self._without_event(_WRITE, index, objects[index]):
                self._copy(objects[index], self._staging.get(index, array))

    def download(self, objects: Sequence[cl.MemoryObject]) -> list[Array]:
        """Waits for all work on the queue, and returns new arrays."""
        arrays, staged = [], []
        for index in self.fetched:
            tensor = self._plan.tensors[index]
            arrays.append(np.empty(tensor.shape, tensor.dtype))
            if index in self._staging:
                staged.append((arrays[-1], self._staging[index]))
            if tensor.elements and not self._without_event(_READ, index, objects[index]):
                self._copy(self._staging.get(index, arrays[-1]), objects[index])
        self._workspace.queue.finish()
        for array, pinned in staged:
            array[...] = pinned
        outputs = self.concluded(arrays)
        self._may_hold_fault = False
        return outputs

    def clear_status(self, objects: Sequence[cl.MemoryObject]) -> None:
        """Before each run. It costs a command only if the last one is not known to have passed."""
        if self._may_hold_fault and (status := self._plan.status) is not None:
            size = self._plan.tensors[status].nbytes
            cl.enqueue_fill_buffer(self._workspace.queue, objects[status], np.int32(0), 0, size)
        self._may_hold_fault = True

    def concluded(self, arrays: list[Array]) -> list[Array]:
        """The outputs at their true lengths, from what was `fetched`. Raises a run's fault."""
        plan = self._plan
        outputs = arrays[: len(plan.outputs)]
        if len(outputs) == len(arrays) or not (self._varies or any(arrays[-1].tolist())):
            return outputs
        axes = (plan.tensors[index].varying_axes for index in plan.outputs)
        return conclude(arrays[-1], plan.faults, list(zip(outputs, axes, strict=True)))

    def _without_event(self, enqueue: Any, index: int, memory: cl.MemoryObject) -> bool:
        """Moves a pinned tensor, unless it is timed. After a failure, pyopencl's attempt raises."""
        workspace = self._workspace
        if not enqueue or index not in self._raw_calls or workspace.is_profiling:
            return False
        handles = c_void_p(workspace.queue.int_ptr), c_void_p(memory.int_ptr)
        return not enqueue(*handles, *self._raw_calls[index])

    def _copy(self, destination: object, source: object) -> None:
        queue = self._workspace.queue
        self.events.append(cl.enqueue_copy(queue, destination, source, is_blocking=False))

    def _pinned(self, tensor: Tensor) -> Array:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        buffer = cl.Buffer(self._workspace.context, flags, tensor.nbytes)
        # A mapping keeps its queue, so it must not be the workspace's.
        queue = cl.CommandQueue(self._workspace.context, self._workspace.device.handle)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        mapped, _ = cl.enqueue_map_buffer(queue, buffer, access, 0, tensor.elements, tensor.dtype)
        return mapped.reshape(tensor.shape)
