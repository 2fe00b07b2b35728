"""Converters for elementwise ops, activations and matrix products."""

import math

import numpy as np

from clmlc.frontends.pytorch.registry import TorchNode, as_dtype, converts
from clmlc.graph import Node, elementwise
from clmlc.ops import movement, normalization
from clmlc.ops.cast_and_select import cast, where
from clmlc.ops.matmul import matmul
from clmlc.ops.reduction import reduce

_UNARY = {
    **{name: name for name in (
        "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "exp",
        "expm1", "log", "log1p", "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh",
    )},
    "hardswish": "hard_swish", "neg": "negative", "_neg_view": "negative",
}  # fmt: skip
_BINARY = {
    **{name: name for name in (
        "atan2", "bitwise_and", "bitwise_or", "bitwise_xor", "floor_divide", "fmod", "maximum",
        "minimum",
    )},
    "__lshift__": "left_shift", "__rshift__": "right_shift", "bitwise_left_shift": "left_shift",
    "bitwise_right_shift": "right_shift", "pow": "power", "remainder": "floor_mod",
}  # fmt: skip
_COMPARISONS = {
    "eq": "equal", "ge": "greater_equal", "gt": "greater", "le": "less_equal", "lt": "less",
    "ne": "not_equal",
}  # fmt: skip
_LOGARITHMS = {"log2": 2, "log10": 10}
_CATEGORIES = {"b": 0, "u": 1, "i": 1, "f": 2}


def _as_number(x: Node) -> Node:
    return cast(x, "uint8") if x.dtype == "bool" else x


def _common_dtype(*operands: Node | float) -> str:
    """Floats beat integers. Within a kind, tensors beat 0-d tensors, which beat numbers."""
    ranked = []
    for x in operands:
        if isinstance(x, Node):
            dtype, standing = x.dtype, 1 + (x.type.rank > 0)
        else:
            dtype, standing = "float32" if isinstance(x, float) else np.asarray(x).dtype.name, 0
        ranked.append(((_CATEGORIES[np.dtype(dtype).kind], standing), dtype))
    return np.result_type(*(dtype for rank, dtype in ranked if rank == max(ranked)[0])).name


def _scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else x * as_dtype(factor, x.dtype)


@converts(*_UNARY)
def _unary(node: TorchNode) -> Node:
    return elementwise(_UNARY[node.name], _as_number(node.promoted(0)))


@converts(*_BINARY)
def _binary(node: TorchNode) -> Node:
    return node.guards.elementwise(_BINARY[node.name], node.promoted(0), node.promoted(1))


@converts("add", "sub")
def _add(node: TorchNode) -> Node:
    left, right = _as_number(node.promoted(0)), _as_number(node.promoted(1))
    right = _scaled(right, node.get("alpha", 1))
    return left + right if node.name == "add" else left - right


@converts("mul")
def _mul(node: TorchNode) -> Node:
    return _as_number(node.promoted(0)) * _as_number(node.promoted(1))


@converts("div")
def _div(node: TorchNode) -> Node:
    left, right, rounding = node.promoted(0), node.promoted(1), node.get("rounding_mode")
    result = node.guards.elementwise(
        "floor_divide" if rounding == "floor" else "divide", left, right
    )
    return elementwise("trunc", result) if rounding == "trunc" and left.type.is_float else result


@converts("reciprocal")
def _reciprocal(node: TorchNode) -> Node:
    return 1 / node.promoted(0)


@converts(*_LOGARITHMS)
def _logarithm(node: TorchNode) -> Node:
    return elementwise("log", node.promoted(0)) / math.log(_LOGARITHMS[node.name])


def hypot(x: Node, y: Node) -> Node:
    """Scaled by the larger side, so that no square overflows."""
    sides = elementwise("abs", x), elementwise("abs", y)
    long, short = elementwise("maximum", *sides), elementwise("minimum", *sides)
    ratio = where(elementwise("equal", long, short), 1, short / long)
    return long * elementwise("sqrt", 1 + ratio * ratio)


