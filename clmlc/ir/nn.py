"""Neural-network layers, with the signatures of `relay.nn`."""

from collections.abc import Callable, Sequence

from clmlc.errors import ModelError
from clmlc.graph import Node, as_nodes, elementwise
from clmlc.ir import layouts
from clmlc.ir.layouts import Ints
from clmlc.ir.values import dtype_name
from clmlc.ops import matmul, movement, normalization, reduction
from clmlc.ops.cast_and_select import cast
from clmlc.ops.convolution import Conv, ConvTranspose, Filter, outputs_first
from clmlc.ops.pooling import Pool
from clmlc.ops.resize import Resize, scales_between

__all__ = [
    "avg_pool2d", "batch_flatten", "batch_matmul", "batch_norm", "bias_add", "conv1d", "conv2d",
    "conv2d_transpose", "dense", "depth_to_space", "global_avg_pool2d", "global_max_pool2d",
    "leaky_relu", "log_softmax", "max_pool2d", "pad", "prelu", "relu", "softmax", "upsampling",
]  # fmt: skip


def _convolution(space: str) -> Callable[..., Node]:
    """The layer for these spatial axes."""

    def build(
        data: Node,
        weight: Node,
        strides: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        channels: int | None = None,
        kernel_size: Ints | None = None,
        data_layout: str = f"NC{space}",
        kernel_layout: str = f"OI{space}",
        out_layout: str = "",
        out_dtype: str = "",
    ) -> Node:
        """`padding` is one number, one for each axis, or all the starts and then all the ends."""
        window = layouts.window(len(space), strides, padding, dilation, data_layout)
        op = Conv(groups=groups, **window)
        data, weight = as_nodes(data, weight)
        weight = layouts.reorder_kernel(weight, kernel_layout, f"OI{space}")
        is_depthwise = groups > 1 and data.type.rank == 4 and groups == data.shape[op.channel_axis]
        if is_depthwise and weight.shape[0] == groups:
            # Relay writes a depthwise filter as (channels, multiplier, height, width).
            weight = movement.reshape(weight, (-1, 1, *weight.shape[2:]))
        return _filter(op, data, weight, channels, kernel_size, out_layout, out_dtype)

    build.__name__ = build.__qualname__ = f"conv{len(space)}d"
    return build


conv1d, conv2d = _convolution("W"), _convolution("HW")


def conv2d_transpose(
    data: Node,
    weight: Node,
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
    out_dtype: str = "",
) -> Node:
    window = layouts.window(2, strides, padding, dilation, data_layout)
    growth = layouts.per_axis(output_padding, 2, "output_padding")
    window["padding"] = tuple(
        (a, b - g) for (a, b), g in zip(window["padding"], growth, strict=True)
    )
    data, weight = as_nodes(data, weight)
    weight = outputs_first(layouts.reorder_kernel(weight, kernel_layout, "IOHW"), groups)
    op = ConvTranspose(groups=groups, **window)
    return _filter(op, data, weight, channels, kernel_size, out_layout, out_dtype)


def _filter(
    op: Filter,
    data: Node,
    weight: Node,
    channels: int | None,
    kernel_size: Ints | None,
    out_layout: str,
    out_dtype: str,
) -> Node:
    rank, kernel = len(op.strides), weight.shape[2:]
    stated = kernel if kernel_size is None else layouts.per_axis(kernel_size, rank, "kernel_size")
    if channels not in (None, weight.shape[0]) or stated != kernel:
        raise ModelError(
            f"{op.name}: channels={channels} and kernel_size={kernel_size} disagree with the "
            f"weights, which have {weight.shape[0]} outputs and a kernel of {kernel}."
        )
    if out_layout and layouts.is_channels_last(out_layout, rank) != op.channels_last:
        raise ModelError(f"{op.name}: out_layout must equal data_layout. Add a transpose.")
    return op(*_widened(data, weight, out_dtype))


def _widened(data: Node, weight: Node, out_dtype: str) -> list[Node]:
    return [cast(x, dtype_name(out_dtype)) if out_dtype else x for x in (data, weight)]


def dense(data: Node, weight: Node, units: int | None = None, out_dtype: str = "") -> Node:
    """`weight` is (units, inputs)."""
    data, weight = _widened(data, as_nodes(data, weight)[1], out_dtype)
    if weight.type.rank != 2 or units not in (None, weight.shape[0]):
        raise ModelError(f"dense: weights of shape {weight.shape} are not (units, inputs).")
    return matmul.matmul(data, movement.transpose(weight))


