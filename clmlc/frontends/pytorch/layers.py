"""Converters for convolution, pooling, normalisation, attention and resizing."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from clmlc.errors import ModelError
from clmlc.frontends.pytorch.registry import IN_TRAINING, TorchNode, converts
from clmlc.graph import Node, constant
from clmlc.graph.interpreter import check_table_size
from clmlc.ops import layers, movement, normalization, tabulated_windows
from clmlc.ops.attention import attention
from clmlc.ops.convolution import Conv, ConvTranspose, outputs_first
from clmlc.ops.normalization import along_axis
from clmlc.ops.pooling import Pool
from clmlc.ops.resize import Resize
from clmlc.ops.sampling import grid_sample

_RANKS = (1, 2, 3)


def _rank(node: TorchNode) -> int:
    """The digit in a name such as `max_pool2d`."""
    return int(next(filter(str.isdigit, node.name)))


def _window(node: TorchNode, rank: int, default_strides: tuple[int, ...] = ()) -> dict[str, Any]:
    return {
        "strides": node.per_axis("stride", rank, default_strides),
        "padding": tuple((width, width) for width in node.per_axis("padding", rank, [0])),
        "dilation": node.per_axis("dilation", rank, [1]),
    }


def _batched(x: Node, rank: int, layer: Callable[[Node], Node]) -> Node:
    """Pools also take one item with no batch axis."""
    if x.type.rank == rank + 2:
        return layer(x)
    return movement.squeeze(layer(movement.unsqueeze(x, [0])), [0])


def _affine(x: Node, node: TorchNode, per_channel: bool) -> Node:
    weight, bias = node.get("weight"), node.get("bias")
    if weight is not None:
        x = x * (along_axis(weight, x, 1) if per_channel else weight)
    return x if bias is None else x + (along_axis(bias, x, 1) if per_channel else bias)


@converts("convolution")
def _convolution(node: TorchNode) -> Node:
    x, weight, groups = node[0], node["weight"], node["groups"]
    rank = weight.type.rank - 2
    window = _window(node, rank)
    if node["transposed"]:
        sides = zip(window["padding"], node.per_axis("output_padding", rank), strict=True)
        window["padding"] = tuple((before, after - extra) for (before, after), extra in sides)
        result = ConvTranspose(groups=groups, **window)(x, outputs_first(weight, groups))
    else:
        result = Conv(groups=groups, **window)(x, weight)
    return result if node["bias"] is None else result + along_axis(node["bias"], result, 1)


@converts(
    *(f"{kind}_pool{rank}d" for kind in ("avg", "max") for rank in _RANKS),
    "max_pool2d_with_indices",
    "max_pool3d_with_indices",
)
def _pool(node: TorchNode) -> Node | list[Node]:
    rank, divisor = _rank(node), node.get("divisor_override")
    size = node.per_axis("kernel_size", rank)
    if divisor and node["ceil_mode"]:
        raise ModelError("divisor_override together with ceil_mode is not supported.")
    pool = Pool(
        function=node.name[:3],
        size=size,
        ceil_mode=node["ceil_mode"],
        count_include_pad=bool(divisor or node.get("count_include_pad")),
        **_window(node, rank, size),
    )
    result = _batched(node[0], rank, pool)
    if node.name.endswith("indices") and node.uses_later_results:
        check_table_size(math.prod((*node.shape[-rank:], *size)))
        tables = []
        for axis, count in enumerate(node.shape[-rank:]):
            starts = np.arange(count)[:, None] * pool.strides[axis] - pool.padding[axis][0]
            tables.append(starts + np.arange(size[axis]) * pool.dilation[axis])
        return [result, tabulated_windows.positions_of_maxima(node[0], tables)]
    return result * (math.prod(size) / divisor) if divisor else result


@converts(
    *(f"adaptive_avg_pool{rank}d" for rank in _RANKS),
    *(f"_adaptive_avg_pool{rank}d" for rank in _RANKS[1:]),
    *(f"adaptive_max_pool{rank}d" for rank in _RANKS[1:]),
)
def _adaptive_pool(node: TorchNode) -> Node | list[Node]:
    rank, function = _rank(node), "max" if "max" in node.name else "avg"
    space, counts = node[0].shape[-rank:], node.shape[-rank:]
    sides = list(zip(space, counts, strict=True))
    taps = [
        count * -(-(extent + count - math.gcd(extent, count)) // count)
        for extent, count in sides
        if count
    ]
    if any(count and extent % count for extent, count in sides):
        check_table_size(sum(taps))
    result = _batched(node[0], rank, lambda x: tabulated_windows.adaptive_pool(function, x, counts))
    if function == "avg" or not node.uses_later_results:
        return result
    check_table_size(math.prod(taps))
    tables = list(map(tabulated_windows.adaptive_regions, space, counts))
    return [result, tabulated_windows.positions_of_maxima(node[0], tables)]


@converts(
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training",
)
def _batch_norm(node: TorchNode) -> Node:
    x, mean = node[0], node.get("running_mean")
    if mean is None:
        normal = normalization.normalize(x, [0, *range(2, x.type.rank)], node["eps"])
        return _affine(normal, node, per_channel=True)
    if node.get("training"):
        raise ModelError(IN_TRAINING)
    scale = node.get("weight", movement.broadcast_to(constant(1, x.dtype), mean.shape))
    bias = node.get("bias", movement.broadcast_to(constant(0, x.dtype), mean.shape))
    return normalization.batch_norm(x, scale, bias, mean, node["running_var"], 1, node["eps"])


@converts("native_layer_norm", "rms_norm")
def _layer_norm(node: TorchNode) -> Node:
    axes = range(-len(node["normalized_shape"]), 0)
    epsilon = node.get("eps", float(np.finfo(np.float32).eps))
    normal = normalization.normalize(node[0], axes, epsilon, centre=node.name != "rms_norm")
    return _affine(normal, node, per_channel=False)


@converts("native_group_norm")
def _group_norm(node: TorchNode) -> Node:
    return _affine(layers.group_norm(node[0], node["group"], node["eps"]), node, per_channel=True)


@converts("native_dropout")
def _dropout(node: TorchNode) -> Node:
    if node.get("train", True) and node["p"]:
        raise ModelError(IN_TRAINING)
    return node[0]


@converts("scaled_dot_product_attention")
def _attention(node: TorchNode) -> Node:
    if node["dropout_p"]:
        raise ModelError(IN_TRAINING)
    operands = (node[name] for name in ("query", "key", "value", "attn_mask", "scale"))
    return attention(*operands, after=0 if node["is_causal"] else None)


def _scales(node: TorchNode) -> list[float]:
    """The factors that were asked for, which need not be the ratios of the shapes."""
    given = node.get("scale_factors") or [
        value for name, value in node.arguments.items() if name.startswith("scales")
    ]
    sides = zip(node[0].shape[2:], node.shape[2:], given or [None] * _rank(node), strict=True)
    return [scale or new / old for old, new, scale in sides]


def _takes_shortcuts(node: TorchNode) -> bool:
    """One of PyTorch's CPU kernels ignores the factor of a side that stays or doubles."""
    if "exact" in node.name or _rank(node) == 1:
        return False
    (traced,) = node.traced.values()
    is_channels_last = node.shape[1] > 3 and traced.movedim(1, -1).is_contiguous()
    return is_channels_last or (_rank(node) == 2 and sum(node.shape[2:]) <= 128)


