"""Converters for MediaPipe's custom layers."""

import struct

import numpy as np

from clmlc.errors import ModelError
from clmlc.frontends.tflite.arithmetic import fused_activation
from clmlc.frontends.tflite.layers import spread
from clmlc.frontends.tflite.registry import TfliteNode, converts
from clmlc.graph import Node, constant, elementwise
from clmlc.ops.cast_and_select import Cast, cast, where
from clmlc.ops.gather import iota
from clmlc.ops.movement import pad, slice_axes, transpose
from clmlc.ops.pooling import Pool
from clmlc.ops.tabulated_windows import nearest
from clmlc.ops.window import same_padding

CUSTOM_OPS = ("Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D")
_SAME = 1
_MOST_TAPS = 256
_MARGIN = 0.1
"""MediaPipe adds it to a tap's number, which it keeps in a float."""


def _options(node: TfliteNode, count: int) -> tuple[int, ...]:
    """A C struct: the padding, the strides across and down, a pool's size and its activation."""
    if len(node.operator.custom_options) < struct.calcsize(f"<{count}i"):
        raise ModelError("Its padding and strides are missing.")
    return struct.unpack_from(f"<{count}i", node.operator.custom_options)


@converts("Convolution2DTransposeBias")
def _conv_transpose(node: TfliteNode) -> Node:
    mode, across, down = _options(node, 3)
    x, weight, strides = node[0], transpose(node[1], (0, 3, 1, 2)), (down, across)
    before, space = [], []
    for axis, (stride, size) in enumerate(zip(strides, weight.shape[2:], strict=True), 1):
        full = (x.shape[axis] - 1) * stride + size
        extent = x.shape[axis] * stride if mode == _SAME else full
        # As in LiteRT, the result's shape in the file decides.
        if (source := node.operator.inputs[0]) and source.shape[axis] == x.shape[axis]:
            extent = node.operator.outputs[0].shape[axis]
        before.append(max(full - extent, 0) // 2)
        space.append(extent)
    return node.with_bias(spread(x, weight, strides, (1, 1), tuple(before), space), 2)


@converts("MaxPoolingWithArgmax2D")
def _max_pool(node: TfliteNode) -> list[Node]:
    """The maxima, and which tap of each window, row by row, is the first to have it."""
    mode, across, down, width, height, activation = _options(node, 6)
    x, size, strides = node[0], (height, width), (down, across)
    if height * width > _MOST_TAPS:
        raise ModelError(f"Its window has more than the limit of {_MOST_TAPS} elements.")
    space = x.shape[1:-1]
    padding = same_padding(space, size, strides, (1, 1)) if mode == _SAME else ((0, 0), (0, 0))
    pool = Pool(
        function="max",
        size=size,
        strides=strides,
        padding=padding,
        dilation=(1, 1),
        channels_last=True,
    )
    peaks = pool(x)
    padded = pad(x, [(0, 0), *padding, (0, 0)], constant(np.nan, x.dtype))
    first = constant(0, "int32")
    for (row, column), seen in reversed(list(pool.tap_slices(size, peaks.shape[1:-1]))):
        tap = slice_axes(padded, {1: seen[2], 2: seen[3]})
        first = where(
            elementwise("equal", tap, peaks), constant(row * width + column, "int32"), first
        )
    return [fused_activation(peaks, activation), cast(first, "float32") + _MARGIN]


@converts("MaxUnpooling2D")
def _max_unpool(node: TfliteNode) -> Node:
    _, across, down, width, height = _options(node, 5)
    x, taps = node[0], node[1]
    if (across, down) != (width, height) or taps.type != x.type:
        raise ModelError("It needs strides of the window's size, and a float tap for each element.")
    # The pool's own integers need no check.
    is_pooled = taps.op.name == "add" and isinstance(taps.args[0].op, Cast)
    if is_pooled and taps.args[1].is_constant and (taps.args[1].value == np.float32(_MARGIN)).all():
        taps = taps.args[0].args[0]
    taps = node.guards.indices(cast(taps, "int32"), height * width, from_end=False)
    for axis, size in ((1, height), (2, width)):
        sources = np.arange(x.shape[axis]).repeat(size)
        x, taps = nearest(x, axis, sources), nearest(taps, axis, sources)
    rows, columns = (elementwise("fmod", iota(x.shape, a), n) for a, n in ((1, height), (2, width)))
    return where(elementwise("equal", taps, rows * width + columns), x, 0)
