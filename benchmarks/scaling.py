"""How compile time and memory grow from 1,000 nodes to 10,000. It needs no device.

python -m benchmarks.scaling
"""

import functools
import multiprocessing
import resource
import sys
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

from clmlc.compiler.compile import compile

_SHAPE = (1, 8, 6, 6)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def add(self, op: str, *inputs: str, **attributes: int) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def layer(self, x: str) -> str:
        name = f"w{len(self._weights)}"
        weight = np.random.default_rng(len(self._weights)).uniform(-0.6, 0.6, (8, 8, 1, 1))
        self._weights.append(numpy_helper.from_array(weight.astype(np.float32), name))
        return self.add("Tanh", self.add("Conv", x, name))

    def model(self, *outputs: str) -> onnx.ModelProto:
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, _SHAPE)
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "scaling", [x], results, self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def deep(nodes: int) -> onnx.ModelProto:
    """Residual layers, one after another."""
    g, x = Graph(), "x"
    while len(g.nodes) < nodes:
        x = g.add("Add", g.layer(x), x)
    return g.model(x)


def elementwise(nodes: int) -> onnx.ModelProto:
    """One chain with no layer to end a kernel."""
    g, x = Graph(), "x"
    while len(g.nodes) < nodes:
        x = g.add("Add", g.add("Sin", x), "x")
    return g.model(x)


def wide(nodes: int) -> onnx.ModelProto:
    """Branches from one tensor, joined by one concatenation."""
    g = Graph()
    return g.model(g.add("Concat", *(g.layer("x") for _ in range(nodes // 2)), axis=0))


def summed(nodes: int) -> onnx.ModelProto:
    """Branches from one tensor, added up in turn."""
    g = Graph()
    stem = g.layer("x")
    branches = [g.layer(stem) for _ in range(nodes // 3)]
    return g.model(functools.reduce(functools.partial(g.add, "Add"), branches))


def outputs(nodes: int) -> onnx.ModelProto:
    """Branches that are all outputs."""
    g = Graph()
    return g.model(*(g.layer("x") for _ in range(nodes // 2)))


def skips(nodes: int) -> onnx.ModelProto:
    """A U-Net: every tensor of the first half stays live until the second half reads it."""
    g, kept = Graph(), ["x"]
    while len(kept) < nodes // 5:
        kept.append(g.layer(kept[-1]))
    x = kept[-1]
    for skip in reversed(kept):
        x = g.add("Add", g.layer(x), skip)
    return g.model(x)


SHAPES = {shape.__name__: shape for shape in (deep, elementwise, skips, wide, summed, outputs)}


def measure(name: str, nodes: int) -> tuple[float, float]:
    """The processor's seconds, and the megabytes by which the process's peak grows."""
    model = SHAPES[name](nodes)
    compile(SHAPES[name](10))
    start, before = time.process_time(), _peak_megabytes()
    compile(model, precision="float16")
    return time.process_time() - start, _peak_megabytes() - before


def _peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


if __name__ == "__main__":
    print("| graph | 1,000 nodes, s | 10,000, s | ratio | 1,000 nodes, MB | 10,000, MB |")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in sys.argv[1:] or SHAPES:
            (short, small), (long, large) = (pool.apply(measure, (name, n)) for n in (1000, 10000))
            cells = f"{short:.1f} | {long:.1f} | {long / short:.1f} | {small:.0f} | {large:.0f}"
            print(f"| {name} | {cells} |", flush=True)
