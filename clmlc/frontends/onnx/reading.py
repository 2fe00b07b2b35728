"""Reads ONNX files, tensors and types."""

import math
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from clmlc.errors import ModelError
from clmlc.frontends.onnx.external import external_tensors, load_tensor
from clmlc.frontends.shapes import Declared
from clmlc.graph import Array
from clmlc.graph.interpreter import check_table_size


def read_onnx(path: Path) -> onnx.ModelProto:
    model = read_structure(path)
    for tensor in external_tensors(model):
        load_tensor(tensor, path)
    return model


def read_structure(path: Path) -> onnx.ModelProto:
    """Without the weights that it keeps in other files."""
    try:
        return onnx.load_model(path, format="protobuf", load_external_data=False)
    except (DecodeError, ValueError) as error:
        raise ModelError(
            f"{path} is not an ONNX model, or it is damaged. Export or download it again."
        ) from error


def to_array(tensor: onnx.TensorProto) -> Array:
    if external_data_helper.uses_external_data(tensor):
        raise ModelError(
            f"The data of {tensor.name!r} is in another file. Pass the model's path instead."
        )
    try:
        return numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"The tensor {tensor.name!r} is damaged ({error}). Export the model again."
        ) from error


def to_dense(tensor: onnx.SparseTensorProto) -> Array:
    values, indices, shape = to_array(tensor.values), to_array(tensor.indices), tuple(tensor.dims)
    check_table_size(math.prod(shape))
    try:
        dense = np.zeros(shape, values.dtype)
        dense.put(
            np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices, values
        )
    except (IndexError, TypeError, ValueError) as error:
        raise ModelError(
            f"The tensor {tensor.values.name!r} is damaged ({error}). Export the model again."
        ) from error
    return dense


def initializers(graph: onnx.GraphProto) -> dict[str, Array]:
    arrays = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    return arrays | {tensor.values.name: to_dense(tensor) for tensor in graph.sparse_initializer}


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
