"""How much device memory a plan will take, before it is loaded."""

import os

from clmlc.plan import ARENA_ALIGNMENT, Plan
from clmlc.plan.clml import ClmlStep, decode_program
from clmlc.runtime.devices import Device


def arena_is_usable(plan: Plan, device: Device) -> bool:
    return (
        "cl_khr_image2d_from_buffer" in device.extensions
        and 0 < plan.arena_bytes <= device.max_allocation
        and ARENA_ALIGNMENT * 8 % device.base_alignment_bits == 0
        and os.environ.get("CLMLC_ARENA") != "0"
    )


def peak_bytes(plan: Plan, device: Device) -> int:
    """Whether the plan or its fallback runs is known only at load, so this covers both."""
    own = plan.device_bytes(arena_is_usable(plan, device)) + _clml_bytes(plan)
    return max(own, peak_bytes(plan.fallback, device) if plan.fallback else 0)


def _clml_bytes(plan: Plan) -> int:
    """As if the driver's layouts were dense."""
    constants, slots = 0, dict[int, int]()
    for step in plan.steps:
        for tensor in decode_program(step.program)[0] if isinstance(step, ClmlStep) else ():
            if tensor.home == "constant":
                constants += tensor.dense_bytes
            elif tensor.home == "slot":
                slots[tensor.place] = max(slots.get(tensor.place, 0), tensor.dense_bytes)
    return constants + sum(slots.values())