@converts("hypot")
def _hypot(node: TorchNode) -> Node:
    return hypot(node.promoted(0), node.promoted(1))


@converts("copysign")
def _copy_sign(node: TorchNode) -> Node:
    size, other = elementwise("abs", node.promoted(0)), node.promoted(1)
    # The reciprocal shows the sign of a zero.
    return where(elementwise("less", elementwise("minimum", other, 1 / other), 0), -size, size)


@converts("angle")
def _angle(node: TorchNode) -> Node:
    x = node.promoted(0)
    return where(elementwise("isnan", x), x, cast(elementwise("less", x, 0), x.dtype) * math.pi)


@converts("exp2")
def _exp2(node: TorchNode) -> Node:
    return elementwise("power", 2, node.promoted(0))


@converts("ceil", "floor", "round", "trunc")
def _rounding(node: TorchNode) -> Node:
    x, factor = node[0], 10.0 ** node.get("decimals", 0)
    if not x.type.is_float:
        return x
    rounded = elementwise(node.name, _scaled(x, factor))
    return rounded if factor == 1 else rounded / factor


@converts("sign")
def _sign(node: TorchNode) -> Node:
    """Unlike NumPy's, it gives 0 for NaN."""
    x = _as_number(node[0])
    sign = elementwise("sign", x)
    return where(elementwise("isnan", x), 0, sign) if x.type.is_float else sign


@converts(*_COMPARISONS)
def _comparison(node: TorchNode) -> Node:
    dtype = _common_dtype(node[0], node[1])
    return elementwise(
        _COMPARISONS[node.name], *(_as_number(as_dtype(node[n], dtype)) for n in range(2))
    )


@converts("logical_and", "logical_or", "logical_xor", "logical_not")
def _logical(node: TorchNode) -> Node:
    return elementwise(node.name, *(cast(x, "bool") for x in node.arguments.values()))


@converts("bitwise_not")
def _bitwise_not(node: TorchNode) -> Node:
    return elementwise("logical_not" if node[0].dtype == "bool" else "bitwise_not", node[0])


@converts("isinf", "isnan")
def _classify(node: TorchNode) -> Node:
    return elementwise(node.name, node[0] if node[0].type.is_float else cast(node[0], "float32"))


@converts("where")
def _where(node: TorchNode) -> Node:
    return where(cast(node[0], "bool"), node.promoted(1), node.promoted(2))


@converts("clamp", "hardtanh")
def _clamp(node: TorchNode) -> Node:
    x, low, high = node.promoted(0), node[1], node[2]
    if x.type.is_float and not isinstance(low, Node) and not isinstance(high, Node):
        bounds = (-math.inf if low is None else low, math.inf if high is None else high)
        return elementwise("clip", x, parameters=bounds)
    x = x if low is None else elementwise("maximum", x, node.promoted(1))
    return x if high is None else elementwise("minimum", x, node.promoted(2))


@converts("relu")
def _relu(node: TorchNode) -> Node:
    return node[0] if node[0].dtype.startswith("uint") else elementwise("relu", node[0])


@converts("leaky_relu")
def _leaky_relu(node: TorchNode) -> Node:
    return elementwise("leaky_relu", node[0], parameters=(node["negative_slope"],))


@converts("prelu")
def _prelu(node: TorchNode) -> Node:
    x, slope = node[0], node[1]
    if slope.type.size == 1:
        return elementwise("prelu", x, movement.reshape(slope, ()))
    return elementwise("prelu", x, normalization.along_axis(slope, x, 1))


@converts("elu")
def _elu(node: TorchNode) -> Node:
    x, alpha = node[0], node["alpha"]
    if node["input_scale"] == 1:
        return _scaled(elementwise("elu", x, parameters=(alpha,)), node["scale"])
    below = elementwise("expm1", x * node["input_scale"]) * alpha
    return _scaled(where(elementwise("greater", x, 0), x, below), node["scale"])


