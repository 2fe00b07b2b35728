"""Seeded stacks of dense layers in each format, of any size."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

ROWS = 4


class Stack(NamedTuple):
    """Each layer is `x + tanh(x @ weight.T + bias)`."""

    width: int
    depth: int
    dtype: str

    @property
    def nbytes(self) -> int:
        return self.depth * self.width**2 * np.dtype(self.dtype).itemsize

    def layers(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(0)
        for _ in range(self.depth):
            weight = rng.random((self.width, self.width), np.float32)
            weight -= 0.5
            weight *= 2 / math.sqrt(self.width)
            yield (
                weight.astype(self.dtype, copy=False),
                rng.normal(0, 0.1, self.width).astype(self.dtype),
            )

    def input(self) -> np.ndarray:
        return np.random.default_rng(1).normal(size=(ROWS, self.width)).astype(self.dtype)

    def answer(self) -> np.ndarray:
        x = self.input().astype(np.float32)
        for weight, bias in self.layers():
            x = x + np.tanh(x @ weight.astype(np.float32, copy=False).T + bias)
        return x


def write_onnx(stack: Stack, path: Path, is_external: bool = True) -> None:
    nodes, tensors, x = [], [], "x"
    with (path.with_suffix(".data") if is_external else path).open("wb") as stream:
        for n, (weight, bias) in enumerate(stack.layers()):
            tensor = numpy_helper.from_array(weight, f"w{n}")
            if is_external:
                location = path.with_suffix(".data").name
                onnx.external_data_helper.set_external_data(
                    tensor, location, stream.tell(), weight.nbytes
                )
                stream.write(tensor.raw_data)
                tensor.ClearField("raw_data")
                tensors.append(onnx.TensorProto.FromString(tensor.SerializeToString()))
            else:
                # Protobuf merges messages that follow each other.
                part = onnx.ModelProto(ir_version=10, graph=onnx.GraphProto(initializer=[tensor]))
                stream.write(part.SerializeToString())
            tensors.append(numpy_helper.from_array(bias, f"b{n}"))
            nodes += [
                helper.make_node("Gemm", [x, f"w{n}", f"b{n}"], [f"sum{n}"], transB=1),
                helper.make_node("Tanh", [f"sum{n}"], [f"step{n}"]),
                helper.make_node("Add", [x, f"step{n}"], [x := f"x{n}"]),
            ]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(stack.dtype))
    ends = ([helper.make_tensor_value_info(name, kind, (ROWS, stack.width))] for name in ("x", x))
    graph = helper.make_graph(nodes, "stack", *ends, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    with path.open("ab") as stream:
        stream.write(model.SerializeToString())


def write_tflite(stack: Stack, path: Path) -> None:
    """With the weights after the flatbuffer, as the converter writes a large model."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    graph, buffers = schema.SubGraphT(tensors=[], operators=[]), [schema.BufferT()]
    codes = [getattr(schema.BuiltinOperator, name) for name in ("FULLY_CONNECTED", "TANH", "ADD")]

    def tensor(shape: tuple[int, ...], buffer: int = 0) -> int:
        name = f"t{len(graph.tensors)}"
        graph.tensors.append(schema.TensorT(list(shape), buffer=buffer, name=name))
        return len(graph.tensors) - 1

    def apply(code: int, *inputs: int) -> int:
        graph.operators.append(schema.OperatorT(code, inputs, [tensor((ROWS, stack.width))]))
        return len(graph.tensors) - 1

    with path.open("wb") as stream:

        def stored(array: np.ndarray) -> int:
            buffers.append(schema.BufferT(offset=stream.tell(), size=stream.write(array.data)))
            return tensor(array.shape, len(buffers) - 1)

        stream.seek(4096 * (1 + stack.depth))
        graph.inputs = [x := tensor((ROWS, stack.width))]
        for weight, bias in stack.layers():
            x = apply(2, x, apply(1, apply(0, x, stored(weight), stored(bias))))
        graph.outputs = [x]
        operators = [schema.OperatorCodeT(code, builtinCode=code) for code in codes]
        builder = flatbuffers.Builder()
        builder.Finish(schema.ModelT(3, operators, [graph], buffers=buffers).Pack(builder), b"TFL3")
        stream.seek(0)
        stream.write(builder.Output())


def torch_module(stack: Stack) -> tuple[Any, tuple[Any]]:
    """With its example inputs."""
    import torch

    class Layer(torch.nn.Module):
        def __init__(self, *arrays: np.ndarray) -> None:
            super().__init__()
            self.weight, self.bias = (torch.nn.Parameter(torch.from_numpy(a)) for a in arrays)

        def forward(self, x: Any) -> Any:
            return x + torch.nn.functional.linear(x, self.weight, self.bias).tanh()

    module = torch.nn.Sequential(*(Layer(*arrays) for arrays in stack.layers()))
    return module.eval(), (torch.from_numpy(stack.input()),)


def write_pt2(stack: Stack, path: Path) -> None:
    import torch

    torch.export.save(torch.export.export(*torch_module(stack)), path)


class Source(NamedTuple):
    dtype: str
    suffix: str
    write: Callable[[Stack, Path], None] | None
    """None for a module in memory."""
    needs: str = "onnx"


SOURCES = {
    "onnx": Source("float32", ".onnx", write_onnx),
    "onnx-half": Source("float16", ".onnx", write_onnx),
    "onnx-inside": Source("float32", ".onnx", lambda stack, path: write_onnx(stack, path, False)),
    "tflite": Source("float32", ".tflite", write_tflite, "ai_edge_litert"),
    "pt2": Source("float32", ".pt2", write_pt2, "torch"),
    "module-half": Source("float16", "", None, "torch"),
}
