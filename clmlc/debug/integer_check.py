"""The self-test's integer arithmetic, of the kinds that Adreno compilers are said to get wrong.

All operands are inputs, so no range lets a kernel compute in another type.
"""

import numpy as np

from clmlc import ir
from clmlc.compiler.compile import compile
from clmlc.compiler.options import DEFAULT_TARGET
from clmlc.graph import Array, Node, Status, elementwise
from clmlc.runtime.device import DeviceRequest

_SHAPE = (1, 6, 7, 8)
"""The channels leave padding lanes, and a row is whole vectors."""


def _chain(a: Node, b: Node) -> Node:
    """Each step wraps, or depends on the sign or the high bits of the one before."""
    mixed = a * b + a
    shifted = elementwise("right_shift", mixed, 3) - elementwise("left_shift", b, 5)
    divided = shifted / elementwise("bitwise_or", elementwise("right_shift", b, 4), 1)
    return ir.where(ir.less(shifted, a), divided, elementwise("bitwise_xor", divided, mixed))


def _wide(a: Node, b: Node) -> list[Node]:
    table = ir.reshape(b, [-1])
    row = elementwise("floor_mod", _chain(b, a) * (2**33 + 1) + a, table.shape[0])
    quotient = a / elementwise("bitwise_or", elementwise("right_shift", b, 29), 1)
    return [_chain(a, b), quotient, ir.take(table, row, 0), ir.sum(a * a, (2, 3))]


def _bytes(a: Node, b: Node) -> list[Node]:
    # A pool stores channels in fours, and an item then computes all four. So does one of floats.
    blocked = [ir.nn.max_pool2d(x, (1, 2)) for x in (a, b)]
    floats = ir.cast(a - b, "float32") * ir.cast(elementwise("right_shift", a, 2), "float32")
    widened = ir.cast(a + b, "int32") * ir.cast(b, "int32")
    return [_chain(a, b), _chain(*blocked), floats, widened]


ARITHMETIC = {"int64": _wide, "int8": _bytes, "uint8": _bytes}


def _operand(dtype: str, seed: int) -> Array:
    """Of every size, and with the ends of the type."""
    limits, random = np.iinfo(dtype), np.random.default_rng(seed)
    values: Array = random.integers(limits.min, limits.max, _SHAPE, np.dtype(dtype), endpoint=True)
    values[..., ::2] >>= random.integers(limits.bits, size=values[..., ::2].shape).astype(dtype)
    values.flat[seed : seed + 3] = limits.min, limits.max, 0
    return values


def share_wrong(dtype: str, device: DeviceRequest) -> float:
    """The share of elements that differ from NumPy's, in the worst of the results."""
    inputs = {name: _operand(dtype, seed) for seed, name in enumerate("ab")}
    operands = [ir.var(name, shape=_SHAPE, dtype=dtype) for name in inputs]
    # With checks, a wrong divisor or index would end the run instead of showing in the result.
    function = ir.Function(operands, ARITHMETIC[dtype](*operands)).reporting(Status())
    actual = compile(function, f"{DEFAULT_TARGET} -textures=0", device=device).run(inputs)
    expected = ir.interpret(function, inputs)
    return max(float(np.mean(actual[name] != wanted)) for name, wanted in expected.items())