@converts("gelu")
def _gelu(node: TorchNode) -> Node:
    return elementwise("gelu_tanh" if node["approximate"] == "tanh" else "gelu", node[0])


@converts("silu")
def _silu(node: TorchNode) -> Node:
    return node[0] * elementwise("sigmoid", node[0])


@converts("hardsigmoid")
def _hard_sigmoid(node: TorchNode) -> Node:
    return elementwise("hard_sigmoid", node[0], parameters=(1 / 6, 0.5))


@converts("mish")
def _mish(node: TorchNode) -> Node:
    return node[0] * elementwise("tanh", elementwise("softplus", node[0]))


@converts("matmul", "mm", "bmm")
def _matmul(node: TorchNode) -> Node:
    return matmul(node.promoted(0), node.promoted(1))


@converts("addmm", "baddbmm")
def _add_product(node: TorchNode) -> Node:
    product = _scaled(matmul(node.promoted(1), node.promoted(2)), node["alpha"])
    return product + _scaled(node.promoted(0), node["beta"]) if node["beta"] else product


@converts("linear")
def _linear(node: TorchNode) -> Node:
    product = matmul(node[0], movement.transpose(node["weight"]))
    return product if node["bias"] is None else product + node["bias"]


def _is_integer(x: Node | float) -> bool:
    return not x.type.is_float if isinstance(x, Node) else isinstance(x, int)


@converts(
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    "_fake_quantize_learnable_per_channel_affine",
    "_fake_quantize_learnable_per_tensor_affine",
    "fake_quantize_per_channel_affine_cachemask",
    "fake_quantize_per_tensor_affine_cachemask",
)
def _fake_quantize(node: TorchNode) -> Node:
    x, limits = node[0], (node["quant_min"], node["quant_max"])
    scale, zero = node.promoted("scale"), node.promoted("zero_point")
    if "learnable" in node.name:
        zero = elementwise("clip", elementwise("round", zero), parameters=limits)
    if "axis" in node.arguments:
        scale, zero = (normalization.along_axis(v, x, node["axis"]) for v in (scale, zero))
    else:
        scale, zero = (movement.reshape(v, ()) for v in (scale, zero))
    # PyTorch multiplies by the reciprocal, which decides the ties.
    scaled = x * (1 / scale)
    is_fractional = "axis" in node.arguments and node["zero_point"].type.is_float
    if is_fractional and "learnable" not in node.name:
        steps = elementwise("round", scaled + zero)
    else:
        steps = elementwise("round", scaled) + zero
    steps = elementwise("clip", steps, parameters=limits)
    codes = np.iinfo("int8" if limits[0] < 0 else "uint8")
    is_whole = (
        "axis" in node.arguments or "learnable" in node.name or _is_integer(node["zero_point"])
    )
    if x.is_constant and is_whole and codes.min <= limits[0] <= limits[1] <= codes.max:
        # A weight then stays quantised.
        steps = cast(cast(steps, codes.dtype.name), steps.dtype)
    result = (steps - zero) * scale
    if (is_on := node.get("fake_quant_enabled")) is None:
        return result
    return where(elementwise("greater", movement.reshape(is_on, ()), 0), result, x)


@converts("binary_cross_entropy")
def _binary_cross_entropy(node: TorchNode) -> Node:
    """Its decomposition would take values that are no probabilities."""
    x, target = node[0], node["target"]
    for values, what in ((x, "An input"), (target, "A target")):
        node.guards.between(values, 0, 1, what)
    logs = (elementwise("log", x), elementwise("log1p", -x))
    hit, miss = (elementwise("maximum", log, -100) for log in logs)
    loss = (target - 1) * miss - target * hit
    loss = loss if node["weight"] is None else loss * node["weight"]
    function = (None, "mean", "sum")[node["reduction"]]
    return reduce(function, loss, None) if function else loss
