"""Repeats a layer's steps so that each turn meets the device as it would inside a network."""

from collections.abc import Collection

from attrs import evolve

from clmlc.plan import KernelStep, Launch, Plan, Role, Step, Tensor
from clmlc.plan.blobs import Blob
from clmlc.runtime.timeline import probe_step

LEADING_STEPS = 2
_DELAY_TURNS = 60_000
_FILL_SOURCE = """
__kernel void fill(__global int4 *result) { result[get_global_id(0)] = (int4)(0); }
"""


def repeated(plan: Plan, times: int, weights: Collection[int], cache_bytes: int) -> Plan:
    """All steps but the last, so many times. The plan's memory is not planned yet.

    The first step empties the cache, and each turn has its own copy of the `weights`, so these
    come from memory. The second is slow, so that the others queue behind it: NVIDIA's events make
    a launch that finds the device idle look 4 µs longer.
    """
    first, vectors = len(plan.tensors), 2 * cache_bytes // 16
    turns = Blob.of(_DELAY_TURNS.to_bytes(4, "little"))
    tensors = [
        *plan.tensors,
        Tensor("filler", Role.SCRATCH, (4 * vectors,), "int32", "int32", 4 * vectors),
        Tensor("turns", Role.CONSTANT, (1,), "int32", "int32", 1, data=turns),
        Tensor("delay", Role.SCRATCH, (1,), "int32", "int32", 1),
    ]
    fill = Launch("fill", _FILL_SOURCE, (first,), (vectors,), (64,))
    steps: list[Step] = [
        KernelStep("fill", "opencl", (), (), (), (first,), "probe", (fill,)),
        probe_step("delay", first + 1),
        *plan.steps[:-1],
    ]
    for turn in range(1, times):
        copies = {index: len(tensors) + number for number, index in enumerate(weights)}
        tensors += [evolve(plan.tensors[index], slot=turn) for index in weights]
        steps += [_reading(step, copies) for step in plan.steps[:-1]]
    return evolve(plan, tensors=tuple(tensors), steps=(*steps, plan.steps[-1]))


def _reading(step: Step, copies: dict[int, int]) -> Step:
    def moved(indices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(copies.get(index, index) for index in indices)

    assert isinstance(step, KernelStep)
    launches = tuple(evolve(launch, arguments=moved(launch.arguments)) for launch in step.launches)
    return evolve(step, reads=moved(step.reads), launches=launches)
