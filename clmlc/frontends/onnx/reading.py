"""Reads ONNX files, tensors and types."""

import copy
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from attrs import evolve, frozen
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from clmlc.errors import ModelError
from clmlc.frontends.onnx.external import extent_of, external_tensors, load_tensor
from clmlc.frontends.onnx.skimming import without_weights
from clmlc.frontends.shapes import Declared
from clmlc.frontends.weight_files import lazy_tensor
from clmlc.graph import Array, Node, constant, lazy
from clmlc.graph.interpreter import check_table_size
from clmlc.ops.derived import borrowed


@frozen
class LargeOnnx:
    """A model whose weights are still in its files."""

    proto: onnx.ModelProto
    path: Path


def read_onnx(path: Path) -> onnx.ModelProto | LargeOnnx:
    model = read_structure(path)
    extents = [(tensor, extent_of(tensor, path)) for tensor in external_tensors(model)]
    size = os.path.getsize(path) + sum(extent.nbytes for _, extent in extents)
    if extents and lazy.is_large(size):
        return LargeOnnx(model, path)
    for tensor, extent in extents:
        load_tensor(tensor, extent)
    return model


def read_structure(path: Path) -> onnx.ModelProto:
    """Without the weights that it keeps in other files, or that make its own file large."""
    try:
        if lazy.is_large(os.path.getsize(path)):
            return without_weights(path)
        return onnx.load_model(path, format="protobuf", load_external_data=False)
    except (DecodeError, ValueError) as error:
        raise ModelError(
            f"{path} is not an ONNX model, or it is damaged. Export or download it again."
        ) from error


def to_constant(tensor: onnx.TensorProto, path: Path | None) -> Node:
    """`path` is that of a `LargeOnnx`."""
    if path and external_data_helper.uses_external_data(tensor):
        extent, dtype = extent_of(tensor, path), dtype_of(tensor.data_type)
        with _blaming(tensor.name):
            if content := lazy_tensor(extent, tuple(tensor.dims), dtype):
                return constant(content)
    return constant(to_array(tensor, path))


def to_array(tensor: onnx.TensorProto, path: Path | None) -> Array:
    if external_data_helper.uses_external_data(tensor):
        if path is None:
            raise ModelError(
                f"The data of {tensor.name!r} is in another file. Pass the model's path instead."
            )
        load_tensor(tensor := copy.copy(tensor), extent_of(tensor, path))
    with _blaming(tensor.name):
        return numpy_helper.to_array(tensor)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"The tensor {name!r} is damaged ({error}). Export the model again."
        ) from error


def to_dense(tensor: onnx.SparseTensorProto, path: Path | None) -> Array:
    values, indices = to_array(tensor.values, path), to_array(tensor.indices, path)
    check_table_size(math.prod(shape := tuple(tensor.dims)))
    with _blaming(tensor.values.name):
        dense = np.zeros(shape, values.dtype)
        dense.put(
            np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices, values
        )
    return dense


def initializers(graph: onnx.GraphProto, path: Path | None) -> dict[str, Node]:
    nodes = {tensor.name: to_constant(tensor, path) for tensor in graph.initializer}
    nodes |= {t.values.name: constant(to_dense(t, path)) for t in graph.sparse_initializer}
    loans = borrowed(nodes.values())
    return {name: evolve(loans.get(node, node), name=name) for name, node in nodes.items()}


def dtype_of(element_type: int) -> str:
    try:
        return str(helper.tensor_dtype_to_np_dtype(element_type).name)
    except KeyError:
        raise ModelError(f"ONNX element type {element_type} is unknown.") from None


def declared_shape(value: onnx.ValueInfoProto) -> Declared:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    ]


def input_dtype(value: onnx.ValueInfoProto) -> str:
    if not value.type.HasField("tensor_type"):
        raise ModelError(f"Input {value.name!r} is not a tensor. Export it as one.")
    return dtype_of(value.type.tensor_type.elem_type)
