"""Arithmetic and activations, in NumPy and as expressions: a row for each."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike

from clmlc import expr
from clmlc.arrays import Array
from clmlc.expr import Expr, call, maximum, minimum, select


@frozen
class Formula:
    """`reference` and `lower` take the operands, then the op's parameters."""

    arity: int
    reference: Callable[..., ArrayLike]
    lower: Callable[..., Expr]
    accepts: str = "f"
    """The NumPy kinds that its operands may have."""
    gives_bool: bool = False


def _builtin(name: str, reference: Callable[..., ArrayLike], arity: int = 1) -> Formula:
    return Formula(arity, reference, functools.partial(call, name))


def _operator(function: Callable[..., Expr], accepts: str, gives_bool: bool = False) -> Formula:
    return Formula(2, function, function, accepts, gives_bool)  # type: ignore[arg-type]


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _divide_reference(a: Array, b: Array) -> Array:
    # Integers divide towards zero.
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _divide(a: Expr, b: Expr) -> Expr:
    if a.dtype == "float32":
        return a / b
    # Both x / 0 and MIN / -1 trap on a CPU runtime.
    by_zero = b.equals(0)
    negates = b.equals(-1) if a.dtype.startswith("int") else expr.const(False, "bool")
    return select(by_zero, 0, select(negates, -a, a / select(by_zero | negates, 1, b)))


def _truncated_remainder(a: Expr, b: Expr) -> Expr:
    if a.dtype == "float32":
        return call("fmod", a, b)
    traps = b.equals(0) | b.equals(-1) if a.dtype.startswith("int") else b.equals(0)
    return expr.operate("rem", a, select(traps, 1, b))


def _rounds_up(rest: Expr, b: Expr) -> Expr:
    """Whether a division with this truncated remainder has a negative, inexact quotient."""
    return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


def _floor_remainder(a: Expr, b: Expr) -> Expr:
    rest = _truncated_remainder(a, b)
    return select(_rounds_up(rest, b), rest + b, rest)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    rest = _truncated_remainder(a, b)
    if a.dtype != "float32":
        return _divide(a, b) - expr.cast(_rounds_up(rest, b), a.dtype)
    quotient = call("rint", (a - rest) / b) - expr.cast(_rounds_up(rest, b), a.dtype)
    return select(b.equals(0), a / b, quotient)


def _shift(direction: str, x: Expr, amount: Expr) -> Expr:
    # OpenCL takes the amount modulo the width; NumPy shifts every bit out.
    fits = (amount >= 0) & (amount < np.iinfo(x.dtype).bits)
    rest = -expr.cast(x < 0, x.dtype) if direction == "shr" else expr.const(0, x.dtype)
    return select(fits, expr.operate(direction, x, amount), rest)


def _bitwise(name: str, reference: Callable[..., ArrayLike]) -> Formula:
    return Formula(2, reference, functools.partial(expr.operate, name), "iub")


