"""Converters for ops on complex tensors, which become pairs of real ones."""

import functools
from typing import Any

from attrs import evolve

from clmlc.frontends.pytorch.arithmetic import hypot
from clmlc.frontends.pytorch.registry import CONVERTERS, Converter, TorchNode, as_dtype
from clmlc.frontends.registry import Converters
from clmlc.graph import Node, constant, elementwise
from clmlc.ops import movement
from clmlc.ops.cast_and_select import where
from clmlc.ops.complexes import Complex, complex_product
from clmlc.ops.matmul import matmul

ON_COMPLEX = Converters[Converter]("aten.")
"""These serve a call that takes or gives a complex value. Its `result` is the type of one part."""
converts_complex = ON_COMPLEX.converts

_PART_BY_PART = (
    "_to_copy", "_unsafe_view", "add", "alias", "cat", "clone", "constant_pad_nd", "copy", "cumsum",
    "detach", "diagonal", "diagonal_scatter", "embedding", "empty", "empty_like", "empty_permuted",
    "empty_strided", "expand", "fill", "flip", "full", "full_like", "gather", "index", "index_put",
    "index_select", "lift_fresh_copy", "mean", "neg", "permute", "reflection_pad1d",
    "reflection_pad2d", "repeat", "replication_pad1d", "replication_pad2d", "roll", "select",
    "select_scatter", "slice", "slice_scatter", "split_with_sizes", "squeeze", "sub", "sum", "tril",
    "triu", "unfold", "unsqueeze", "view", "where",
)  # fmt: skip
_DATA = ("fill_value", "other", "self", "src", "tensors", "value", "values", "weight")
"""The arguments of those ops that are not positions, conditions or factors."""
_MOST_FACTORS = 8


def _part(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_part(item, name) for item in value]
    if isinstance(value, Node):
        zero = constant(0, value.dtype)
        return value if name == "real" else movement.broadcast_to(zero, value.shape)
    return getattr(value, name)


def _operand(node: TorchNode, key: int | str, dtype: str | None = None) -> Complex:
    parts = (_part(node[key], name) for name in Complex._fields)
    return Complex(*(as_dtype(part, dtype or node.result.dtype) for part in parts))


def _factor(node: TorchNode, key: int) -> Complex | Node:
    """A real one stays real, which saves half of the products."""
    return _operand(node, key) if isinstance(node[key], Complex | complex) else node.promoted(key)


def _quotient(a: Complex | Node, b: Complex) -> Complex:
    """Divides twice by the size, whose square could overflow or vanish."""
    size = hypot(*b)
    return complex_product(a, Complex(b.real / size, -b.imag / size)).map(lambda part: part / size)


def _polar(size: Node, angle: Node) -> Complex:
    return Complex(size * elementwise("cos", angle), size * elementwise("sin", angle))


def _angle(z: Complex) -> Node:
    return elementwise("atan2", z.imag, z.real)


def _is_zero(x: Node) -> Node:
    return elementwise("equal", x, 0)


@converts_complex(*_PART_BY_PART)
def _part_by_part(node: TorchNode) -> Any:
    def part(name: str) -> Any:
        data = {key: _part(x, name) for key, x in node.arguments.items() if key in _DATA}
        return CONVERTERS[node.op_type](evolve(node, arguments={**node.arguments, **data}))

    real, imag = map(part, Complex._fields)
    if node.result.dtype == "bool":
        return elementwise("logical_or", real, imag)
    return [*map(Complex, real, imag)] if isinstance(real, list) else Complex(real, imag)


@converts_complex("scalar_tensor")
def _scalar(node: TorchNode) -> Complex:
    return _operand(node, 0)


@converts_complex("complex")
def _from_parts(node: TorchNode) -> Complex:
    return Complex(node[0], node[1]).map(lambda part: movement.broadcast_to(part, node.shape))


@converts_complex("polar")
def _from_polar(node: TorchNode) -> Complex:
    return _polar(node[0], node[1])


@converts_complex("view_as_complex")
def _view_as_complex(node: TorchNode) -> Complex:
    return Complex.unstacked(node[0])


@converts_complex("view_as_real")
def _view_as_real(node: TorchNode) -> Node:
    return _operand(node, 0).stacked()


@converts_complex("_conj", "_conj_physical", "conj_physical")
def _conjugate(node: TorchNode) -> Complex:
    return Complex(node[0].real, -node[0].imag)


@converts_complex("abs")
def _size(node: TorchNode) -> Node:
    return hypot(*node[0])


@converts_complex("angle")
def _phase(node: TorchNode) -> Node:
    return _angle(node[0])


@converts_complex("sgn")
def _direction(node: TorchNode) -> Complex:
    size = hypot(*node[0])
    return _operand(node, 0).map(lambda part: where(_is_zero(size), 0, part / size))


@converts_complex("linalg_vector_norm")
def _norm(node: TorchNode) -> Any:
    sizes = {**node.arguments, "self": hypot(*node[0])}
    return CONVERTERS[node.op_type](evolve(node, arguments=sizes))


@converts_complex("mul")
def _mul(node: TorchNode) -> Complex:
    return complex_product(_factor(node, 0), _factor(node, 1))


@converts_complex("matmul", "mm", "bmm")
def _matmul(node: TorchNode) -> Complex:
    return complex_product(_factor(node, 0), _factor(node, 1), matmul)


@converts_complex("linear")
def _linear(node: TorchNode) -> Complex:
    product = complex_product(node[0], node["weight"].map(movement.transpose), matmul)
    return product if node["bias"] is None else Complex(*map(Node.__add__, product, node["bias"]))


@converts_complex("div")
def _div(node: TorchNode) -> Complex:
    divisor = _factor(node, 1)
    if isinstance(divisor, Node):
        return _operand(node, 0).map(lambda part: part / divisor)
    return _quotient(_factor(node, 0), divisor)


@converts_complex("reciprocal")
def _reciprocal(node: TorchNode) -> Complex:
    return _quotient(constant(1, node.result.dtype), node[0])


@converts_complex("exp")
def _exp(node: TorchNode) -> Complex:
    return _polar(elementwise("exp", node[0].real), node[0].imag)


@converts_complex("log")
def _log(node: TorchNode) -> Complex:
    return Complex(elementwise("log", hypot(*node[0])), _angle(node[0]))


@converts_complex("pow", "sqrt")
def _power(node: TorchNode) -> Complex:
    z, exponent = _operand(node, 0), node.get("exponent", 0.5)
    if isinstance(exponent, int | float) and exponent in range(1, _MOST_FACTORS + 1):
        return functools.reduce(complex_product, [z] * int(exponent))
    size, angle = hypot(*z), _angle(z)
    if not isinstance(exponent, Complex | complex):
        power = as_dtype(exponent, size.dtype)
        return _polar(elementwise("power", size, power), angle * power)
    w = _operand(node, 1)
    # The logarithm of zero would give a NaN where the power is zero.
    log = elementwise("log", where(_is_zero(size), 1, size))
    scale = elementwise("power", size, w.real) * elementwise("exp", -angle * w.imag)
    return _polar(scale, angle * w.real + log * w.imag)


@converts_complex("eq", "ne")
def _comparison(node: TorchNode) -> Node:
    a, b = (_operand(node, n, "float32") for n in range(2))
    same = elementwise("logical_and", *(elementwise("equal", *p) for p in zip(a, b, strict=True)))
    return same if node.name == "eq" else elementwise("logical_not", same)


@converts_complex("isinf", "isnan")
def _classify(node: TorchNode) -> Node:
    return elementwise("logical_or", *(elementwise(node.name, part) for part in node[0]))
