"""Builds small ONNX models and compares clmlc with onnxruntime on them."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import clmlc
from clmlc import ir
from clmlc.debug.verification.signedness import with_like_signs
from clmlc.frontends import import_model
from tests.support.comparing import TIGHT, assert_same
from tests.support.targets import TEXTURES


class Model:
    """`m.Conv(x, m.weight(...), pads=[...])` adds a node and returns its output's name."""

    def __init__(self, opset=17, seed=0):
        self.opset, self.moved = opset, 0
        self.rng = np.random.default_rng(seed)
        self.nodes, self.initializers, self.feeds = [], [], {}

    def input(self, *shape, low=-1, high=1, value=None):
        name = f"x{len(self.feeds)}"
        drawn = self.rng.uniform(low, high, shape).astype(np.float32)
        self.feeds[name] = drawn if value is None else np.asarray(value)
        return name

    def const(self, value, dtype=None):
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weight(self, *shape, low=-1, high=1):
        return self.const(self.rng.uniform(low, high, shape), np.float32)

    def ints(self, *values):
        return self.const(values, np.int64)

    def conv(self, x, inputs, outputs, size=3, **attributes):
        """A convolution with a bias that keeps the height and width."""
        attributes.setdefault("pads", [size // 2] * 4)
        bound = (3 / (inputs * size * size)) ** 0.5
        weight = self.weight(outputs, inputs, size, size, low=-bound, high=bound)
        return self.Conv(x, weight, self.weight(outputs), **attributes)

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, name=None, **attributes):
            name = name or f"{op_type.lower()}{len(self.nodes) + self.moved}"
            names = [f"{name}_{n}" for n in range(outputs)]
            self.nodes.append(helper.make_node(op_type, inputs, names, name, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def branch(self, make):
        """A subgraph with no inputs, of the nodes that `make()` adds."""
        first = len(self.nodes)
        result = helper.make_empty_tensor_value_info(self.Identity(make()))
        inner, self.nodes = self.nodes[first:], self.nodes[:first]
        self.moved += len(inner)
        return helper.make_graph(inner, "branch", [], [result])

    def proto(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in self.feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, results, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def check(self, *outputs, target=TEXTURES, tolerance=None, **options):
        """Compares the kernels, and the NumPy interpreter, with onnxruntime."""
        model = self.proto(*outputs)
        expected = onnxruntime_outputs(model, self.feeds)
        module = clmlc.compile(model, target, **options)
        assert_same(module.run(self.feeds), expected, tolerance or TIGHT[module.precision])
        interpreted = ir.interpret(import_model(model), self.feeds)
        assert_same(interpreted, expected, tolerance or TIGHT["float32"])
        return module


def onnxruntime_outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        with_like_signs(model).SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))
