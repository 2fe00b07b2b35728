"""Converters for complex tensors, which have one more axis: the real and the imaginary part."""

from attrs import evolve

from clmlc.errors import ModelError
from clmlc.frontends.tflite.model import COMPLEX
from clmlc.frontends.tflite.registry import (
    CONVERTERS,
    Converter,
    TfliteNode,
    converts,
)
from clmlc.graph import Node, elementwise
from clmlc.ops.cast_and_select import cast
from clmlc.ops.complexes import Complex, complex_product
from clmlc.ops.fourier import fourier
from clmlc.ops.movement import move_axis, pad_axis, stack, unsqueeze


def _is_complex(node: TfliteNode, position: int) -> bool:
    tensor = node.operator.inputs[position]
    return tensor is not None and tensor.dtype == COMPLEX


def _complex_input(node: TfliteNode, position: int) -> Complex:
    if not _is_complex(node, position):
        raise ModelError(f"Its input {position} is not complex.")
    return Complex.unstacked(node[position])


@converts("RFFT2D")
def _rfft(node: TfliteNode) -> Node:
    height, width = node.ints(1)
    x = pad_axis(node[0], -2, (0, min(height - node[0].shape[-2], 0)))
    rows = fourier(unsqueeze(x, [-1]), width, onesided=True)
    if height == 1:
        return rows
    return move_axis(fourier(move_axis(rows, -3, -2), height, onesided=False), -2, -3)


@converts("REAL", "IMAG")
def _part(node: TfliteNode) -> Node:
    return _complex_input(node, 0)[node.op_type == "IMAG"]


@converts("COMPLEX_ABS")
def _magnitude(node: TfliteNode) -> Node:
    real, imaginary = _complex_input(node, 0)
    return elementwise("sqrt", real * real + imaginary * imaginary)


def _multiply(node: TfliteNode) -> Node:
    return complex_product(_complex_input(node, 0), _complex_input(node, 1)).stacked()


def _cast(node: TfliteNode) -> Node:
    if not _is_complex(node, 0):
        return pad_axis(unsqueeze(cast(node[0], "float32"), [-1]), -1, (0, 1))
    if node.result_dtype == COMPLEX:
        return node[0]
    return cast(Complex.unstacked(node[0]).real, node.result_dtype)


def _part_by_part(node: TfliteNode) -> list[Node]:
    results = []
    for part in range(2):
        inputs = [
            Complex.unstacked(x)[part] if x and _is_complex(node, n) else x
            for n, x in enumerate(node.inputs)
        ]
        converted = CONVERTERS[node.op_type](evolve(node, inputs=inputs))
        results.append([converted] if isinstance(converted, Node) else converted)
    pairs = zip(node.operator.outputs, *results, strict=True)
    return [stack(parts, -1) if tensor.dtype == COMPLEX else parts[0] for tensor, *parts in pairs]


def complex_converter(op_type: str) -> Converter:
    """For an op that has a complex tensor."""
    if op_type in ("RFFT2D", "REAL", "IMAG", "COMPLEX_ABS"):
        return CONVERTERS[op_type]
    if op_type in ("MUL", "CAST"):
        return _multiply if op_type == "MUL" else _cast
    compares = op_type in ("MAXIMUM", "MINIMUM", "MAX_POOL_2D", "TOPK_V2")
    if op_type in ("ADD", "SUB") or (CONVERTERS.trait(op_type, "picks") and not compares):
        return _part_by_part
    raise ModelError("It is not supported on complex tensors.")
