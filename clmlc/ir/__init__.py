"""A builder for graphs, with Relay's names.

    x = ir.var("x", shape=(1, 4, 8, 8))
    y = ir.nn.relu(ir.nn.conv2d(x, ir.const(weights), padding=1))
    function = ir.Function([x], y)

Every value is typed as it is made, so a mistake raises `clmlc.Error` on its own line.
"""

from clmlc.graph import Function
from clmlc.graph import Node as Value
from clmlc.graph.verifier import verify
from clmlc.ir import image, nn, sparse
from clmlc.ir.tensor import (
    abs,
    add,
    argmax,
    argmin,
    broadcast_to,
    cast,
    ceil,
    clip,
    concatenate,
    cos,
    divide,
    equal,
    erf,
    exp,
    expand_dims,
    floor,
    greater,
    greater_equal,
    less,
    less_equal,
    log,
    logical_and,
    logical_not,
    logical_or,
    matmul,
    max,
    maximum,
    mean,
    min,
    minimum,
    multiply,
    negative,
    power,
    prod,
    reshape,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    split,
    sqrt,
    squeeze,
    strided_slice,
    subtract,
    sum,
    take,
    tanh,
    transpose,
    where,
)
from clmlc.ir.values import Tuple, const, free_vars, interpret, named, var

__all__ = [
    "Function", "Tuple", "Value", "abs", "add", "argmax", "argmin", "broadcast_to", "cast", "ceil",
    "clip", "concatenate", "const", "cos", "divide", "equal", "erf", "exp", "expand_dims", "floor",
    "free_vars", "greater", "greater_equal", "image", "interpret", "less", "less_equal", "log",
    "logical_and", "logical_not", "logical_or", "matmul", "max", "maximum", "mean", "min",
    "minimum", "multiply", "named", "negative", "nn", "power", "prod", "reshape", "round", "rsqrt",
    "sigmoid", "sign", "sin",
    "sparse", "split", "sqrt", "squeeze", "strided_slice", "subtract", "sum",
    "take", "tanh", "transpose", "var", "verify", "where",
]  # fmt: skip
