"""What a decoder's step costs as its cache gets more room: as state, and through the host.

python -m benchmarks.state [TARGET]
"""

import functools
import sys

import numpy as np

import clmlc
from clmlc import ir
from clmlc.graph import Function, Node, elementwise
from clmlc.ops import movement
from clmlc.ops.cast_and_select import where
from clmlc.ops.matmul import matmul
from clmlc.ops.scatter import scatter_nd
from clmlc.runtime.timing import time_calls

LAYERS, HEADS, FEATURES, POSITION = 4, 8, 64, 100
CAPACITIES = (256, 4096, 32768)


def decoder(capacity: int) -> Function:
    """Spelt as an exporter would: a scatter into each cache, and a mask from the position."""
    random, width = np.random.default_rng(0), HEADS * FEATURES
    first, position = ir.var("x", (1, width)), ir.var("position", (1, 1), "int64")
    is_ahead = elementwise("greater", ir.const(np.arange(capacity), "int64"), position)
    x, caches, updates = first, [], {}

    def projected() -> Node:
        weight = ir.const(random.standard_normal((width, width)) / width**0.5)
        return movement.reshape(ir.nn.dense(x, weight), (HEADS, 1, FEATURES))

    def cached(name: str) -> Node:
        caches.append(ir.var(name, (HEADS, capacity, FEATURES)))
        cache, row = (movement.move_axis(each, 1, 0) for each in (caches[-1], projected()))
        updates[f"{name}_next"] = movement.move_axis(scatter_nd(cache, position, row), 0, 1)
        return updates[f"{name}_next"]

    for layer in range(LAYERS):
        scores = matmul(projected(), movement.swap_last_axes(cached(f"keys{layer}")))
        weights = ir.nn.softmax(where(is_ahead, -np.inf, scores * FEATURES**-0.5), -1)
        x = x + movement.reshape(matmul(weights, cached(f"values{layer}")), x.shape)
    return Function([first, position, *caches], {"y": x, **updates})


def main() -> None:
    target = sys.argv[1] if sys.argv[1:] else "opencl"
    print(f"On {clmlc.workspace().device}, for {target!r}, in ms from host to host\n")
    print("| Rows of room | Caches | As state | Of that, the writes | Through the host |")
    print("|---|---|---|---|---|")
    for capacity in CAPACITIES:
        function = decoder(capacity)
        caches = {cache.name: np.zeros(cache.shape, np.float32) for cache in function.params[2:]}
        inputs = {"x": np.ones((1, HEADS * FEATURES), np.float32), "position": [[POSITION]]}
        kept = clmlc.compile(function, target, state={name: f"{name}_next" for name in caches})
        passed = clmlc.compile(function, target)
        np.testing.assert_allclose(kept.run(inputs)["y"], passed.run(inputs | caches)["y"], 0, 1e-4)
        writes = min(
            sum(row.milliseconds for row in kept.profile(inputs) if "overwrite" in row.ops)
            for _ in range(3)
        )
        # `benchmark` would put the state back between runs, and so empty the device's caches.
        as_state = time_calls(functools.partial(kept.run, inputs)).median_ms
        megabytes = sum(cache.nbytes for cache in caches.values()) / 1e6
        print(
            f"| {capacity:,} | {megabytes:.0f} MB | {as_state:.2f} | {writes:.3f} "
            f"| {passed.benchmark(inputs | caches).median_ms:.1f} |"
        )


if __name__ == "__main__":
    main()
