"""Reads the whole flatbuffer at once, so that damage shows here and nowhere later."""

import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tflite

from clmlc.errors import ModelError
from clmlc.frontends.tflite.records import Operator, Quantization, Subgraph, Tensor
from clmlc.frontends.tflite.sparsity import densify
from clmlc.graph import Array, Shape

T = TypeVar("T")

_SCHEMA_VERSION = 3
_MOST_SPARSE_ELEMENTS = 2**30
_NOT_FIELDS = ("_", "GetRootAs", "Init")
_NOT_FIELD_ENDINGS = ("AsNumpy", "HasIdentifier", "IsNone", "Length")


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_OP_TYPES = _names(tflite.BuiltinOperator)
_DTYPES = {code: name.lower() for code, name in _names(tflite.TensorType).items()}
_OPTIONS = {"BuiltinOptions": tflite.BuiltinOptions, "BuiltinOptions2": tflite.BuiltinOptions2}
_NUMERIC = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_WIDENED = {"int4": "int8", "bfloat16": "float32"}


def read_tflite(path: Path) -> list[Subgraph]:
    """The first subgraph is the model; control flow calls the others."""
    content = path.read_bytes()
    try:
        model = tflite.Model.GetRootAs(content, 0)
        if model.Version() != _SCHEMA_VERSION:
            raise ValueError(f"its schema version is {model.Version()}, not {_SCHEMA_VERSION}")
        op_types = [_op_type(code) for code in _tables(model, "OperatorCodes")]
        buffers = [_buffer(buffer, content) for buffer in _tables(model, "Buffers")]
        subgraphs = [_subgraph(s, op_types, buffers) for s in _tables(model, "Subgraphs")]
        if not subgraphs:
            raise ValueError("it holds no graph")
    except (struct.error, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} is a damaged or truncated TFLite file ({error}). Download or convert it again."
        ) from error
    return subgraphs


def _tables(parent: Any, field: str) -> list[Any]:
    return [getattr(parent, field)(n) for n in range(getattr(parent, f"{field}Length")())]


def _numbers(parent: Any, field: str) -> tuple[Any, ...]:
    # The accessor gives 0 for a vector that is absent.
    vector = getattr(parent, f"{field}AsNumpy")()
    return tuple(vector.tolist()) if isinstance(vector, np.ndarray) else ()


