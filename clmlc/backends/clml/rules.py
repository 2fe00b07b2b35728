"""What goes to CLML: the forms that TVM offloads, where its source shows the whole call."""

import math

import numpy as np

from clmlc.byoc import Composite, Link, Node, Pattern, is_op
from clmlc.graph import Array, Elementwise
from clmlc.graph.patterns import per_channel, split_constant
from clmlc.graph.types import LARGEST_HALF
from clmlc.ops.convolution import ConvTranspose, Filter
from clmlc.ops.movement import Concatenate, DepthToSpace, Pad, Transpose
from clmlc.ops.pooling import Pool
from clmlc.ops.reduction import Reduce, Softmax
from clmlc.ops.resize import Resize, scales_between
from clmlc.passes.partition import Check

_LARGEST_EXTENT = 32768
_MOST_ELEMENTS = 2**28
"""CLML gives a size in 32 bits, and may pad."""
_LARGEST_WEIGHT = 2**26
"""In elements. As float32, it fits one allocation of any Adreno."""
_UNCONFIRMED = "is not confirmed on a CLML driver"
_LARGEST_WEIGHTED_WINDOW = 2**14
"""The weights of a larger average are subnormal as halves."""
DEVIATION = 32
"""The root of the variance that a batch norm is given. Beside it no epsilon counts."""


def activation_of(node: Node) -> str | None:
    if not isinstance(node.op, Elementwise):
        return None
    forms = {("relu",): "relu", ("clip", 0, math.inf): "relu", ("clip", 0, 6): "relu6"}
    return forms.get((node.op.name, *node.op.parameters))


def channel_constant(node: Node, name: str, axis: int = 1) -> Array | None:
    """The values by which an add or a multiply changes each channel."""
    parts = split_constant(node, name) if node.type.rank > axis else None
    return per_channel(parts[1], node.shape, axis) if parts else None


def pool_padding(node: Node) -> tuple[tuple[int, int], ...]:
    """The padding under which whole windows give the result, with or without `ceil_mode`."""
    assert isinstance(node.op, Pool)
    pairs = zip(node.op.padding, node.op.reached_padding(node.args[0].shape), strict=True)
    return tuple(max(declared, reached) for declared, reached in pairs)


def needs_weights(op: Pool) -> bool:
    """Whether it is an average that only a depthwise convolution can give."""
    counts_padding = op.count_include_pad and any(map(any, op.padding))
    return op.function == "avg" and (counts_padding or max(op.dilation) > 1)


def _by_channel(name: str, optional: bool = False) -> Link:
    return Link(lambda node, _: channel_constant(node, name) is not None, optional)


def _is_transposed_matrix(node: Node, before: Node | None) -> bool:
    rank = node.type.rank
    return isinstance(node.op, Transpose) and node.op.axes == (*range(rank - 2), rank - 1, rank - 2)


def _tensors(composite: Composite, any_batch: bool = False) -> str | None:
    for node in (*(n for n in composite.inputs if not n.is_constant), composite.root):
        if not 1 <= node.type.rank <= 4:
            return f"CLML has no tensors of rank {node.type.rank}"
        if node.shape[0] != 1 and not any_batch:
            return f"a batch of {node.shape[0]} {_UNCONFIRMED}"
        if max(node.shape) > _LARGEST_EXTENT or node.type.size > _MOST_ELEMENTS:
            return f"CLML cannot index a tensor of shape {node.shape}"
    if any(node.is_constant and node.type.size > _LARGEST_WEIGHT for node in composite.inputs):
        return "CLML cannot split a weight that may be too large for one allocation"
    return None


def _convolution(composite: Composite) -> str | None:
    op, (data, weight) = composite.head.op, composite.head.args
    assert isinstance(op, Filter)
    if isinstance(op, ConvTranspose):
        if op.groups > 1:
            return "CLML has no groups in a transposed convolution"
        # Output padding shows as less cut from the end than from the start.
        if min(map(min, op.padding)) < 0:
            return "CLML has no output padding beyond what the padding cuts"
    elif op.groups > 1 and not op.groups == data.shape[1] == weight.shape[0]:
        return "CLML has no groups, but for depthwise with a multiplier of 1"
    return None