def batch_matmul(
    tensor_a: Node,
    tensor_b: Node,
    out_dtype: str = "",
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Node:
    left, right = _widened(tensor_a, tensor_b, out_dtype)
    return matmul.matmul(
        movement.swap_last_axes(left) if transpose_a else left,
        movement.swap_last_axes(right) if transpose_b else right,
    )


def bias_add(data: Node, bias: Node, axis: int = 1) -> Node:
    return data + normalization.along_axis(as_nodes(data, bias)[1], data, axis)


def batch_norm(
    data: Node,
    gamma: Node,
    beta: Node,
    moving_mean: Node,
    moving_var: Node,
    axis: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Node, Node, Node]:
    """As in Relay, the normalised data is element 0 of the result."""
    data, gamma, beta, mean, variance = as_nodes(data, gamma, beta, moving_mean, moving_var)
    return (
        normalization.batch_norm(data, gamma, beta, mean, variance, axis, epsilon),
        mean,
        variance,
    )


def relu(data: Node) -> Node:
    return elementwise("relu", data)


def leaky_relu(data: Node, alpha: float = 0.01) -> Node:
    return elementwise("leaky_relu", data, parameters=(alpha,))


def prelu(data: Node, alpha: Node, axis: int = 1) -> Node:
    return elementwise("prelu", data, normalization.along_axis(alpha, data, axis))


def softmax(data: Node, axis: int = -1) -> Node:
    return reduction.softmax(data, axis)


def log_softmax(data: Node, axis: int = -1) -> Node:
    return reduction.softmax(data, axis, log=True)


def max_pool2d(
    data: Node,
    pool_size: Ints = 1,
    strides: Ints = 1,
    dilation: Ints = 1,
    padding: Ints = 0,
    layout: str = "NCHW",
    *,
    ceil_mode: bool = False,
) -> Node:
    size = layouts.per_axis(pool_size, 2, "pool_size")
    window = layouts.window(2, strides, padding, dilation, layout)
    return Pool(function="max", size=size, ceil_mode=ceil_mode, **window)(data)


def avg_pool2d(
    data: Node,
    pool_size: Ints = 1,
    strides: Ints = 1,
    dilation: Ints = 1,
    padding: Ints = 0,
    layout: str = "NCHW",
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Node:
    return Pool(
        function="avg",
        size=layouts.per_axis(pool_size, 2, "pool_size"),
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        **layouts.window(2, strides, padding, dilation, layout),
    )(data)


def global_avg_pool2d(data: Node, layout: str = "NCHW") -> Node:
    return reduction.reduce("mean", data, layouts.spatial_axes(data, layout), keepdims=True)


def global_max_pool2d(data: Node, layout: str = "NCHW") -> Node:
    return reduction.reduce("max", data, layouts.spatial_axes(data, layout), keepdims=True)


def batch_flatten(data: Node) -> Node:
    return movement.flatten(data, 1)


def pad(
    data: Node,
    pad_width: Sequence[Sequence[int]],
    pad_value: Node | float = 0,
    pad_mode: str = "constant",
) -> Node:
    return movement.pad(data, pad_width, as_nodes(data, pad_value)[1], pad_mode)


def depth_to_space(data: Node, block_size: int, layout: str = "NCHW", mode: str = "DCR") -> Node:
    op = movement.DepthToSpace(block_size, mode)
    if layouts.is_channels_last(layout):
        return movement.transpose(op(movement.transpose(data, (0, 3, 1, 2))), (0, 2, 3, 1))
    return op(data)


def upsampling(
    data: Node,
    scale_h: float = 1,
    scale_w: float = 1,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
) -> Node:
    factors = dict(zip(layouts.spatial_axes(data, layout), (scale_h, scale_w), strict=True))
    shape = tuple(round(extent * factors.get(axis, 1)) for axis, extent in enumerate(data.shape))
    coordinates = "align_corners" if align_corners else "asymmetric"
    rounding = "round_prefer_ceil" if align_corners else "floor"
    scales = scales_between(data.shape, shape)
    return Resize(shape, scales, layouts.resize_method(method), coordinates, rounding)(data)
