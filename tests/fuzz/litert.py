"""Writes cases as TFLite files, and runs their nodes in LiteRT.

A TFLite node also names its table of `options`, and gives the `types` of its operands and results.
"""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.support.tflite_builder import Model, options

# Those that `verify` compares with.
_KERNELS = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


def run_node(node, values):
    m = Model(None)
    _write(m, [node], values, node["outputs"])
    interpreter = Interpreter(model_content=m.content(), experimental_op_resolver_type=_KERNELS)
    interpreter.allocate_tensors()
    for entry in interpreter.get_input_details():
        interpreter.set_tensor(entry["index"], values[entry["name"]])
    interpreter.invoke()
    return {e["name"]: interpreter.get_tensor(e["index"]) for e in interpreter.get_output_details()}


def content_of(case, arrays):
    """Around the case's subgraph lie decoys, with its names and other results."""
    m, keys, own = Model(None), case["settings"]["signatures"], case["settings"]["subgraph"]
    for index, key in enumerate(keys):
        m.graph = m.new_graph() if index else m.graph
        _write(m, case["nodes"], arrays, case["outputs"])
        if index != own:
            m.graph.operators.pop()
        if key:
            m.sign(key, index)
        for tensor in (m.graph.tensors[n] for n in m.graph.inputs if case["settings"]["open"]):
            tensor.shapeSignature, tensor.shape = [-1] * len(tensor.shape), [1] * len(tensor.shape)
    return m.content()


def _write(m, nodes, arrays, outputs):
    numbers = {"": -1}
    for node in nodes:
        for name in (name for name in node["inputs"] if name not in numbers):
            type = node["types"][name]
            fields = {"name": name, "dtype": type["dtype"], "grid": type["grid"]}
            if not type["constant"]:
                numbers[name] = m.input(value=arrays[name], **fields)
            elif blocks := type.get("blocks"):
                parameters = (part and np.array(*part) for part in blocks[1:])
                numbers[name] = m.in_blocks(
                    arrays[name], type["dtype"], blocks[0], *parameters, name=name
                )
            else:
                numbers[name] = m.const(arrays[name], **fields)
        for name in node["outputs"]:
            type = node["types"][name]
            numbers[name] = m.tensor(name=name, dtype=type["dtype"], grid=type["grid"])
        m.operator(
            node["op"],
            [numbers[name] for name in node["inputs"]],
            [numbers[name] for name in node["outputs"]],
            options(node["options"], **node["attributes"]) if node["options"] else None,
        )
    m.graph.outputs = [numbers[name] for name in outputs]
