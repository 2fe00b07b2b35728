"""Quantised ops, with the signatures of `relay.qnn.op`. Sums of products are exact, in int32."""

import sys
from collections.abc import Callable, Sequence
from typing import Literal

from clmlc.errors import ModelError
from clmlc.expr.spans import LIMITS
from clmlc.graph import Node, constant, elementwise
from clmlc.ir import convolutions, layouts, pools
from clmlc.ir.arguments import DType, Ints, OwnType, known_value
from clmlc.ir.expression import builder, builder_named
from clmlc.ops import movement, quantization, reduction
from clmlc.ops.cast_and_select import cast
from clmlc.ops.integer_products import Factor, exact_product
from clmlc.ops.normalization import along_axis

__all__ = [
    "abs", "add", "avg_pool2d", "batch_matmul", "concatenate", "conv2d", "conv2d_transpose",
    "dense", "dequantize", "erf", "exp", "hardswish", "leaky_relu", "log", "mul", "quantize",
    "requantize", "rsqrt", "sigmoid", "softmax", "sqrt", "subtract", "tanh",
]  # fmt: skip

op = sys.modules[__name__]
_LARGEST_INT32 = 2.0**31 - 128
"""That a float32 holds."""


def _per_channel(parameter: Node, data: Node, axis: int, dtype: str) -> Node:
    parameter = cast(parameter, dtype)
    if parameter.type.size == 1:
        return movement.reshape(parameter, ())
    return along_axis(parameter, data, axis)


def _zero_point(zero_point: Node, data: Node, axis: int, dtype: str) -> Node:
    if "int" not in dtype:
        raise ModelError(f"quantised values are integers, not {dtype}.")
    known, (low, high) = known_value(zero_point), LIMITS[dtype]
    if known is not None and ((known < low) | (known > high) | (known % 1 != 0)).any():
        raise ModelError(f"the zero point {known} is no {dtype}.")
    return _per_channel(zero_point, data, axis, dtype)


@builder
def quantize(
    data: Node,
    output_scale: OwnType,
    output_zero_point: OwnType,
    axis: int = -1,
    out_dtype: DType = "int8",
) -> Node:
    scale = _per_channel(output_scale, data, axis, "float32")
    zero = _zero_point(output_zero_point, data, axis, out_dtype)
    if out_dtype != "int32":
        return quantization.quantize(data, scale, zero)
    steps = elementwise("round", cast(data, "float32") / scale) + cast(zero, "float32")
    return cast(elementwise("clip", steps, parameters=(-(2.0**31), _LARGEST_INT32)), "int32")


@builder
def dequantize(
    data: Node,
    input_scale: OwnType,
    input_zero_point: OwnType,
    axis: int = -1,
    out_dtype: DType = "float32",
) -> Node:
    if "float" not in out_dtype:
        raise ModelError(f"out_dtype must be float32 or float16, not {out_dtype!r}.")
    scale = _per_channel(input_scale, data, axis, "float32")
    zero = _zero_point(input_zero_point, data, axis, data.dtype)
    return cast(quantization.dequantize(data, scale, zero), out_dtype)


@builder
def requantize(
    data: Node,
    input_scale: OwnType,
    input_zero_point: OwnType,
    output_scale: OwnType,
    output_zero_point: OwnType,
    axis: int = -1,
    rounding: Literal["None", "UPWARD", "TONEAREST"] = "None",
    compute_dtype: Literal["None", "int64", "float32", "float64"] = "None",
    out_dtype: DType = "int8",
) -> Node:
    """In float32, whatever `compute_dtype` is. Halves go up, or with `TONEAREST` away from zero."""
    steps = dequantize(data, input_scale, input_zero_point, axis)
    steps /= _per_channel(output_scale, data, axis, "float32")
    if rounding == "TONEAREST":
        steps = elementwise("trunc", steps + elementwise("sign", steps) * 0.5)
    else:
        steps = elementwise("floor", steps + 0.5)
    return quantize(steps, constant(1, "float32"), output_zero_point, axis, out_dtype)


def _unary(name: str, formula: str = "") -> Callable[..., Node]:
    @builder_named(name)
    def build(
        x: Node,
        scale: OwnType,
        zero_point: OwnType,
        output_scale: OwnType,
        output_zero_point: OwnType,
    ) -> Node:
        result = elementwise(formula or name, dequantize(x, scale, zero_point))
        return quantize(result, output_scale, output_zero_point, out_dtype=x.dtype)

    return build


abs, erf, exp, log = map(_unary, ("abs", "erf", "exp", "log"))
sqrt, rsqrt, sigmoid, tanh = map(_unary, ("sqrt", "rsqrt", "sigmoid", "tanh"))
hardswish = _unary("hardswish", "hard_swish")


@builder
def leaky_relu(
    x: Node,
    alpha: float,
    input_scale: OwnType,
    input_zero_point: OwnType,
    output_scale: OwnType,
    output_zero_point: OwnType,
) -> Node:
    real = dequantize(x, input_scale, input_zero_point)
    result = elementwise("leaky_relu", real, parameters=(alpha,))
    return quantize(result, output_scale, output_zero_point, out_dtype=x.dtype)


@builder
def softmax(
    x: Node,
    scale: OwnType,
    zero_point: OwnType,
    output_scale: OwnType,
    output_zero_point: OwnType,
    axis: int = -1,
) -> Node:
    result = reduction.softmax(dequantize(x, scale, zero_point), axis)
    return quantize(result, output_scale, output_zero_point, out_dtype=x.dtype)


