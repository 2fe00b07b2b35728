"""Allocates a module's tensors on a device."""

from collections.abc import Hashable

import numpy as np
import pyopencl as cl
from attrs import frozen

from clmlc.errors import DeviceError
from clmlc.plan import Artifact, Role, Tensor, blobs
from clmlc.runtime.device import Device
from clmlc.runtime.footprint import arena_is_usable, device_bytes
from clmlc.runtime.local.workspace import Workspace

_CHANNEL_TYPES = {
    "float32": cl.channel_type.FLOAT,
    "float16": cl.channel_type.HALF_FLOAT,
    "uint32": cl.channel_type.UNSIGNED_INT32,
}
LARGEST_STAGED_BYTES = 1 << 26
"""Pinned memory is scarce, so larger tensors are left to the driver's own copy."""


@frozen
class Results:
    """One buffer for the outputs and the status, since every transfer over a bus takes its time."""

    buffer: cl.Buffer
    offsets: dict[int, int]
    """By tensor."""


class SharedMemory:
    """Constants, state and temporaries: views of one arena where possible, else pooled objects."""

    def __init__(self, artifact: Artifact, workspace: Workspace) -> None:
        self.artifact, self.workspace, self._context = artifact, workspace, workspace.context
        on_arena = arena_is_usable(artifact, workspace.device)
        _check_fit(artifact, workspace.device, on_arena)
        self._owners: list[cl.MemoryObject] = []
        self.temporaries = self._arena_views() if on_arena else {}
        """By entry and index."""
        self.uses_arena = bool(self.temporaries)
        if on_arena and not self.uses_arena:
            _check_fit(artifact, workspace.device, False)
        self.temporaries = self.temporaries or self._pooled()
        self._fixed: dict[Hashable, cl.MemoryObject] = {}
        for tensor in artifact.tensors:
            if tensor.shared_as is not None and tensor.shared_as not in self._fixed:
                self._add(tensor)

    def of(self, tensor: Tensor) -> cl.MemoryObject:
        """A constant's, or a state's."""
        return self._fixed[tensor.shared_as]

    def allocate(
        self, tensor: Tensor, flags: int = cl.mem_flags.READ_WRITE, data: blobs.Bytes | None = None
    ) -> cl.MemoryObject:
        if tensor.is_image:
            sides = (tensor.width, tensor.height)
            return cl.create_image(self._context, flags, _format(tensor), sides, hostbuf=data)
        return cl.Buffer(self._context, flags, max(tensor.nbytes, 1), hostbuf=data)

    def initialize(self, tensor: Tensor) -> None:
        """Writes its data, or zeros, with only a chunk on the host at a time."""
        memory, row = self.of(tensor), tensor.nbytes // tensor.height if tensor.is_image else 1
        size, start = max(blobs.CHUNK_BYTES // row, 1) * row, 0
        with self.workspace.lock:
            queue = self.workspace.queue
            if tensor.data is None and tensor.nbytes:
                cl.enqueue_fill_buffer(queue, memory, np.uint8(0), 0, tensor.nbytes)
            for chunk in tensor.data.chunks(size) if tensor.data else ():
                if tensor.is_image:
                    region = (tensor.width, len(chunk) // row)
                    cl.enqueue_copy(queue, memory, chunk, origin=(0, start // row), region=region)
                else:
                    cl.enqueue_copy(queue, memory, chunk, dst_offset=start)
                start += len(chunk)

    def _add(self, tensor: Tensor) -> None:
        flags = cl.mem_flags.READ_WRITE if tensor.role is Role.STATE else cl.mem_flags.READ_ONLY
        if tensor.data and 0 < tensor.nbytes <= blobs.CHUNK_BYTES:
            flags |= cl.mem_flags.COPY_HOST_PTR
            self._fixed[tensor.shared_as] = self.allocate(tensor, flags, tensor.data.read())
        else:
            self._fixed[tensor.shared_as] = self.allocate(tensor, flags)
            self.initialize(tensor)

    def _temporary_tensors(self) -> dict[tuple[str, int], Tensor]:
        return {
            (name, index): tensor
            for name, plan in self.artifact.entries.items()
            for index, tensor in enumerate(plan.tensors)
            if tensor.is_temporary
        }

    def _pooled(self) -> dict[tuple[str, int], cl.MemoryObject]:
        slots = {slot: self.allocate(tensor) for slot, tensor in self.artifact.slots().items()}
        return {place: slots[tensor.slot] for place, tensor in self._temporary_tensors().items()}

    def _arena_views(self) -> dict[tuple[str, int], cl.MemoryObject]:
        """A view for each temporary tensor, or nothing if the driver refuses any."""
        temporaries = self._temporary_tensors()
        try:
            arena = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, self.artifact.arena_bytes)
            regions = {
                place: arena.get_sub_region(tensor.offset, tensor.arena_bytes)
                for place, tensor in temporaries.items()
                if tensor.nbytes
            }
            images = {
                place: self._image_on(regions[place], tensor)
                for place, tensor in temporaries.items()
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


class DeviceMemory:
    """One OpenCL object for each tensor of an entry. Its inputs and outputs are its own."""

    def __init__(self, shared: SharedMemory, entry: str) -> None:
        self._plan, self._workspace = shared.artifact.entries[entry], shared.workspace
        self._context = shared.workspace.context
        views: dict[int, cl.MemoryObject] = {}
        self.results = self._results(views)

        def object_of(index: int, tensor: Tensor) -> cl.MemoryObject:
            if tensor.shared_as is not None:
                return shared.of(tensor)
            found = views.get(index, shared.temporaries.get((entry, index)))
            return shared.allocate(tensor) if found is None else found

        self.objects = [object_of(*pair) for pair in enumerate(self._plan.tensors)]

    def poison(self) -> None:
        """Fills all that steps write with NaN, so that a read of unwritten memory shows."""
        queue = self._workspace.queue
        for tensor, memory in zip(self._plan.tensors, self.objects, strict=True):
            if not (tensor.nbytes and (tensor.is_temporary or tensor.role is Role.OUTPUT)):
                continue
            ones = np.full(tensor.nbytes, 0xFF, np.uint8)
            if isinstance(memory, cl.Image):
                region = (tensor.width, tensor.height)
                cl.enqueue_copy(queue, memory, ones, origin=(0, 0), region=region)
            else:
                cl.enqueue_copy(queue, memory, ones)

    def _results(self, views: dict[int, cl.MemoryObject]) -> Results | None:
        """Adds to `views`."""
        device, fetched = self._workspace.device, self._plan.fetched
        alignment, offsets, end = device.base_alignment_bits // 8, {}, 0
        if device.kind != "gpu" or len(fetched) < 2 or not alignment or self._plan.external_steps:
            return None
        sizes = {index: max(self._plan.tensors[index].nbytes, 1) for index in fetched}
        for index in fetched:
            offsets[index] = end + -end % alignment
            end = offsets[index] + sizes[index]
        if end > LARGEST_STAGED_BYTES:
            return None
        try:
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, end)
            views |= {i: buffer.get_sub_region(offsets[i], sizes[i]) for i in fetched}
        except cl.Error:
            return None
        return Results(buffer, offsets)


def _format(tensor: Tensor) -> cl.ImageFormat:
    return cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[tensor.storage])


def _check_fit(artifact: Artifact, device: Device, arena: bool) -> None:
    smaller = "Use a half precision, a smaller input or a larger device."
    split = "Compile with that as the target's -max_allocation, which splits weights."
    for tensor in artifact.tensors:
        if tensor.is_image and max(tensor.width, tensor.height) > device.max_image_side:
            raise DeviceError(
                f"Tensor {tensor.name!r} is a {tensor.width}x{tensor.height} image, and {device} "
                f"allows {device.max_image_side} texels a side. Compile with target='opencl', "
                "or lower -texture_spatial_limit."
            )
        if tensor.nbytes > device.max_allocation:
            remedy = split if tensor.role is Role.CONSTANT else smaller
            raise DeviceError(
                f"Tensor {tensor.name!r} needs {tensor.nbytes:,} bytes, and {device} allocates at "
                f"most {device.max_allocation:,} at once. {remedy}"
            )
    if (needed := device_bytes(artifact, arena)) > device.memory_bytes:
        raise DeviceError(
            f"The model needs {needed:,} bytes, and {device} has {device.memory_bytes:,}. {smaller}"
        )
