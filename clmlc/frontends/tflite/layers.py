"""Converters for convolution, pooling and resizing. All of them stay channels-last."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clmlc.frontends.tflite.quantization import averaged
from clmlc.frontends.tflite.registry import TfliteNode, converts
from clmlc.graph import Node, Shape, constant, elementwise
from clmlc.graph.interpreter import check_table_size
from clmlc.ops.cast_and_select import cast
from clmlc.ops.convolution import Conv, ConvTranspose
from clmlc.ops.movement import pad_axis, reshape, slice_axes, transpose
from clmlc.ops.pooling import Pool
from clmlc.ops.reduction import reduce
from clmlc.ops.resize import Resample, Resize, scales_between
from clmlc.ops.tabulated_windows import nearest
from clmlc.ops.window import same_padding

_SAME = 0
_PARTS_OF_A_PIXEL = 1024
_WIDEST_UNROLLED_RADIUS = 16


def _strides(node: TfliteNode, rank: int) -> Shape:
    return tuple(node.option(f"Stride{axis}") for axis in "DHW"[-rank:])


def _dilation(node: TfliteNode, rank: int) -> Shape:
    return tuple(node.option(f"Dilation{axis}Factor") or 1 for axis in "DHW"[-rank:])


def _window(node: TfliteNode, kernel: Shape) -> dict[str, Any]:
    strides, dilation = _strides(node, len(kernel)), _dilation(node, len(kernel))
    padding = ((0, 0),) * len(kernel)
    if node.option("Padding") == _SAME:
        padding = same_padding(node[0].shape[1:-1], kernel, strides, dilation)
    return {"strides": strides, "padding": padding, "dilation": dilation, "channels_last": True}


_FILTER_ORDERS = {
    "CONV_2D": (0, 3, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
}


@converts(*_FILTER_ORDERS)
def _conv(node: TfliteNode) -> Node:
    x, weight = node[0], transpose(node.weights(1), _FILTER_ORDERS[node.op_type])
    op = Conv(groups=x.shape[-1] // weight.shape[1], **_window(node, weight.shape[2:]))
    return node.with_bias(op(x, cast(weight, x.dtype)), 2)


def spread(
    x: Node, weight: Node, strides: Shape, dilation: Shape, before: Shape, space: Sequence[int]
) -> Node:
    """A transposed convolution, cut to `space`."""
    sides = zip(x.shape[1:-1], strides, weight.shape[2:], dilation, before, space, strict=True)
    padding = tuple((cut, (n - 1) * s + (k - 1) * d + 1 - cut - m) for n, s, k, d, cut, m in sides)
    op = ConvTranspose(strides=strides, padding=padding, dilation=dilation, channels_last=True)
    return op(x, cast(weight, x.dtype))


@converts("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def _conv_transpose(node: TfliteNode) -> Node:
    weight = transpose(node.weights(1), (0, 3, 1, 2) if node[1].type.rank == 4 else (3, 4, 0, 1, 2))
    space, kernel = tuple(node.ints(0)[1:-1]), weight.shape[2:]
    strides, dilation = _strides(node, len(kernel)), _dilation(node, len(kernel))
    padding = same_padding(space, kernel, strides, dilation)
    before = tuple(first if node.option("Padding") == _SAME else 0 for first, _ in padding)
    return node.with_bias(spread(node[2], weight, strides, dilation, before, space), 3, data=2)


def _pool(node: TfliteNode, function: str, x: Node) -> Node:
    size = (node.option("FilterHeight"), node.option("FilterWidth"))
    window = _window(node, size)
    if size == x.shape[1:-1] and not any(map(any, window["padding"])):
        return reduce("max" if function == "max" else "mean", x, (1, 2), keepdims=True)
    return Pool(function=function, size=size, **window)(x)


@converts("MAX_POOL_2D", picks=True)
def _max_pool(node: TfliteNode) -> Node:
    return _pool(node, "max", node[0])


@converts("AVERAGE_POOL_2D")
def _average_pool(node: TfliteNode) -> Node:
    return averaged(lambda x: _pool(node, "avg", x), node[0])


@converts("L2_POOL_2D")
def _l2_pool(node: TfliteNode) -> Node:
    return elementwise("sqrt", _pool(node, "avg", node[0] * node[0]))


@converts("LOCAL_RESPONSE_NORMALIZATION")
def _local_response_normalization(node: TfliteNode) -> Node:
    x = node[0]
    channels, radius = x.shape[-1], min(node.option("Radius"), x.shape[-1])
    size = 2 * radius + 1
    if radius <= _WIDEST_UNROLLED_RADIUS:
        squares = pad_axis(x * x, -1, (radius, radius))
        parts = [slice_axes(squares, {-1: slice(n, n + channels)}) for n in range(size)]
        total = sum(parts[1:], parts[0])
    else:
        mean = Pool(
            function="avg",
            size=(size,),
            strides=(1,),
            padding=((radius, radius),),
            dilation=(1,),
            count_include_pad=True,
        )
        total = reshape(mean(reshape(x * x, (-1, 1, channels))), x.shape) * size
    base = total * node.option("Alpha") + node.option("Bias")
    return x * elementwise("power", base, -node.option("Beta"))


@converts("RESIZE_BILINEAR")
def _resize_bilinear(node: TfliteNode) -> Node:
    x = node[0]
    shape = (x.shape[0], *node.ints(1), x.shape[-1])
    coordinates = "half_pixel" if node.option("HalfPixelCenters") else "asymmetric"
    coordinates = "align_corners" if node.option("AlignCorners") else coordinates
    resize = Resize(shape, scales_between(x.shape, shape), "linear", coordinates)
    if x.dtype not in ("int8", "int16"):
        return averaged(resize, x)
    resize.infer(x.type)
    tables = [t for axis in (1, 2) for t in _fixed_point_taps(node, x.shape[axis], shape[axis])]
    return averaged(lambda real: Resample((1, 2), (2, 2))(real, *tables), x)


def _fixed_point_taps(node: TfliteNode, extent: int, count: int) -> tuple[Node, Node]:
    """On signed integers LiteRT moves by whole 1024ths of a pixel, and so drifts along a row."""
    ends = bool(node.option("AlignCorners")) and count > 1
    stride = (_PARTS_OF_A_PIXEL * (extent - ends) + (count - ends) // 2) // (count - ends)
    start = (stride - _PARTS_OF_A_PIXEL) // 2 if node.option("HalfPixelCenters") else 0
    first, parts = np.divmod(start + stride * np.arange(count), _PARTS_OF_A_PIXEL)
    positions = np.stack([first, first + 1], 1).clip(0, extent - 1)
    weights = np.stack([_PARTS_OF_A_PIXEL - parts, parts], 1) / _PARTS_OF_A_PIXEL
    return constant(positions, "int32"), constant(weights, "float32")


@converts("RESIZE_NEAREST_NEIGHBOR", picks=True)
def _resize_nearest(node: TfliteNode) -> Node:
    x, aligned = node[0], bool(node.option("AlignCorners"))
    for axis, count in zip((1, 2), node.ints(1), strict=True):
        check_table_size(count)
        extent, ends = x.shape[axis], aligned and count > 1
        # In float32, as in LiteRT: its rounding decides which neighbour is the nearest.
        scale = np.float32(extent - ends) / np.float32(count - ends)
        centres = (np.arange(count, dtype="f") + node.option("HalfPixelCenters") / 2) * scale
        x = nearest(x, axis, np.floor(centres.astype(float) + aligned / 2))
    return x