def _batch_norm(composite: Composite) -> str | None:
    (scale,) = (channel_constant(n, "multiply") for n in composite.nodes if n.op.name == "multiply")
    assert scale is not None
    fits = np.abs(scale.astype(np.float64)).max(initial=0) * DEVIATION <= LARGEST_HALF
    return None if fits else "its scale is too large for CLML's batch norm"


def _dense(composite: Composite) -> str | None:
    data, weight = composite.head.args
    if not weight.is_constant:
        return f"a run-time right operand that is not transposed {_UNCONFIRMED}"
    return None if data.type.rank == weight.type.rank == 2 else "FullyConnected takes one row"


def _gemm(composite: Composite) -> str | None:
    left, right = composite.root.args
    if composite.head is composite.root and not right.is_constant:
        return f"a run-time right operand that is not transposed {_UNCONFIRMED}"
    if math.prod(left.shape[:-2] + right.shape[:-2]) != 1:
        return "CLML multiplies one pair of matrices, not a batch"
    return _tensors(composite, any_batch=True)


def _binary(composite: Composite) -> str | None:
    left, right = composite.root.args
    return None if left.shape == right.shape else "CLML does not broadcast"


def _clip(composite: Composite) -> str | None:
    assert isinstance(composite.root.op, Elementwise)
    low, high = composite.root.op.parameters
    return None if low <= high else f"an empty range {_UNCONFIRMED}"


def _pool(composite: Composite) -> str | None:
    op = composite.root.op
    assert isinstance(op, Pool)
    padding = pool_padding(composite.root)
    if needs_weights(op):
        if padding != op.padding or (any(map(any, padding)) and not op.count_include_pad):
            return "CLML has no average that is dilated or counts padding, and skips some cells"
        is_small = math.prod(op.size) <= _LARGEST_WEIGHTED_WINDOW
        return None if is_small else "its window is too large for a convolution's weights"
    if max(op.dilation) > 1:
        return "CLML's pooling has no dilation"
    if any(max(pair) >= size for pair, size in zip(padding, op.size, strict=True)):
        return f"a window that holds only padding {_UNCONFIRMED}"
    return None


def _global_pool(composite: Composite) -> str | None:
    node = composite.root
    is_pool = isinstance(node.op, Reduce) and node.op.axes == (2, 3) and node.args[0].type.rank == 4
    return None if is_pool else "CLML reduces only over the H and W of NCHW"


def _softmax(composite: Composite) -> str | None:
    node = composite.root
    assert isinstance(node.op, Softmax)
    before, after = node.shape[: node.op.axis], node.shape[node.op.axis + 1 :]
    if min(math.prod(before), math.prod(after)) > 1:
        return f"a softmax on a middle axis needs a batch, which {_UNCONFIRMED}"
    if node.op.axis == 0 or node.args[0].is_constant:
        return "CLML has no softmax over the batch, or of a constant"
    return None


def _pad(composite: Composite) -> str | None:
    op, (data, fill) = composite.root.op, composite.root.args
    assert isinstance(op, Pad)
    if data.type.rank != 4 or any(map(any, op.widths[:2])):
        return "CLML pads only the H and W of NCHW"
    width, *others = (*op.widths[2], *op.widths[3])
    if width < 0 or others != [width] * 3:
        return f"the order of pad amounts {_UNCONFIRMED}, so all four must be equal"
    if op.mode == "constant":
        return None if fill.is_constant and fill.value == 0 else "CLML fills only with zeros"
    # One cell of the edge is one cell of a symmetric border.
    is_mirror = op.mode in ("reflect", "symmetric") or (op.mode == "edge" and width == 1)
    if not is_mirror or width >= min(data.shape[2:]):
        return "CLML's other borders only mirror the input, once"
    return None if fill.is_constant else "its fill value is not constant"


