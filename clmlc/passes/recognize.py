"""Finds norms, softmax and GELU where an exporter spelled them out in small ops."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.polynomial import Polynomial

from clmlc.graph import Elementwise, Function, Node, elementwise
from clmlc.graph.rewriting import UseCount, rewrite
from clmlc.ops.movement import Reshape
from clmlc.ops.normalization import normalize
from clmlc.ops.reduction import Reduce, softmax
from clmlc.passes.matching import in_place_of, scalar, split_scalar, split_scale

Axes = tuple[int, ...]

_TANH_SLOPE = math.sqrt(2 / math.pi)
_GELUS = {
    "erf": ("gelu", [0, math.sqrt(0.5)]),
    "tanh": ("gelu_tanh", [0, _TANH_SLOPE, 0, 0.044715 * _TANH_SLOPE]),
}
"""By the function in the gate: the op, and the polynomial of x that the function is applied to."""
_DEEPEST_POLYNOMIAL = 6
_ROUNDING = 1e-5
"""How far, relatively, a model's constant may be from the true one."""


def recognize(function: Function) -> Function:
    """Needs common subexpressions merged, since it compares operands by identity."""
    return rewrite(function, _norm, _norm_as_scale_and_shift, _softmax, _gelu)


def _norm(node: Node, uses: UseCount) -> Node | None:
    """`d / sqrt(mean(d * d) + epsilon)`, which is a layer norm if `d` is `x - mean(x)`."""
    for numerator, radicand, gain in _over_root(node):
        variance, epsilon = split_scalar(radicand, "add") or (radicand, 0.0)
        for deviation, weight in _with_and_without_weight(numerator):
            if (axes := _variance_axes(variance, deviation)) is None:
                continue
            x = _uncentred(deviation, axes)
            result = normalize(x or deviation, axes, epsilon, centre=x is not None)
            for factor in filter(None, (weight, gain)):
                result = result * factor
            return in_place_of(result, node, x or deviation) if result.type == node.type else None
    return None


def _norm_as_scale_and_shift(node: Node, uses: UseCount) -> Node | None:
    """TensorFlow's `x * s + (beta - mean(x) * s)`, for `s = gamma * rsqrt(variance + epsilon)`."""
    for scaled, shift in _either_order(node, "add"):
        if shift.op.name not in ("subtract", "negative"):
            continue
        *beta, scaled_mean = shift.args
        pairs = (_either_order(product, "multiply") for product in (scaled, scaled_mean))
        for (x, factor), (mean, same_factor) in itertools.product(*pairs):
            if factor is not same_factor or (_mean(mean) or (None,))[0] is not x:
                continue
            if normalized := _norm((x - mean) * factor, uses):
                result = normalized + beta[0] if beta else normalized
                return in_place_of(result, node, x, *beta)
    return None


def _softmax(node: Node, uses: UseCount) -> Node | None:
    """`e / sum(e)`, for `e = exp(x - max(x))`."""
    if node.op.name != "divide" or node.args[0].op.name != "exp":
        return None
    powers, total = node.args
    (shifted,) = powers.args
    summed = _reduction(total, "sum")
    if not summed or summed[0] is not powers or len(summed[1]) > 1:
        return None
    if shifted.op.name != "subtract":
        return None
    x, peak = shifted.args
    if _reduction(peak, "max") != (x, summed[1]):
        return None
    return in_place_of(softmax(x, summed[1][0]), node, x)


def _gelu(node: Node, uses: UseCount) -> Node | None:
    """`x * (1 + f(p(x))) / 2`, wherever the half is, and however `p` is written."""
    product, outer = split_scale(node) or (node, 1.0)
    for factor, gate in _either_order(product, "multiply"):
        curve = gate
        for _ in range(_DEEPEST_POLYNOMIAL):
            curve = (split_scale(curve) or split_scalar(curve, "add") or (curve,))[0]
        if curve.op.name not in _GELUS:
            continue
        name, coefficients = _GELUS[curve.op.name]
        for x, inner in filter(None, [(factor, 1.0), split_scale(factor)]):
            if (
                x.type == node.type
                and _is_polynomial(gate, curve, [0.5, 0.5], outer * inner)
                and _is_polynomial(curve.args[0], x, coefficients)
            ):
                return in_place_of(elementwise(name, x), node, x)
    return None


def _either_order(node: Node, name: str) -> list[tuple[Node, ...]]:
    return [node.args, node.args[::-1]] if node.op.name == name and node.type.is_float else []


