"""Rewrites 8-bit ONNX products so that onnxruntime computes them exactly.

On x86 CPUs without VNNI it adds pairs of uint8 x int8 products in 16 bits, which saturates. Moving
the weights and their zero point by 128, into the activations' type, changes no result.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from clmlc.frontends.onnx.structure import subgraphs

# Where the activations, their zero point, the weights and theirs stand among a node's inputs.
_OPERANDS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), ((0, 2, 1, 3),)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), ((0, 2, 3, 5),)),
    "MatMulIntegerToFloat": ((0, 4, 1, 5),),
    "QAttention": ((0, 6, 1, 7),),
    "DynamicQuantizeMatMul": ((0, 0, 1, 3),),
    "DynamicQuantizeLSTM": ((0, 0, 1, 9), (0, 0, 2, 11)),
}


def _has_integer_products(graph: GraphProto) -> bool:
    return any(
        node.op_type in _OPERANDS or any(map(_has_integer_products, subgraphs(node)))
        for node in graph.node
    )


def with_like_signs(model: ModelProto) -> ModelProto:
    if not _has_integer_products(model.graph):
        return model
    typed = onnx.shape_inference.infer_shapes(model)
    for graph, position, types in typed_nodes(typed.graph, {}):
        for places in _OPERANDS.get((node := graph.node[position]).op_type, ()):
            for added in reversed(_shift_weights(node, places, types)):
                graph.node.insert(position, added)
    return typed


def types_in(graph: GraphProto) -> dict[str, int]:
    declared = (*graph.output, *graph.input, *graph.value_info)
    return {
        **{value.name: value.type.tensor_type.elem_type for value in declared},
        **{tensor.name: tensor.data_type for tensor in graph.initializer},
    }


def typed_nodes(
    graph: GraphProto, outer_types: Mapping[str, int]
) -> Iterator[tuple[GraphProto, int, Mapping[str, int]]]:
    """Each node's graph, its place, and the types it sees. Last first, so that others may join."""
    types = {**outer_types, **types_in(graph)}
    for position in reversed(range(len(graph.node))):
        for subgraph in subgraphs(graph.node[position]):
            yield from typed_nodes(subgraph, types)
        yield graph, position, types


def _shift_weights(
    node: NodeProto, places: tuple[int, ...], types: Mapping[str, int]
) -> list[NodeProto]:
    """Points `node` at shifted weights, and returns the nodes that make them."""
    x, x_zero, w, w_zero = (node.input[p] if p < len(node.input) else "" for p in places)
    # Shape inference cannot type the results of onnxruntime's own ops, but zero points tell.
    wanted, present = types.get(x) or types.get(x_zero), types.get(w) or types.get(w_zero)
    if node.op_type.startswith("DynamicQuantize"):
        wanted = TensorProto.UINT8
    if {wanted, present} != {TensorProto.UINT8, TensorProto.INT8}:
        return []
    offset = f"{node.output[0]}/clmlc_offset{places[2]}"
    amount = np.array(128 if wanted == TensorProto.UINT8 else -128, np.int32)
    added = [helper.make_node("Constant", [], [offset], value=numpy_helper.from_array(amount))]
    node.input.extend([""] * (places[-1] + 1 - len(node.input)))
    for place in places[2:]:
        shifted, total = f"{offset}/{place}", offset
        if node.input[place]:
            wide, total = f"{shifted}/wide", f"{shifted}/sum"
            added.append(
                helper.make_node("Cast", [node.input[place]], [wide], to=TensorProto.INT32)
            )
            added.append(helper.make_node("Add", [wide, offset], [total]))
        added.append(helper.make_node("Cast", [total], [shifted], to=wanted))
        node.input[place] = shifted
    return added
