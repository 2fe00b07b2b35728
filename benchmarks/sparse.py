"""Sparse against dense kernels, on 1x1 convolutions with randomly pruned weights.

python -m benchmarks.sparse
"""

import statistics

import numpy as np

import clmlc
from clmlc import ir
from clmlc.runtime.inputs import seeded_inputs
from clmlc.testing import assert_close

ZEROS = (0.5, 0.7, 0.8, 0.9, 0.95)
LAYERS = ((1, 256, 28), (1, 1024, 14), (16, 256, 28), (16, 1024, 14))


def microseconds(function: ir.Function, sparse: bool) -> tuple[float, np.ndarray]:
    """The device time of the convolution's own steps, and the result."""
    module = clmlc.compile(function, "opencl", sparse=sparse)
    inputs = seeded_inputs(module.inputs)
    profiles = [module.profile(inputs) for _ in range(9)]
    times = [sum(row.milliseconds for row in p if "layer" in row.nodes) for p in profiles]
    return statistics.median(times) * 1e3, module.run(inputs)["output"]


def compare(batch: int, channels: int, side: int, zeros: float) -> tuple[float, float]:
    random = np.random.default_rng(0)
    shape = (channels, channels, 1, 1)
    weight = random.standard_normal(shape) * (random.random(shape) >= zeros)
    x = ir.var("x", (batch, channels, side, side))
    y = ir.named(ir.nn.conv2d(ir.nn.max_pool2d(x), ir.const(weight)), "layer")
    function = ir.Function([x], ir.nn.max_pool2d(ir.nn.relu(y), 2, 2))
    (dense, expected), (sparse, result) = (microseconds(function, s) for s in (False, True))
    assert_close(result, expected)
    return dense, sparse


if __name__ == "__main__":
    print(f"Device: {clmlc.workspace().device}. Speed-up of sparse over dense, by share of zeros.")
    print(f"| Input | Dense, us | {' | '.join(f'{zeros:.0%}' for zeros in ZEROS)} |")
    for batch, channels, side in LAYERS:
        times = [compare(batch, channels, side, zeros) for zeros in ZEROS]
        ratios = " | ".join(f"{dense / sparse:.2f}" for dense, sparse in times)
        print(f"| {batch}x{channels}x{side}x{side} | {times[0][0]:.0f} | {ratios} |", flush=True)