@converts(
    *(
        f"{name}{rank}d"
        for name in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in _RANKS
    )
)
def _upsample_nearest(node: TorchNode) -> Node:
    x, offset = node[0], 0.5 * ("exact" in node.name)
    check_table_size(max(*x.shape[2:], *node.shape[2:]))
    for axis, scale in enumerate(_scales(node), 2):
        if (ratio := node.shape[axis] / x.shape[axis]) in (1, 2) and _takes_shortcuts(node):
            scale = ratio
        # In float32, as in PyTorch: its rounding decides which neighbour is the nearest.
        centres = (np.arange(node.shape[axis], dtype=np.float32) + offset) * np.float32(1 / scale)
        x = tabulated_windows.nearest(x, axis, np.floor(centres))
    return x


@converts(
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "upsample_bicubic2d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
)
def _upsample(node: TorchNode) -> Node:
    x, smooths, cubic = node[0], node.name.endswith("_aa"), "cubic" in node.name
    if smooths and node["align_corners"]:
        raise ModelError("antialias together with align_corners is not supported.")
    if smooths:
        # Every element of a side is a tap of several outputs.
        check_table_size((4 if cubic else 2) * max(x.shape[2:]))
    sides = zip(x.shape[2:], node.shape[2:], _scales(node), strict=True)
    scales = [1 if old == new and not (cubic or smooths) else scale for old, new, scale in sides]
    return Resize(
        node.shape,
        (1, 1, *scales),
        "cubic" if cubic else "linear",
        "align_corners" if node["align_corners"] else "half_pixel",
        cubic_alpha=-0.5 if smooths else -0.75,
        exclude_outside=smooths,
        antialias=smooths,
    )(x)


@converts("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(node: TorchNode) -> Node:
    method = ("linear", "nearest", "cubic")[node["interpolation_mode"]]
    padding = ("zeros", "border", "reflection")[node["padding_mode"]]
    return grid_sample(node[0], node["grid"], method, padding, node["align_corners"])


@converts("pixel_shuffle")
def _pixel_shuffle(node: TorchNode) -> Node:
    images = movement.reshape(node[0], (math.prod(node.shape[:-3]), *node[0].shape[-3:]))
    return movement.reshape(movement.DepthToSpace(node[1], "CRD")(images), node.shape)
