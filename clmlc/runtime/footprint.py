"""How much device memory a module will take, before it is loaded."""

from clmlc.plan import Artifact
from clmlc.plan.clml import ClmlStep, decode_program
from clmlc.runtime.device import Device
from clmlc.runtime.quirks import why_no_arena


def arena_is_usable(artifact: Artifact, device: Device) -> bool:
    """Whether to try one. The driver may yet refuse it."""
    has_images = any(tensor.is_image and tensor.is_temporary for tensor in artifact.tensors)
    if why_no_arena(device, has_images) or not 0 < artifact.arena_bytes <= device.max_allocation:
        return False
    # Padding can make the arena the larger of the two.
    return device_bytes(artifact, True) <= max(device.memory_bytes, device_bytes(artifact, False))


def device_bytes(artifact: Artifact, on_arena: bool) -> int:
    return artifact.device_bytes(on_arena) + _clml_bytes(artifact)


def peak_bytes(artifact: Artifact, device: Device) -> int:
    """Whether the artifact or its fallback runs is known only at load, so this covers both."""
    own = device_bytes(artifact, arena_is_usable(artifact, device))
    return max(own, peak_bytes(fallback, device) if (fallback := artifact.fallback) else 0)


def _clml_bytes(artifact: Artifact) -> int:
    """As if the driver's layouts were dense."""
    constants, slots = 0, dict[int, int]()
    for step in (step for plan in artifact.entries.values() for step in plan.steps):
        for tensor in decode_program(step.program)[0] if isinstance(step, ClmlStep) else ():
            if tensor.home == "constant":
                constants += tensor.dense_bytes
            elif tensor.home == "slot":
                slots[tensor.place] = max(slots.get(tensor.place, 0), tensor.dense_bytes)
    return constants + sum(slots.values())
