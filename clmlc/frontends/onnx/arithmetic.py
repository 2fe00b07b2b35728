"""Converters for elementwise ops, activations, reductions and matrix products."""

import functools
import math

from clmlc.errors import ModelError
from clmlc.frontends.onnx.reading import dtype_of
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.graph import Node
from clmlc.ops import matmul, movement, reduction
from clmlc.ops.checks import normalize_axis
from clmlc.ops.elementwise import cast, elementwise, where

_FUNCTIONS = {
    "Abs": "abs", "Add": "add", "And": "logical_and", "Ceil": "ceil", "Cos": "cos",
    "Div": "divide", "Equal": "equal", "Erf": "erf", "Exp": "exp", "Floor": "floor",
    "Greater": "greater", "GreaterOrEqual": "greater_equal", "HardSwish": "hard_swish",
    "Less": "less", "LessOrEqual": "less_equal", "Log": "log", "Mul": "multiply",
    "Neg": "negative", "Not": "logical_not", "Or": "logical_or", "PRelu": "prelu", "Relu": "relu",
    "Round": "round", "Sigmoid": "sigmoid", "Sign": "sign", "Sin": "sin", "Softplus": "softplus",
    "Sqrt": "sqrt", "Sub": "subtract", "Tanh": "tanh",
}  # fmt: skip
_ACTIVATIONS = {
    "Elu": ("elu", {"alpha": 1.0}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
}
_FOLDS = {"Max": "maximum", "Mean": "add", "Min": "minimum", "Sum": "add"}
_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")


@converts(*_FUNCTIONS)
def _function(node: OnnxNode) -> Node:
    return elementwise(_FUNCTIONS[node.op_type], *node.operands)


@converts(*_ACTIVATIONS)
def _activation(node: OnnxNode) -> Node:
    function, defaults = _ACTIVATIONS[node.op_type]
    parameters = tuple(node.attribute(name, default) for name, default in defaults.items())
    return elementwise(function, node[0], parameters=parameters)


@converts(*_FOLDS)
def _fold(node: OnnxNode) -> Node:
    total = functools.reduce(functools.partial(elementwise, _FOLDS[node.op_type]), node.operands)
    return total / len(node.operands) if node.op_type == "Mean" else total


@converts("Pow")
def _power(node: OnnxNode) -> Node:
    return elementwise("power", node[0], cast(node[1], node[0].dtype))


@converts("Reciprocal")
def _reciprocal(node: OnnxNode) -> Node:
    return 1 / node[0]


@converts("Selu")
def _selu(node: OnnxNode) -> Node:
    alpha = node.attribute("alpha", 1.6732632423543772)
    return elementwise("elu", node[0], parameters=(alpha,)) * node.attribute(
        "gamma", 1.0507009873554805
    )


@converts("Softsign")
def _softsign(node: OnnxNode) -> Node:
    return node[0] / (1 + elementwise("abs", node[0]))


@converts("Mish")
def _mish(node: OnnxNode) -> Node:
    return node[0] * elementwise("tanh", elementwise("softplus", node[0]))


@converts("Swish")
def _swish(node: OnnxNode) -> Node:
    return node[0] * elementwise("sigmoid", node[0] * node.attribute("alpha", 1.0))


@converts("Gelu")
def _gelu(node: OnnxNode) -> Node:
    exact = node.attribute("approximate", "none") == "none"
    return elementwise("gelu" if exact else "gelu_tanh", node[0])


@converts("Clip")
def _clip(node: OnnxNode) -> Node:
    x, bounds = node[0], (node.optional(1), node.optional(2))
    if x.type.is_float and all(b is None or node.evaluate(b) is not None for b in bounds):
        low, high = node.numbers("min", 1, -math.inf), node.numbers("max", 2, math.inf)
        limits = tuple(limit[0] if isinstance(limit, list) else limit for limit in (low, high))
        return elementwise("clip", x, parameters=limits)
    for function, bound in zip(("maximum", "minimum"), bounds, strict=True):
        x = x if bound is None else elementwise(function, x, movement.reshape(bound, ()))
    return x


@converts("Where")
def _where(node: OnnxNode) -> Node:
    return where(node[0], node[1], node[2])


@converts("Cast")
def _cast(node: OnnxNode) -> Node:
    return cast(node[0], dtype_of(node.attribute("to")))


@converts("CastLike")
def _cast_like(node: OnnxNode) -> Node:
    return cast(node[0], node[1].dtype)


def _reduce(function: str, node: OnnxNode, x: Node) -> Node:
    axes = node.numbers("axes", 1, [])
    everything = not axes and not node.attribute("noop_with_empty_axes", 0)
    return reduction.reduce(
        function, x, None if everything else axes, node.attribute("keepdims", 1)
    )


@converts(*_REDUCTIONS)
def _reduction(node: OnnxNode) -> Node:
    return _reduce(node.op_type.removeprefix("Reduce").lower(), node, node[0])


@converts("ReduceL1")
def _reduce_l1(node: OnnxNode) -> Node:
    return _reduce("sum", node, elementwise("abs", node[0]))


@converts("ReduceL2", "ReduceSumSquare")
def _reduce_squares(node: OnnxNode) -> Node:
    total = _reduce("sum", node, node[0] * node[0])
    return elementwise("sqrt", total) if node.op_type == "ReduceL2" else total


@converts("ArgMax", "ArgMin")
def _arg_reduction(node: OnnxNode) -> Node:
    function = node.op_type.removeprefix("Arg").lower()
    keepdims, last = node.attribute("keepdims", 1), node.attribute("select_last_index", 0)
    return reduction.arg_reduce(function, node[0], node.attribute("axis", 0), keepdims, last)


@converts("Softmax", "LogSoftmax")
def _softmax(node: OnnxNode) -> Node:
    x, log = node[0], node.op_type == "LogSoftmax"
    axis = normalize_axis(node.attribute("axis", -1 if node.opset >= 13 else 1), x.type.rank)
    if node.opset >= 13 or math.prod(x.shape[axis + 1 :]) == 1:
        return reduction.softmax(x, axis, log)
    # Before opset 13, a row is all that lies from the axis on.
    return movement.reshape(reduction.softmax(movement.flatten(x, axis), 1, log), x.shape)


@converts("MatMul")
def _matmul(node: OnnxNode) -> Node:
    return matmul.matmul(node[0], node[1])


@converts("Gemm")
def _gemm(node: OnnxNode) -> Node:
    left = movement.transpose(node[0]) if node.attribute("transA", 0) else node[0]
    right = movement.transpose(node[1]) if node.attribute("transB", 0) else node[1]
    if (left.type.rank, right.type.rank) != (2, 2):
        raise ModelError(f"It takes matrices, not {left.shape} and {right.shape}.")
    alpha, beta, bias = node.attribute("alpha", 1.0), node.attribute("beta", 1.0), node.optional(2)
    product = matmul.matmul(left, right)
    product = product if alpha == 1 else product * alpha
    if bias is None or beta == 0:
        return product
    return product + (bias if beta == 1 else bias * beta)
