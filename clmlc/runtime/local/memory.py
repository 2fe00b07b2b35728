"""Allocates a plan's tensors on a device."""

import numpy as np
import pyopencl as cl
from attrs import frozen

from clmlc.errors import DeviceError
from clmlc.plan import Plan, Role, Tensor
from clmlc.runtime.device import Device
from clmlc.runtime.footprint import arena_is_usable, device_bytes
from clmlc.runtime.local.workspace import Workspace

_CHANNEL_TYPES = {"float32": cl.channel_type.FLOAT, "float16": cl.channel_type.HALF_FLOAT}
LARGEST_STAGED_BYTES = 1 << 26
"""Pinned memory is scarce, so larger tensors are left to the driver's own copy."""


@frozen
class Results:
    """One buffer for the outputs and the status, since every transfer over a bus takes its time."""

    buffer: cl.Buffer
    offsets: dict[int, int]
    """By tensor."""


class DeviceMemory:
    """One OpenCL object per tensor: views of one arena where possible, else pooled objects."""

    def __init__(self, plan: Plan, workspace: Workspace) -> None:
        self._plan = plan
        self._workspace = workspace
        self._context = workspace.context
        on_arena = arena_is_usable(plan, workspace.device)
        _check_fit(plan, workspace.device, on_arena)
        self._owners: list[cl.MemoryObject] = []
        shared = self._arena_views() if on_arena else {}
        self.uses_arena = bool(shared)
        if on_arena and not self.uses_arena:
            _check_fit(plan, workspace.device, False)
        shared = shared or self._pooled()
        self.results = self._results(shared)
        self.objects = [
            shared[index] if index in shared else self._allocate(tensor)
            for index, tensor in enumerate(plan.tensors)
        ]

    def poison(self) -> None:
        """Fills all that steps write with NaN, so that a read of unwritten memory shows."""
        queue = self._workspace.queue
        for tensor, memory in zip(self._plan.tensors, self.objects, strict=True):
            if tensor.role in (Role.INPUT, Role.CONSTANT, Role.STATUS) or not tensor.nbytes:
                continue
            ones = np.full(tensor.nbytes, 0xFF, np.uint8)
            if isinstance(memory, cl.Image):
                region = (tensor.width, tensor.height)
                cl.enqueue_copy(queue, memory, ones, origin=(0, 0), region=region)
            else:
                cl.enqueue_copy(queue, memory, ones)

    def _allocate(self, tensor: Tensor) -> cl.MemoryObject:
        flags, data = cl.mem_flags.READ_WRITE, None
        if tensor.data is not None and tensor.nbytes:
            flags, data = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, tensor.data
        if tensor.is_image:
            sides = (tensor.width, tensor.height)
            return cl.create_image(self._context, flags, _format(tensor), sides, hostbuf=data)
        return cl.Buffer(self._context, flags, max(tensor.nbytes, 1), hostbuf=data)

    def _results(self, shared: dict[int, cl.MemoryObject]) -> Results | None:
        """Adds its views to `shared`."""
        device, fetched = self._workspace.device, self._plan.fetched
        alignment, offsets, end = device.base_alignment_bits // 8, {}, 0
        if device.kind != "gpu" or len(fetched) < 2 or not alignment:
            return None
        sizes = {index: max(self._plan.tensors[index].nbytes, 1) for index in fetched}
        for index in fetched:
            offsets[index] = end + -end % alignment
            end = offsets[index] + sizes[index]
        if end > LARGEST_STAGED_BYTES:
            return None
        try:
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, end)
            shared |= {i: buffer.get_sub_region(offsets[i], sizes[i]) for i in fetched}
        except cl.Error:
            return None
        return Results(buffer, offsets)

    def _pooled(self) -> dict[int, cl.MemoryObject]:
        slots = {slot: self._allocate(tensor) for slot, tensor in self._plan.slots().items()}
        return {i: slots[t.slot] for i, t in enumerate(self._plan.tensors) if t.is_temporary}

    def _arena_views(self) -> dict[int, cl.MemoryObject]:
        """A view for each temporary tensor, or nothing if the driver refuses any."""
        temporaries = {i: t for i, t in enumerate(self._plan.tensors) if t.is_temporary}
        try:
            arena = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, self._plan.arena_bytes)
            regions = {
                index: arena.get_sub_region(tensor.offset, tensor.arena_bytes)
                for index, tensor in temporaries.items()
                if tensor.nbytes
            }
            images = {
                index: self._image_on(regions[index], tensor)
                for index, tensor in temporaries.items()
                if tensor.is_image
            }
        except cl.Error:
            return {}
        self._owners = [arena, *regions.values()]
        return regions | images

    def _image_on(self, region: cl.Buffer, tensor: Tensor) -> cl.Image:
        # pyopencl's create_image refuses a buffer for 2-D images, although drivers accept one.
        descriptor = cl.ImageDescriptor()
        descriptor.image_type = cl.mem_object_type.IMAGE2D
        descriptor.shape = (tensor.width, tensor.height)
        descriptor.pitches = (tensor.row_pitch, 0)
        descriptor.array_size = descriptor.num_mip_levels = descriptor.num_samples = 0
        descriptor.buffer = region
        image = cl.Image.__new__(cl.Image)
        flags = cl.mem_flags.READ_WRITE
        cl.Image._custom_init(image, self._context, flags, _format(tensor), descriptor, None)
        return image


def _format(tensor: Tensor) -> cl.ImageFormat:
    return cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[tensor.storage])


def _check_fit(plan: Plan, device: Device, arena: bool) -> None:
    smaller = "Use a half precision, a smaller input or a larger device."
    for tensor in plan.tensors:
        if tensor.is_image and max(tensor.width, tensor.height) > device.max_image_side:
            raise DeviceError(
                f"Tensor {tensor.name!r} is a {tensor.width}x{tensor.height} image, and {device} "
                f"allows {device.max_image_side} texels a side. Compile with target='opencl', "
                "or lower -texture_spatial_limit."
            )
        if tensor.nbytes > device.max_allocation:
            raise DeviceError(
                f"Tensor {tensor.name!r} needs {tensor.nbytes:,} bytes, and {device} allocates at "
                f"most {device.max_allocation:,} at once. {smaller}"
            )
    if (needed := device_bytes(plan, arena)) > device.memory_bytes:
        raise DeviceError(
            f"The model needs {needed:,} bytes, and {device} has {device.memory_bytes:,}. {smaller}"
        )
