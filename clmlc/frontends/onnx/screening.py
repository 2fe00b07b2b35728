"""Refuses a damaged or oversized model before any of it is converted."""

import itertools
from collections.abc import Iterable, Iterator

import onnx

from clmlc.errors import ModelError
from clmlc.frontends.onnx import structure
from clmlc.graph.verifier import check_node_count

DEEPEST_NESTING = 32


def screen(model: onnx.ModelProto) -> None:
    check_node_count(len(model.graph.node))
    # Without its opsets, which a file stores last, the meaning of many ops is unknown.
    for part, found in (("outputs", model.graph.output), ("opset", model.opset_import)):
        if not found:
            raise ModelError(f"This is not a whole ONNX model: it has no {part}. Export it again.")
    for name in itertools.chain(_names(model.graph), *map(_names, model.functions)):
        # Protobuf gives bytes for a string that it cannot decode.
        if not isinstance(name, str):
            raise ModelError(f"The name {name!r} is not UTF-8, so it is damaged. Export it again.")
    check_node_count(_nodes_once_inlined(model))


def _names(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[object]:
    if isinstance(body, onnx.GraphProto):
        yield from (value.name for value in (*body.input, *body.output))
        yield from (tensor.name for tensor in body.initializer)
        yield from (tensor.values.name for tensor in body.sparse_initializer)
    for node in body.node:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        for graph in structure.subgraphs(node):
            yield from _names(graph)


def _nodes_once_inlined(model: onnx.ModelProto) -> int:
    functions = {(structure.domain_of(f), f.name, f.overload): f for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        # The importer refuses deep nesting and recursion itself.
        return sum(size_of(node, depth + 1) for node in nodes) if depth <= DEEPEST_NESTING else 0

    def size_of(node: onnx.NodeProto, depth: int) -> int:
        key = (structure.domain_of(node), node.op_type, node.overload)
        if key not in functions:
            return 1 + sum(count(graph.node, depth) for graph in structure.subgraphs(node))
        if key not in sizes:
            sizes[key] = 0
            sizes[key] = count(functions[key].node, depth)
        return sizes[key]

    return count(model.graph.node, 0)
