"""Reads tensors in the middle of a run, on any runtime.

The plan keeps its kernels, their arguments and order, and every tensor's place in memory. A tap is
one more launch between two steps, which only copies a tensor to a further output.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from attrs import evolve, frozen

from clmlc.compiler.explicit_state import run_explicitly
from clmlc.graph import Array
from clmlc.plan import ITEM_SIZES, KernelStep, Launch, Plan, Role, Step, Tensor
from clmlc.plan.status import free_name, never_failing
from clmlc.runtime.device import DeviceRequest
from clmlc.runtime.module import Module

_MOST_BYTES_A_RUN = 1 << 28
_LARGEST_GROUP = 64
_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2"}
_BUFFER_TAP = """
__kernel void tap(__global const {word} *source, __global {word} *copy) {{
  copy[get_global_id(0)] = source[get_global_id(0)];
}}
"""
_IMAGE_TAP = """
__constant sampler_t plain = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;
__kernel void tap(__read_only image2d_t source, __global float4 *copy) {
  int x = get_global_id(0), y = get_global_id(1);
  copy[y * get_global_size(0) + x] = read_imagef(source, plain, (int2)(x, y));
}
"""


@frozen
class Tap:
    step: int
    """The step after which to read."""
    tensor: int


def read_taps(
    plan: Plan, taps: Sequence[Tap], inputs: Mapping[str, Array], device: DeviceRequest
) -> Iterator[Array]:
    """The stored elements for each tap. Many large tensors take several runs."""
    batches: list[list[Tap]] = []
    room = 0
    for tap in taps:
        size = _copy_of(plan.tensors[tap.tensor], "").nbytes
        if size > room or not batches:
            batches.append([])
            room = _MOST_BYTES_A_RUN
        batches[-1].append(tap)
        room -= size
    for batch in batches:
        tapped = _with_taps(never_failing(plan), batch)
        outputs = run_explicitly(Module(tapped, device), inputs, {})
        yield from list(outputs.values())[-len(batch) :]


def _with_taps(plan: Plan, taps: Sequence[Tap]) -> Plan:
    tensors = list(plan.tensors)
    after: dict[int, list[Step]] = defaultdict(list)
    prefix = free_name(plan)
    for number, tap in enumerate(taps):
        source, copy = plan.tensors[tap.tensor], len(tensors)
        tensors.append(_copy_of(source, f"{prefix}/{number}"))
        if source.is_image:
            code, grid = _IMAGE_TAP, [source.width, source.height]
        else:
            word = _WORDS[ITEM_SIZES[source.storage]]
            code, grid = _BUFFER_TAP.format(word=word), [source.elements]
        group = max(n for n in range(1, _LARGEST_GROUP + 1) if grid[0] % n == 0)
        launch = Launch("tap", code, (tap.tensor, copy), tuple(grid), (group, 1)[: len(grid)])
        after[tap.step].append(
            KernelStep(f"tap_{number}", "opencl", (), (), (tap.tensor,), (copy,), "tap", (launch,))
        )
    return evolve(
        plan,
        tensors=tuple(tensors),
        outputs=(*plan.outputs, *range(len(plan.tensors), len(tensors))),
        steps=tuple(each for n, step in enumerate(plan.steps) for each in (step, *after[n])),
        notes={},
        fallback=None,
    )


def _copy_of(tensor: Tensor, name: str) -> Tensor:
    dtype = "float32" if tensor.is_image else tensor.storage
    return Tensor(name, Role.OUTPUT, (tensor.elements,), dtype, dtype, tensor.elements)
