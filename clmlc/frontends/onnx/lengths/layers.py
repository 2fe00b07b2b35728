"""Lengths through layers, on the axes that they do not work along."""

from clmlc.errors import ModelError
from clmlc.frontends.onnx.lengths.registry import (
    convert,
    like,
    padded,
    require_static,
    respects_lengths,
    scalars,
)
from clmlc.frontends.onnx.registry import VARYING_INPUT, OnnxNode
from clmlc.graph import constant
from clmlc.graph.type_rules import normalize_axis
from clmlc.ops import lengths
from clmlc.ops.lengths import Padded


@respects_lengths(
    "AveragePool", "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace",
    "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "GroupNormalization",
    "InstanceNormalization", "LpPool", "LRN", "MaxPool", "QLinearConv", "SpaceToDepth",
    "com.microsoft.QGemm", "com.microsoft.QLinearAveragePool",
    "com.microsoft.QLinearGlobalAveragePool",
)  # fmt: skip
def _for_each_of_a_batch(node: OnnxNode) -> list[Padded]:
    x = padded(node, 0)
    require_static(x, range(0 if node.attribute("transA", 0) else 1, x.rank))
    return [like(x, result) for result in convert(node, x.data)]


@respects_lengths("LayerNormalization", "RMSNormalization", "com.microsoft.QLinearSoftmax")
def _norm(node: OnnxNode) -> list[Padded]:
    x = padded(node, 0)
    require_static(x, range(normalize_axis(node.attribute("axis", -1), x.rank), x.rank))
    return [like(x, result) for result in convert(node, x.data)]


@respects_lengths(
    "MatMulInteger", "QLinearMatMul", "com.microsoft.DynamicQuantizeMatMul",
    "com.microsoft.MatMulIntegerToFloat",
)  # fmt: skip
def _quantized_dense(node: OnnxNode) -> Padded:
    x, weights = padded(node, 0), node[3 if node.op_type == "QLinearMatMul" else 1]
    require_static(x, [-1] if weights.type.rank == 2 else range(x.rank))
    # The range that it finds always includes 0.
    rows = x.masked(0) if node.op_type == "DynamicQuantizeMatMul" else x.data
    return like(x, convert(node, rows)[0])


@respects_lengths("com.microsoft.MatMulBnb4", "com.microsoft.MatMulNBits")
def _packed_dense(node: OnnxNode) -> Padded:
    x = padded(node, 0)
    require_static(x, [-1])
    return like(x, convert(node, x.data)[0])


@respects_lengths("GridSample")
def _grid_sample(node: OnnxNode) -> Padded:
    x, grid = padded(node, 0), padded(node, 1)
    require_static(x, range(2, x.rank))
    require_static(grid, [-1])
    batch = lengths.common([x.extents[0], grid.extents[0]], node.guards)
    (result,) = convert(node, x.resized({0: batch}).data, grid.resized({0: batch}).data)
    return Padded(result, (batch, x.extents[1], *grid.extents[1:-1]))


@respects_lengths("Resize", "Upsample")
def _resize(node: OnnxNode) -> Padded:
    """An axis with a length must be left as it is."""
    x, is_old = padded(node, 0), node.op_type == "Upsample" or node.opset < 11
    axes = [normalize_axis(axis, x.rank) for axis in node.attribute("axes", range(x.rank))]
    sizes = scalars(node, 3, "sizes")
    if not sizes:
        scales = zip(axes, node.numbers("scales", 1 if is_old else 2), strict=True)
        require_static(x, [axis for axis, scale in scales if scale != 1])
        return like(x, convert(node, x.masked(0))[0])
    if node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        require_static(x, axes)
    extents = list(map(node.context.measures.extent, sizes))
    for axis, extent in zip(axes, extents, strict=True):
        if extent != x.extents[axis] and (extent.length or axis in x.lengths):
            raise ModelError(
                VARYING_INPUT if axis in x.lengths else "One of its sizes depends on the data."
            )
    capacities = constant([extent.capacity for extent in extents], "int64")
    return like(x, convert(node, x.masked(0), None, None, capacities)[0])
