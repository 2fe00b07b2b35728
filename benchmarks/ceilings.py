"""The most arithmetic and memory traffic that the device does through OpenCL."""

import pyopencl as cl
import torch
from torch.utils.flop_counter import FlopCounterMode

import clmlc
from benchmarks.names import SELFIE
from benchmarks.networks import inputs_of, torch_network

_CHAINS, _TURNS = 16, 1024
_SOURCE = f"""
__kernel void copy(__global const float4 *from, __global float4 *to) {{
  to[get_global_id(0)] = from[get_global_id(0)];
}}
__kernel void multiply_add(__global const float4 *from, __global float4 *to) {{
  const float4 seed = from[get_global_id(0)];
  float16 x = (float16)(seed, seed + 1, seed + 2, seed + 3);
  #pragma unroll 16
  for (int turn = 0; turn < {_TURNS}; turn++) x = x * seed.x + seed.y;
  to[get_global_id(0)] = x.lo.lo + x.lo.hi + x.hi.lo + x.hi.hi;
}}
"""


def measure_ceilings() -> dict[str, float]:
    workspace = clmlc.workspace()
    items = 1 << (20 if workspace.device.kind == "cpu" else 25)
    buffers = [cl.Buffer(workspace.context, cl.mem_flags.READ_WRITE, items * 16) for _ in range(2)]

    def seconds(name: str) -> float:
        kernel = cl.Kernel(workspace.programs.get(_SOURCE), name)
        with workspace.timer():
            cl.enqueue_fill_buffer(workspace.queue, buffers[0], b"\0\0\0\x3f", 0, items * 16)
            events = [kernel(workspace.queue, (items,), (256,), *buffers) for _ in range(5)]
        return min(event.profile.end - event.profile.start for event in events) / 1e9

    return {
        "flops": items * _CHAINS * _TURNS * 2 / seconds("multiply_add"),
        "bytes_per_second": items * 32 / seconds("copy"),
    }


def work_of(name: str) -> dict[str, int] | None:
    """The arithmetic of direct convolutions and products, and the bytes of weights and inputs."""
    if name == SELFIE:
        return None
    network, arrays = torch_network(name), inputs_of(name).values()
    # The counter does not see inside fused attention.
    plain = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with plain, FlopCounterMode(display=False) as counter:
        network(*map(torch.from_numpy, arrays))
    tables = [m.weight for m in network.modules() if isinstance(m, torch.nn.Embedding)]
    weights = sum(p.nbytes for p in network.parameters()) - sum(t.nbytes for t in tables)
    return {"flops": counter.get_total_flops(), "bytes": weights + sum(a.nbytes for a in arrays)}