def _with_and_without_weight(node: Node) -> Iterator[tuple[Node, Node | None]]:
    yield node, None
    yield from ((x, weight) for x, weight in _either_order(node, "multiply") if weight.is_constant)


def _over_root(node: Node) -> Iterator[tuple[Node, Node, Node | None]]:
    """Each (a, b, constant or None) for which the node is `a / sqrt(b) * constant`."""
    if node.op.name == "divide" and (radicand := _base(node.args[1], 0.5)):
        yield node.args[0], radicand, None
    for numerator, factor in _either_order(node, "multiply"):
        for inverse, weight in _with_and_without_weight(factor):
            root = _base(inverse, -1)
            if radicand := _base(root, 0.5) if root else _base(inverse, -0.5):
                yield numerator, radicand, weight


def _base(node: Node, exponent: float) -> Node | None:
    """What the node raises to the power `exponent`, in any spelling."""
    name = node.op.name
    if name == "power":
        return node.args[0] if scalar(node.args[1]) == exponent else None
    if name == "divide":
        return node.args[1] if exponent == -1 and scalar(node.args[0]) == 1 else None
    if name == "multiply":
        return node.args[0] if exponent == 2 and node.args[0] is node.args[1] else None
    return node.args[0] if {"sqrt": 0.5, "rsqrt": -0.5}.get(name) == exponent else None


def _reduction(node: Node, function: str) -> tuple[Node, Axes] | None:
    """The operand and the axes of a reduction whose result lines up with that operand."""
    inner = node.args[0] if isinstance(node.op, Reshape) else node
    if not isinstance(inner.op, Reduce) or inner.op.function != function:
        return None
    (x,), axes = inner.args, inner.op.axes
    aligned = (1,) * (x.type.rank - node.type.rank) + node.shape
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    return (x, axes) if aligned == kept and x.type.is_float else None


def _mean(node: Node) -> tuple[Node, Axes] | None:
    total, factor = split_scale(node) or (node, 1.0)
    if summed := _reduction(total, "sum"):
        count = math.prod(summed[0].shape[axis] for axis in summed[1])
        return summed if math.isclose(factor * count, 1, rel_tol=_ROUNDING) else None
    return _reduction(node, "mean")


def _mean_square(node: Node) -> tuple[Node, Axes] | None:
    mean = _mean(node)
    base = _base(mean[0], 2) if mean else None
    return (base, mean[1]) if mean and base and base.type == mean[0].type else None


def _uncentred(deviation: Node, axes: Axes) -> Node | None:
    """The x of `x - mean(x)`."""
    if deviation.op.name != "subtract":
        return None
    x, mean = deviation.args
    return x if _mean(mean) == (x, axes) else None


def _variance_axes(variance: Node, deviation: Node) -> Axes | None:
    """The axes along which `variance` is the mean square of `deviation`, if it is."""
    if squares := _mean_square(variance):
        base, axes = squares
        x = _uncentred(deviation, axes)
        return axes if base is deviation or (x and x is _uncentred(base, axes)) else None
    # Flax writes max(mean(x * x) - mean(x) ** 2, 0).
    clamped = split_scalar(variance, "maximum")
    difference = clamped[0] if clamped and clamped[1] == 0 else variance
    if difference.op.name != "subtract" or not (squares := _mean_square(difference.args[0])):
        return None
    mean, (x, axes) = _base(difference.args[1], 2), squares
    return axes if mean and _mean(mean) == squares and _uncentred(deviation, axes) is x else None


def _is_polynomial(node: Node, x: Node, coefficients: list[float], factor: float = 1) -> bool:
    """Whether `node * factor` is the polynomial of `x` with these coefficients, lowest first."""
    found = _polynomial(node, x, _DEEPEST_POLYNOMIAL)
    scaled = [] if found is None else [factor * coefficient for coefficient in found]
    return len(scaled) == len(coefficients) and np.allclose(scaled, coefficients, _ROUNDING, 0)


def _polynomial(node: Node, x: Node, depth: int) -> Polynomial | None:
    if node is x:
        return Polynomial([0, 1])
    if (value := scalar(node)) is not None:
        return Polynomial([value]) if math.isfinite(value) else None
    if depth == 0 or not isinstance(node.op, Elementwise) or len(node.args) != 2:
        return None
    left, right = (_polynomial(arg, x, depth - 1) for arg in node.args)
    if left is None or right is None:
        return None
    number = scalar(node.args[1])
    match node.op.name:
        case "add":
            return left + right
        case "multiply":
            return left * right
        case "divide" if number:
            return left / number
        case "power" if number in (2, 3):
            return left ** int(number)
    return None