def _pick(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise ValueError(f"it has no {what} {index}")
    return items[index]


def _op_type(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return (code.CustomCode() or b"CUSTOM").decode(errors="replace")
    return _OP_TYPES.get(number, f"Builtin operator {number}")


def _buffer(buffer: Any, content: bytes) -> Array:
    # A file over 2 GB keeps its weights after the flatbuffer.
    if buffer.Offset() > 1:
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return buffer.DataAsNumpy() if buffer.DataLength() else np.zeros(0, np.uint8)


def _subgraph(table: Any, op_types: Sequence[str], buffers: Sequence[Array]) -> Subgraph:
    entries = _tables(table, "Tensors")
    inputs, outputs = _numbers(table, "Inputs"), _numbers(table, "Outputs")
    names: dict[int, str] = {}
    taken: set[str] = set()
    # Names may be missing or repeated. Inputs and outputs get first choice.
    for index in dict.fromkeys([*inputs, *outputs, *range(len(entries))]):
        name = (_pick(entries, index, "tensor").Name() or b"").decode(errors="replace")
        while not name or name in taken:
            name = f"{name or 'tensor'}_{index}"
        names[index] = name
        taken.add(name)
    tensors = [_tensor(entry, names[n], buffers) for n, entry in enumerate(entries)]
    operators = tuple(
        Operator(
            _pick(op_types, op.OpcodeIndex(), "operator code"),
            tuple(None if n == -1 else _pick(tensors, n, "tensor") for n in _numbers(op, "Inputs")),
            tuple(_pick(tensors, n, "tensor") for n in _numbers(op, "Outputs")),
            _options(op),
            bytes(_numbers(op, "CustomOptions")),
        )
        for op in _tables(table, "Operators")
    )
    return Subgraph(
        tuple(tensors[n] for n in inputs), tuple(tensors[n] for n in outputs), operators
    )


def _options(op: Any) -> dict[str, Any]:
    fields = {}
    for union, kinds in _OPTIONS.items():
        table, kind = getattr(op, union)(), _names(kinds).get(getattr(op, f"{union}Type")(), "NONE")
        if table is None or kind == "NONE":
            continue
        options = getattr(tflite, kind)()
        options.Init(table.Bytes, table.Pos)
        for name in vars(type(options)):
            if hasattr(options, f"{name}AsNumpy"):
                fields[name] = _numbers(options, name)
            elif not name.startswith(_NOT_FIELDS) and not name.endswith(_NOT_FIELD_ENDINGS):
                fields[name] = getattr(options, name)()
    return fields


def _tensor(table: Any, name: str, buffers: Sequence[Array]) -> Tensor:
    shape, stored = _numbers(table, "Shape"), _DTYPES.get(table.Type(), f"type {table.Type()}")
    if min(shape, default=0) < 0:
        raise ValueError(f"{name!r} has the shape {shape}")
    dtype = _WIDENED.get(stored, stored)
    open_axes = tuple(a for a, n in enumerate(_numbers(table, "ShapeSignature")) if n < 0)
    problem = None
    if dtype not in _NUMERIC:
        problem = f"Tensors of {stored} are not supported."
    elif table.IsVariable():
        problem = "It keeps state between runs. Make the state an input and an output."
    elif table.Quantization() and table.Quantization().DetailsType():
        problem = "Only quantisation per tensor and per channel is supported."
    if problem:
        return Tensor(name, shape, dtype, open_axes, None, None, problem)
    content = _pick(buffers, table.Buffer(), "buffer") if table.Buffer() else np.zeros(0, np.uint8)
    value = None
    if content.size:
        value = _value(_elements(content, stored), table.Sparsity(), shape, stored, name)
    elif 0 in shape:
        value = np.zeros(shape, dtype)
    quantization = _quantization(table.Quantization(), shape, dtype, name)
    return Tensor(name, shape, dtype, open_axes, quantization, value, None)


def _elements(content: Array, stored: str) -> Array:
    if stored == "int4":
        # Two to a byte, the low half first.
        return np.stack([content << 4, content], -1).view(np.int8).reshape(-1) >> 4
    if stored == "bfloat16":
        return (content.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return content != 0 if stored == "bool" else content.copy().view(stored)


def _value(elements: Array, sparsity: Any, shape: Shape, stored: str, name: str) -> Array:
    count = math.prod(shape)
    if sparsity is not None and count <= _MOST_SPARSE_ELEMENTS:
        levels = [_level(level) for level in _tables(sparsity, "DimMetadata")]
        order, block_map = _numbers(sparsity, "TraversalOrder"), _numbers(sparsity, "BlockMap")
        return densify(elements, shape, order, block_map, levels)
    if elements.size != count + (stored == "int4") * (count % 2):
        raise ValueError(f"{name!r} has {elements.size} values for the shape {shape}")
    return elements[:count].reshape(shape)


def _level(level: Any) -> int | tuple[Array, Array]:
    if level.Format() == tflite.DimensionType.DENSE:
        return int(level.DenseSize())

    def vector(field: str) -> Array:
        kind = _names(tflite.SparseIndexVector)[getattr(level, f"{field}Type")()]
        table = getattr(level, field)()
        if table is None or kind == "NONE":
            raise ValueError("a sparse tensor has no indices")
        values = getattr(tflite, kind)()
        values.Init(table.Bytes, table.Pos)
        return np.array(_numbers(values, "Values"), np.int64)

    return vector("ArraySegments"), vector("ArrayIndices")


def _quantization(table: Any, shape: Shape, dtype: str, name: str) -> Quantization | None:
    scales = _numbers(table, "Scale") if table and "int" in dtype else ()
    if not any(scales):
        return None
    zero_points = _numbers(table, "ZeroPoint") or (0,)
    zero_points *= len(scales) if len(zero_points) == 1 else 1
    # Old converters give a bias the axis of its filter.
    axis = table.QuantizedDimension() if len(scales) > 1 and len(shape) > 1 else 0
    fits = len(scales) == 1 or len(scales) == _pick(shape, axis, f"axis of {name!r} numbered")
    if not fits or len(zero_points) != len(scales) or not all(0 <= s < math.inf for s in scales):
        raise ValueError(f"the scales of {name!r} do not fit it")
    return Quantization(dtype, scales, zero_points, axis)
