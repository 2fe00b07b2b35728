"""Converters for convolution, pooling, normalisation and resizing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from clmlc.errors import ModelError, unknown
from clmlc.frontends.onnx.registry import OnnxNode, converts
from clmlc.graph import Node, Shape, constant
from clmlc.ops import normalization, reduction
from clmlc.ops.checks import normalize_axis
from clmlc.ops.convolution import Conv, ConvTranspose, outputs_first
from clmlc.ops.pooling import Pool
from clmlc.ops.resize import Resize
from clmlc.ops.window import same_padding

_AUTO_PADS = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


def _window(node: OnnxNode, kernel: Shape) -> dict[str, Any]:
    rank, mode = len(kernel), node.attribute("auto_pad", "NOTSET")
    strides = tuple(node.attribute("strides", None) or [1] * rank)
    dilation = tuple(node.attribute("dilations", None) or [1] * rank)
    if mode not in _AUTO_PADS:
        raise ModelError(unknown("auto_pad", mode, _AUTO_PADS))
    pads = (mode != "VALID" and node.attribute("pads", None)) or [0] * 2 * rank
    padding = tuple(zip(pads[:rank], pads[rank:], strict=True))
    if mode.startswith("SAME"):
        padding = same_padding(node[0].shape[2:], kernel, strides, dilation, mode == "SAME_LOWER")
    return {"strides": strides, "padding": padding, "dilation": dilation}


def _with_bias(result: Node, bias: Node | None) -> Node:
    return result if bias is None else result + normalization.along_axis(bias, result, 1)


@converts("Conv")
def _conv(node: OnnxNode) -> Node:
    op = Conv(groups=node.attribute("group", 1), **_window(node, node[1].shape[2:]))
    return _with_bias(op(node[0], node[1]), node.optional(2))


@converts("ConvTranspose")
def _conv_transpose(node: OnnxNode) -> Node:
    space, kernel, groups = node[0].shape[2:], node[1].shape[2:], node.attribute("group", 1)
    window, mode = _window(node, kernel), node.attribute("auto_pad", "NOTSET")
    growth = node.attribute("output_padding", None) or [0] * len(kernel)
    wanted = node.attribute("output_shape", [])[-len(kernel) :]
    if not wanted and mode.startswith("SAME"):
        wanted = [extent * stride for extent, stride in zip(space, window["strides"], strict=True)]
    padding = []
    for axis, (before, after) in enumerate(window["padding"]):
        if wanted:
            span = (kernel[axis] - 1) * window["dilation"][axis] + 1
            total = window["strides"][axis] * (space[axis] - 1) + growth[axis] + span - wanted[axis]
            before = max(total // 2 if mode == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        padding.append((before, after - growth[axis]))
    op = ConvTranspose(groups=groups, **{**window, "padding": tuple(padding)})
    return _with_bias(op(node[0], outputs_first(node[1], groups)), node.optional(2))


@converts("MaxPool", "AveragePool")
def _pool(node: OnnxNode) -> Node:
    size = tuple(node.attribute("kernel_shape"))
    explicit = node.attribute("auto_pad", "NOTSET") in ("NOTSET", "", "VALID")
    return Pool(
        function="max" if node.op_type == "MaxPool" else "avg",
        size=size,
        ceil_mode=explicit and bool(node.attribute("ceil_mode", 0)),
        count_include_pad=bool(node.attribute("count_include_pad", 0)),
        **_window(node, size),
    )(node[0])


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: OnnxNode) -> Node:
    function = "max" if node.op_type == "GlobalMaxPool" else "mean"
    return reduction.reduce(function, node[0], range(2, node[0].type.rank), keepdims=True)


@converts("BatchNormalization")
def _batch_norm(node: OnnxNode) -> Node:
    if node.attribute("training_mode", 0):
        raise ModelError("It is in training mode. Export the model after calling eval().")
    epsilon = node.attribute("epsilon", 1e-5)
    return normalization.batch_norm(node[0], node[1], node[2], node[3], node[4], 1, epsilon)


@converts("InstanceNormalization")
def _instance_norm(node: OnnxNode) -> Node:
    x, axes = node[0], range(2, node[0].type.rank)
    normal = normalization.normalize(x, axes, node.attribute("epsilon", 1e-5))
    return _with_bias(normal * normalization.along_axis(node[1], x, 1), node[2])


@converts("Dropout")
def _dropout(node: OnnxNode) -> list[Node]:
    if node.optional(2) is not None and node.constant(2).any():
        raise ModelError("It is in training mode. Export the model after calling eval().")
    mask = constant(
        np.broadcast_to(True, node[0].shape), "bool" if node.opset >= 10 else node[0].dtype
    )
    return [node[0], mask]


@converts("Upsample")
def _upsample(node: OnnxNode) -> Node:
    scales = tuple(node.numbers("scales", 1))
    shape = _scaled(node[0].shape, scales)
    method = node.attribute("mode", "nearest").removeprefix("bi")
    # Old exporters rely on these roundings, which onnxruntime applies.
    rounding = "floor" if min(scales) >= 1 else "ceil"
    return Resize(shape, scales, method, "asymmetric", rounding)(node[0])


@converts("Resize")
def _resize(node: OnnxNode) -> Node | Sequence[Node]:
    if node.opset < 11:
        return _upsample(node)
    x = node[0]
    axes = [normalize_axis(a, x.type.rank) for a in node.attribute("axes", range(x.type.rank))]
    extents = [x.shape[axis] for axis in axes]
    sizes = node.numbers("sizes", 3, [])
    if not sizes:
        scales = node.numbers("scales", 2)
        sizes = _scaled(tuple(extents), scales)
    else:
        scales = [size / extent for size, extent in zip(sizes, extents, strict=True)]
        policy = node.attribute("keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
            sizes = [math.floor(scales[0] * extent + 0.5) for extent in extents]
    size_of, scale_of = dict(zip(axes, sizes, strict=True)), dict(zip(axes, scales, strict=True))
    return Resize(
        tuple(size_of.get(axis, extent) for axis, extent in enumerate(x.shape)),
        tuple(scale_of.get(axis, 1.0) for axis in range(x.type.rank)),
        node.attribute("mode", "nearest"),
        node.attribute("coordinate_transformation_mode", "half_pixel"),
        node.attribute("nearest_mode", "round_prefer_floor"),
        node.attribute("cubic_coeff_a", -0.75),
        bool(node.attribute("exclude_outside", 0)),
        bool(node.attribute("antialias", 0)),
    )(x)


def _scaled(shape: Shape, scales: tuple[float, ...]) -> Shape:
    # In float32, as runtimes do it: 10 * 0.7 must be 7.
    return tuple(int(np.float32(n) * np.float32(s)) for n, s in zip(shape, scales, strict=True))