def _power_reference(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring. Past 127, an exponent overflows every base that its parity does not settle."""
    parity = expr.operate("bit_and", exponent, 1)
    bits = select(exponent < 0, parity, select(exponent > 127, parity + 126, exponent))
    result, square = expr.const(1, base.dtype), base
    for bit in range(7):
        is_clear = expr.operate("bit_and", bits, 1 << bit).equals(0)
        result, square = select(is_clear, result, result * square), square * square
    return select((exponent < 0) & ~(base.equals(1) | (base + 1).equals(0)), 0, result)


def _power(base: Expr, exponent: Expr) -> Expr:
    if exponent.is_const and exponent.value in (1, 2, 3):
        return functools.reduce(operator.mul, [base] * int(exponent.value))
    return (
        call("pow", base, exponent) if base.dtype == "float32" else _integer_power(base, exponent)
    )


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + call("exp", -x))


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return minimum(maximum(x * alpha + beta, 0), 1)


def _clip(x: Expr, low: float, high: float) -> Expr:
    raised = x if low == -math.inf else maximum(x, low)
    return raised if high == math.inf else minimum(raised, high)


_TANH_GELU = math.sqrt(2 / math.pi)
FORMULAS: dict[str, Formula] = {
    "add": _operator(operator.add, "fiu"),
    "subtract": _operator(operator.sub, "fiu"),
    "multiply": _operator(operator.mul, "fiu"),
    "divide": Formula(2, _divide_reference, _divide, "fiu"),
    "power": Formula(2, _power_reference, _power, "fiu"),
    "floor_divide": Formula(2, np.floor_divide, _floor_divide, "fiu"),
    "floor_mod": Formula(2, np.mod, _floor_remainder, "fiu"),
    "fmod": Formula(2, np.fmod, _truncated_remainder, "fiu"),
    "bitwise_and": _bitwise("bit_and", np.bitwise_and),
    "bitwise_or": _bitwise("bit_or", np.bitwise_or),
    "bitwise_xor": _bitwise("bit_xor", np.bitwise_xor),
    "bitwise_not": Formula(1, np.invert, lambda x: -x - 1, "iu"),
    "left_shift": Formula(2, np.left_shift, functools.partial(_shift, "shl"), "iu"),
    "right_shift": Formula(2, np.right_shift, functools.partial(_shift, "shr"), "iu"),
    "maximum": Formula(2, np.maximum, maximum, "fiub"),
    "minimum": Formula(2, np.minimum, minimum, "fiub"),
    "equal": Formula(2, np.equal, Expr.equals, "fiub", gives_bool=True),
    "not_equal": Formula(2, np.not_equal, lambda a, b: ~a.equals(b), "fiub", gives_bool=True),
    "isnan": Formula(1, np.isnan, lambda x: ~x.equals(x), gives_bool=True),
    "isinf": Formula(1, np.isinf, lambda x: call("fabs", x).equals(math.inf), gives_bool=True),
    "less": _operator(operator.lt, "fiu", gives_bool=True),
    "less_equal": _operator(operator.le, "fiu", gives_bool=True),
    "greater": _operator(operator.gt, "fiu", gives_bool=True),
    "greater_equal": _operator(operator.ge, "fiu", gives_bool=True),
    "logical_and": _operator(operator.and_, "b"),
    "logical_or": _operator(operator.or_, "b"),
    "logical_xor": Formula(2, np.logical_xor, lambda a, b: ~a.equals(b), "b"),
    "logical_not": Formula(1, np.logical_not, operator.invert, "b"),
    "negative": Formula(1, np.negative, operator.neg, "fi"),
    "abs": Formula(
        1,
        np.abs,
        lambda x: call("fabs", x) if x.dtype == "float32" else select(x < 0, -x, x),
        "fiu",
    ),
    "sign": Formula(
        1, np.sign, lambda x: select(x > 0, 1, select(x < 0, expr.const(-1, x.dtype), x)), "fiu"
    ),
    "exp": _builtin("exp", np.exp),
    "log": _builtin("log", np.log),
    "sqrt": _builtin("sqrt", np.sqrt),
    "rsqrt": _builtin("rsqrt", lambda x: 1 / np.sqrt(x)),
    "sin": _builtin("sin", np.sin),
    "cos": _builtin("cos", np.cos),
    "tan": _builtin("tan", np.tan),
    "asin": _builtin("asin", np.arcsin),
    "acos": _builtin("acos", np.arccos),
    "atan": _builtin("atan", np.arctan),
    "atan2": _builtin("atan2", np.arctan2, arity=2),
    "sinh": _builtin("sinh", np.sinh),
    "cosh": _builtin("cosh", np.cosh),
    "asinh": _builtin("asinh", np.arcsinh),
    "acosh": _builtin("acosh", np.arccosh),
    "atanh": _builtin("atanh", np.arctanh),
    "log1p": _builtin("log1p", np.log1p),
    "expm1": _builtin("expm1", np.expm1),
    "trunc": _builtin("trunc", np.trunc),
    "tanh": _builtin("tanh", np.tanh),
    "erf": _builtin("erf", _erf),
    "floor": _builtin("floor", np.floor),
    "ceil": _builtin("ceil", np.ceil),
    "round": _builtin("rint", np.rint),
    "relu": Formula(1, lambda x: np.maximum(x, 0), lambda x: maximum(x, 0), "fi"),
    "clip": Formula(1, np.clip, _clip),
    "sigmoid": Formula(1, lambda x: 1 / (1 + np.exp(-x)), _sigmoid),
    "leaky_relu": Formula(
        1, lambda x, alpha: np.where(x < 0, x * alpha, x), lambda x, a: select(x < 0, x * a, x)
    ),
    "prelu": Formula(
        2, lambda x, a: np.where(x < 0, x * a, x), lambda x, a: select(x < 0, x * a, x), "fiu"
    ),
    "elu": Formula(
        1,
        lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
        lambda x, alpha: select(x < 0, alpha * call("expm1", x), x),
    ),
    "softplus": Formula(
        1,
        lambda x: np.logaddexp(x, 0),
        lambda x: maximum(x, 0) + call("log1p", call("exp", -call("fabs", x))),
    ),
    "hard_sigmoid": Formula(1, lambda x, a, b: np.clip(x * a + b, 0, 1), _hard_sigmoid),
    "hard_swish": Formula(
        1, lambda x: x * np.clip(x / 6 + 0.5, 0, 1), lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5)
    ),
    "gelu": Formula(
        1,
        lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))),
        lambda x: 0.5 * x * (1 + call("erf", x * math.sqrt(0.5))),
    ),
    "gelu_tanh": Formula(
        1,
        lambda x: 0.5 * x * (1 + np.tanh(_TANH_GELU * (x + 0.044715 * x**3))),
        lambda x: x * _sigmoid(2 * _TANH_GELU * (x + 0.044715 * x * x * x)),
    ),
}