@builder
def avg_pool2d(
    data: Node,
    input_scale: OwnType,
    input_zero_point: OwnType,
    output_scale: OwnType,
    output_zero_point: OwnType,
    pool_size: Ints,
    strides: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str = "NHWC",
    out_layout: str = "",
) -> Node:
    real = dequantize(data, input_scale, input_zero_point, layout.find("C"))
    window = (pool_size, strides, dilation, padding)
    result = pools.avg_pool2d(real, *window, layout, out_layout, ceil_mode, count_include_pad)
    axis = (out_layout or layout).find("C")
    return quantize(result, output_scale, output_zero_point, axis, data.dtype)


def _binary(name: str, formula: str) -> Callable[..., Node]:
    @builder_named(name)
    def build(
        lhs: Node,
        rhs: Node,
        lhs_scale: OwnType,
        lhs_zero_point: OwnType,
        rhs_scale: OwnType,
        rhs_zero_point: OwnType,
        output_scale: OwnType,
        output_zero_point: OwnType,
        lhs_axis: int = -1,
        rhs_axis: int = -1,
    ) -> Node:
        left = dequantize(lhs, lhs_scale, lhs_zero_point, lhs_axis)
        result = elementwise(formula, left, dequantize(rhs, rhs_scale, rhs_zero_point, rhs_axis))
        return quantize(result, output_scale, output_zero_point, out_dtype=lhs.dtype)

    return build


add, subtract, mul = map(_binary, ("add", "subtract", "mul"), ("add", "subtract", "multiply"))


@builder
def concatenate(
    data: Sequence[Node],
    input_scales: Sequence[OwnType],
    input_zero_points: Sequence[OwnType],
    output_scale: OwnType,
    output_zero_point: OwnType,
    axis: int,
) -> Node:
    if not len(data) == len(input_scales) == len(input_zero_points):
        raise ModelError("each part needs a scale and a zero point.")
    parts = [
        requantize(x, scale, zero, output_scale, output_zero_point, out_dtype=x.dtype)
        for x, scale, zero in zip(data, input_scales, input_zero_points, strict=True)
    ]
    return movement.concatenate(parts, axis)


def _factor(x: Node, zero_point: Node, axis: int, *summed: int) -> Factor:
    """`axis` is that of the zero points."""
    return Factor(x, _zero_point(zero_point, x, axis, x.dtype), summed)


def _image(data: Node, zero_point: Node, layout: str) -> Factor:
    return _factor(data, zero_point, layout.find("C"), layout.find("C"))


@builder
def conv2d(
    data: Node,
    kernel: OwnType,
    input_zero_point: OwnType,
    kernel_zero_point: OwnType,
    input_scale: OwnType,
    kernel_scale: OwnType,
    kernel_size: Ints | None,
    channels: int | None,
    strides: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    out_layout: str = "",
    out_dtype: DType = "int32",
) -> Node:
    """The result's scale is the product of the two scales, and its zero point is 0."""
    ordered = layouts.transform(kernel, kernel_layout, "OIHW")
    window = (strides, padding, dilation, groups, channels, kernel_size)
    result = exact_product(
        lambda x, w: convolutions.conv2d(x, w, *window, data_layout, "OIHW", out_layout),
        _image(data, input_zero_point, data_layout),
        _factor(ordered, kernel_zero_point, 0, 1, 2, 3),
        groups,
    )
    return cast(result, out_dtype or "int32")


@builder
def conv2d_transpose(
    data: Node,
    weight: OwnType,
    input_zero_point: OwnType,
    kernel_zero_point: OwnType,
    input_scale: OwnType,
    kernel_scale: OwnType,
    strides: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    channels: int | None = None,
    kernel_size: Ints | None = None,
    data_layout: str = "NCHW",
    kernel_layout: str = "IOHW",
    out_layout: str = "",
    output_padding: Ints = 0,
    out_dtype: DType = "int32",
) -> Node:
    ordered = layouts.transform(weight, kernel_layout, "IOHW")
    window = (strides, padding, dilation, groups, channels, kernel_size)
    rest = (data_layout, "IOHW", out_layout, output_padding)
    result = exact_product(
        lambda x, w: convolutions.conv2d_transpose(x, w, *window, *rest),
        _image(data, input_zero_point, data_layout),
        _factor(ordered, kernel_zero_point, 1, 0, 2, 3),
        groups,
    )
    return cast(result, out_dtype or "int32")


@builder
def dense(
    data: Node,
    weight: OwnType,
    input_zero_point: OwnType,
    kernel_zero_point: OwnType,
    input_scale: OwnType,
    kernel_scale: OwnType,
    units: int | None,
    out_dtype: DType = "int32",
) -> Node:
    x, filters = _factor(data, input_zero_point, -1, -1), _factor(weight, kernel_zero_point, 0, -1)
    result = exact_product(lambda a, w: convolutions.dense(a, w, units), x, filters)
    return cast(result, out_dtype or "int32")


@builder
def batch_matmul(
    x: Node,
    y: OwnType,
    x_zero_point: OwnType,
    y_zero_point: OwnType,
    x_scale: OwnType,
    y_scale: OwnType,
    out_dtype: DType = "int32",
) -> Node:
    left, right = _factor(x, x_zero_point, -2, -1), _factor(y, y_zero_point, -2, -1)
    return cast(exact_product(convolutions.batch_matmul, left, right), out_dtype or "int32")
