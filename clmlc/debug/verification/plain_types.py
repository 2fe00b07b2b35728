"""Rewrites an ONNX model with bfloat16 or 4-bit tensors so that onnxruntime can run it.

It has casts for these types but few other kernels, and takes and gives no NumPy arrays of them.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
import onnx.inliner
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

from clmlc.debug.verification.signedness import typed_nodes, types_in
from clmlc.frontends.onnx.external import parts_of
from clmlc.frontends.onnx.stand_ins import STAND_INS
from clmlc.frontends.onnx.structure import subgraphs

_PLAIN = {
    number: helper.np_dtype_to_tensor_dtype(np.dtype(STAND_INS[name.lower()]))
    for name, number in TensorProto.DataType.items()
    if name.lower() in STAND_INS
}
"""By element type. ONNX calls float64 DOUBLE, so that one stays."""
_LEFT_ALONE = ("BitCast", "Optional", "Sequence", "SplitToSequence")


def with_plain_types(model: ModelProto) -> ModelProto:
    """Inputs and outputs keep their places, but not their names."""
    if _PLAIN.keys().isdisjoint(_types_named(model)):
        return model
    typed = onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(model))
    graph = typed.graph
    for place in typed_nodes(graph, {}):
        _widen(*place)
    weights, types = {tensor.name for tensor in graph.initializer}, types_in(graph)
    for value in graph.input:
        if (own := types[value.name]) in _PLAIN and value.name not in weights:
            name, value.name = value.name, f"{value.name}/clmlc_input"
            value.type.tensor_type.elem_type = _PLAIN[own]
            graph.node.insert(0, _cast(value.name, name, own))
    for value in graph.output:
        if (own := types[value.name]) in _PLAIN:
            name, value.name = value.name, f"{value.name}/clmlc_output"
            value.type.tensor_type.elem_type = _PLAIN[own]
            graph.node.append(_cast(name, value.name, _PLAIN[own]))
    return typed


def _types_named(model: ModelProto) -> Iterator[int]:
    yield from (value.type.tensor_type.elem_type for value in model.graph.input)
    for part in parts_of(model):
        if isinstance(part, TensorProto):
            yield part.data_type
        elif isinstance(part, AttributeProto) and part.name in ("to", "dtype", "output_dtype"):
            yield part.i


def _widen(graph: GraphProto, position: int, types: Mapping[str, int]) -> None:
    """An op on bfloat16 computes in float32 and rounds its result, as such kernels do."""
    node = graph.node[position]
    read, given = (
        [place for place, name in enumerate(names) if types.get(name) == TensorProto.BFLOAT16]
        for names in (node.input, node.output)
    )
    if not read or subgraphs(node) or node.op_type.startswith(_LEFT_ALONE):
        return
    stem = f"{next(filter(None, node.output))}/clmlc_wide"
    for place in given:
        name, node.output[place] = node.output[place], f"{stem}_result{place}"
        graph.node.insert(position + 1, _cast(node.output[place], name, TensorProto.BFLOAT16))
    for place in read:
        name, node.input[place] = node.input[place], f"{stem}_operand{place}"
        graph.node.insert(position, _cast(name, node.input[place], TensorProto.FLOAT))


def _cast(source: str, result: str, to: int) -> NodeProto:
    return helper.make_node("Cast", [source], [result], to=to)