def _concatenate(composite: Composite) -> str | None:
    node = composite.root
    if not isinstance(node.op, Concatenate) or node.op.axis != 1:
        return f"an axis other than 1 {_UNCONFIRMED}"
    is_plain = len(set(node.args)) == len(node.args) and all(arg.type.size for arg in node.args)
    return None if is_plain else f"a repeated or empty operand {_UNCONFIRMED}"


def _depth_to_space(composite: Composite) -> str | None:
    assert isinstance(composite.root.op, DepthToSpace)
    return None if composite.root.op.mode == "DCR" else "CLML has only the order DCR"


def _resize(composite: Composite) -> str | None:
    op, source = composite.root.op, composite.root.args[0].shape
    assert isinstance(op, Resize)
    if op.method != "linear" or len(source) != 4 or op.shape[:2] != source[:2]:
        return "CLML resizes only bilinearly, along the H and W of NCHW"
    if op.coordinates not in ("asymmetric", "align_corners"):
        return f"the coordinate mode {op.coordinates} {_UNCONFIRMED}"
    ratios = scales_between(source, op.shape)
    if min(ratios) < 1:
        return f"shrinking {_UNCONFIRMED}"
    is_exact = all(
        math.isclose(*pair, rel_tol=1e-7) for pair in zip(op.scales, ratios, strict=True)
    )
    return None if is_exact else "CLML takes the scale from the shapes, and this one differs"


def _pattern(
    name: str, *links: Link, check: Check = lambda composite: None, any_batch: bool = False
) -> Pattern:
    return Pattern(name, links, lambda part: check(part) or _tensors(part, any_batch))


_FILTER = is_op("conv2d", "conv2d_transpose")
_SCALE = _by_channel("multiply")
_SHIFT = _by_channel("add")
_BIAS = _by_channel("add", optional=True)
_ACTIVATION = Link(lambda node, _: activation_of(node) is not None, optional=True)
_PRODUCT = Link(lambda node, before: node.op.name == "matmul" and node.args[1] is before)
_BINARY = is_op("add", "subtract", "multiply", "divide", "minimum", "maximum")

PATTERNS = (
    _pattern(
        "convolution_batch_norm",
        *(_FILTER, _BIAS, _SCALE, _SHIFT, _ACTIVATION),
        check=lambda composite: _convolution(composite) or _batch_norm(composite),
        any_batch=True,
    ),
    _pattern("convolution", _FILTER, _BIAS, _ACTIVATION, check=_convolution, any_batch=True),
    _pattern("batch_norm", _SCALE, _SHIFT, check=_batch_norm, any_batch=True),
    _pattern("fully_connected", is_op("matmul"), _SHIFT, check=_dense),
    Pattern("gemm", (is_op("matmul"),), _gemm),
    Pattern("gemm", (Link(_is_transposed_matrix), _PRODUCT), _gemm),
    _pattern("binary", _BINARY, check=_binary),
    _pattern("activation", Link(lambda node, _: activation_of(node) == "relu")),
    _pattern("clip", is_op("clip"), check=_clip),
    _pattern("pooling", is_op("max_pool2d", "avg_pool2d"), check=_pool, any_batch=True),
    _pattern("global_pooling", is_op("mean", "max"), check=_global_pool, any_batch=True),
    _pattern("softmax", is_op("softmax"), check=_softmax),
    _pattern("concat", is_op("concatenate"), check=_concatenate),
    _pattern("reshape", is_op("reshape"), any_batch=True),
    _pattern("depth_to_space", is_op("depth_to_space"), check=_depth_to_space),
    _pattern("resize_bilinear", is_op("resize"), check=_resize),
    _pattern("pad", is_op("pad"), check=_pad),
)
