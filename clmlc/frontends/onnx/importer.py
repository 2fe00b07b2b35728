"""Walks an ONNX graph, and collects every blocker before it gives up."""

from collections import defaultdict
from collections.abc import Mapping

import networkx as nx
import numpy as np
import onnx
from attrs import evolve
from numpy.typing import ArrayLike

from clmlc.errors import ModelError, OptionError, unknown
from clmlc.frontends.onnx.reading import declared_shape, dtype_of, to_array
from clmlc.frontends.onnx.registry import CONVERTERS, OnnxNode
from clmlc.frontends.shapes import Shapes, resolve_shapes
from clmlc.graph import Array, Function, Input, Node, TensorType, constant
from clmlc.graph.interpreter import evaluate
from clmlc.graph.rewriting import adopt
from clmlc.runtime.inputs import conform

_STANDARD_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET = 7


def from_onnx(model: onnx.ModelProto, shapes: Shapes, params: Mapping[str, ArrayLike]) -> Function:
    graph = model.graph
    if not graph.output:
        raise ModelError("This is not a whole ONNX model: it has no outputs. Export it again.")
    importer = _Importer(_standard_opset(model))
    inputs = importer.declare(graph, shapes, params)
    for number, proto in _in_dependency_order(graph):
        importer.convert(proto, proto.name or f"{proto.op_type}_{number}")
    importer.raise_blockers()
    return Function(inputs, {output.name: importer.value(output.name) for output in graph.output})


def _standard_opset(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    opset = max(versions, default=onnx.defs.onnx_opset_version())
    if opset < _OLDEST_OPSET:
        raise ModelError(
            f"The model has opset {opset}, and the oldest supported is {_OLDEST_OPSET}. "
            "Convert it with onnx.version_converter."
        )
    return opset


def _in_dependency_order(graph: onnx.GraphProto) -> list[tuple[int, onnx.NodeProto]]:
    """The nodes that the outputs need. Some exporters write them out of order."""
    producers = {name: n for n, node in enumerate(graph.node) for name in node.output if name}
    end = len(graph.node)
    needs = [*(node.input for node in graph.node), [output.name for output in graph.output]]
    flow: nx.DiGraph[int] = nx.DiGraph()
    flow.add_node(end)
    for user, names in enumerate(needs):
        flow.add_edges_from((producers[name], user) for name in names if name in producers)
    needed = flow.subgraph(nx.ancestors(flow, end)).copy()
    try:
        return [(n, graph.node[n]) for n in nx.lexicographical_topological_sort(needed)]
    except nx.NetworkXUnfeasible:
        cycle = [graph.node[n].name or graph.node[n].op_type for n, *_ in nx.find_cycle(needed)]
        raise ModelError(f"The graph has a cycle through {cycle}. Export it again.") from None


class _Importer:
    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._values: dict[str, Node] = {}
        self._blocked: set[str] = set()
        self._blockers: dict[str, list[str]] = defaultdict(list)
        self._is_static: dict[Node, bool] = {}
        self._evaluated: dict[Node, Array] = {}

    def declare(
        self, graph: onnx.GraphProto, shapes: Shapes, params: Mapping[str, ArrayLike]
    ) -> list[Node]:
        """Defines the initializers and the inputs, and returns those that stay inputs."""
        listed = {value.name: value for value in graph.input}
        arrays = {tensor.name: to_array(tensor) for tensor in graph.initializer}
        for name, given in params.items():
            if name not in listed:
                raise OptionError(unknown("name in params", name, listed))
            declared = {name: declared_shape(listed[name])}
            shape = resolve_shapes(declared, {name: np.shape(given)})[name]
            arrays[name] = conform(name, given, shape, _input_dtype(listed[name])).copy()
        for name, array in arrays.items():
            self._define(name, evolve(constant(array), name=name))
        open_inputs = {name: value for name, value in listed.items() if name not in arrays}
        dtypes = {name: _input_dtype(value) for name, value in open_inputs.items()}
        declared = {name: declared_shape(value) for name, value in open_inputs.items()}
        wanted = {name: shape for name, shape in shapes.items() if name not in params}
        for name, shape in resolve_shapes(declared, wanted).items():
            self._define(name, Node(Input(), (), TensorType(shape, dtypes[name]), name))
        return [self._values[name] for name in open_inputs]

    def value(self, name: str) -> Node:
        if name not in self._values:
            raise ModelError(f"Nothing in the model produces {name!r}. Export it again.")
        return self._values[name]

    def convert(self, proto: onnx.NodeProto, name: str) -> None:
        standard = proto.domain in _STANDARD_DOMAINS
        op_type = proto.op_type if standard else f"{proto.domain}.{proto.op_type}"
        try:
            if op_type not in CONVERTERS:
                raise ModelError("This op is not supported.")
            if self._blocked.isdisjoint(proto.input):
                self._apply(proto, op_type, name)
                return
        except ModelError as error:
            self._blockers[f"{op_type}: {error}"].append(name)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            self._blockers[f"{op_type}: Its inputs or attributes are invalid ({error})."].append(
                name
            )
        self._blocked.update(filter(None, proto.output))

    def raise_blockers(self) -> None:
        if self._blockers:
            lines = [
                f"  {problem} Nodes: {', '.join(map(repr, names))}"
                for problem, names in self._blockers.items()
            ]
            raise ModelError(
                "\n".join(["The model cannot be compiled:", *lines])
                + "\nReplace these nodes, or cut them off with onnx.utils.extract_model."
            )

    def _apply(self, proto: onnx.NodeProto, op_type: str, name: str) -> None:
        inputs = [self.value(source) if source else None for source in proto.input]
        converted = CONVERTERS[op_type](OnnxNode(proto, self._opset, inputs, self._evaluate))
        results = [converted] if isinstance(converted, Node) else converted
        if missing := [output for output in proto.output[len(results) :] if output]:
            raise ModelError(f"Its outputs {missing} are not supported.")
        for output, result in zip(proto.output, results, strict=False):
            if output:
                self._define(output, result, (name,))

    def _define(self, name: str, result: Node, origins: tuple[str, ...] = ()) -> None:
        for node in adopt(result, name, origins, self._is_static.__contains__):
            depends = isinstance(node.op, Input) or not all(map(self._is_static.get, node.args))
            self._is_static[node] = not depends or node.type.size == 0
        self._values[name] = result

    def _evaluate(self, node: Node) -> Array | None:
        if node.type.size == 0:
            return np.zeros(node.shape, node.dtype)
        if not self._is_static.get(node):
            return None
        if node not in self._evaluated:
            (self._evaluated[node],) = evaluate([node], self._evaluated)
        return self._evaluated[node]


def _input_dtype(value: onnx.ValueInfoProto) -> str:
    if not value.type.HasField("tensor_type"):
        raise ModelError(f"Input {value.name!r} is not a tensor. Export it as one.")
    return dtype_of(value.type.tensor_type.elem_type)
