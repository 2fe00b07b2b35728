"""The call for each row of the rules, with its operands in the shapes that CLML wants."""

from collections.abc import Callable

from attrs import asdict

from clmlc.backends.clml.listing import Form, Listing, usual_form
from clmlc.backends.clml.rules import activation_of, channel_constant
from clmlc.graph import Array, Elementwise, Node
from clmlc.graph.regions import Composite, Region
from clmlc.ops.convolution import ConvTranspose, Filter
from clmlc.ops.movement import DepthToSpace
from clmlc.ops.pooling import Pool
from clmlc.ops.resize import Resize
from clmlc.ops.window import WindowOp
from clmlc.plan import Step
from clmlc.plan.clml import ClmlStep, Value


def generate(region: Region, outline: Step) -> ClmlStep:
    listing = Listing(region)
    for composite in region.composites:
        _EMITTERS[composite.name](listing, composite)
    program, labels = listing.finish(region.results)
    return ClmlStep(**asdict(outline, recurse=False), program=program, labels=labels)


def _plain(listing: Listing, composite: Composite, op: str = "", **values: Value) -> None:
    operands = [*map(listing.read, composite.root.args), listing.write(composite.root)]
    listing.call(op or composite.name, composite, operands, **values)


def _window(op: WindowOp | None = None) -> dict[str, int]:
    (top, bottom), (left, right) = op.padding if op else ((0, 0), (0, 0))
    stride_h, stride_w = op.strides if op else (1, 1)
    pads = {"top": top, "left": left, "bottom": bottom, "right": right}
    return {**pads, "stride_h": stride_h, "stride_w": stride_w}


def _bias(composite: Composite) -> Array | None:
    return channel_constant(composite.nodes[1], "add") if len(composite.nodes) > 1 else None


def _filter(
    listing: Listing, composite: Composite, data: Node, weights: Array, mode: str, op: Filter | None
) -> None:
    root, bias = composite.root, _bias(composite)
    operands = [
        listing.read(data),
        listing.constant(weights, Form(weights.shape), root),
        None if bias is None else listing.constant(bias, Form((1, len(bias), 1, 1)), root),
        listing.write(root),
    ]
    activation = activation_of(root) or "none"
    listing.call(
        "convolution", composite, operands, mode=mode, activation=activation, **_window(op)
    )


def _convolution(listing: Listing, composite: Composite) -> None:
    op, (data, weight) = composite.head.op, composite.head.args
    assert isinstance(op, Filter)
    if op.groups > 1:
        _filter(listing, composite, data, weight.value.swapaxes(0, 1), "depthwise", op)
    else:
        mode = "transpose" if isinstance(op, ConvTranspose) else "convolution"
        _filter(listing, composite, data, weight.value, mode, op)


def _batch_norm(listing: Listing, composite: Composite) -> None:
    """A 1x1 depthwise convolution. CLML's own batch norm has an unknown epsilon before V3."""
    scale = channel_constant(composite.head, "multiply")
    assert scale is not None
    data = next(arg for arg in composite.head.args if not arg.is_constant)
    _filter(listing, composite, data, scale.reshape(1, -1, 1, 1), "depthwise", None)


def _fully_connected(listing: Listing, composite: Composite) -> None:
    (data, weight), bias, root = composite.head.args, _bias(composite), composite.root
    assert bias is not None
    k, n = weight.shape
    operands = [
        listing.read(data),
        listing.constant(weight.value.T, Form((1, 1, n, k)), root),
        listing.constant(bias, Form((n, 1, 1, 1)), root),
        listing.write(root),
    ]
    listing.call("fully_connected", composite, operands)


def _gemm(listing: Listing, composite: Composite) -> None:
    root = composite.root
    left, right = root.args
    m, (k, n) = left.shape[-2], right.shape[-2:]
    transposed = Form((1, 1, n, k), "nchw")
    operands = [
        listing.read(left, Form((m, k, 1, 1), "nchw")),
        listing.constant(right.value.swapaxes(-1, -2), transposed, root)
        if right.is_constant
        else listing.read(right.args[0], transposed),
        listing.write(root, Form((m, n, 1, 1), "nchw")),
    ]
    listing.call("gemm", composite, operands, m=m, n=n, k=k)


def _pooling(listing: Listing, composite: Composite) -> None:
    node = composite.root
    pool = node.op if isinstance(node.op, Pool) else None
    height, width = pool.size if pool else node.args[0].shape[2:]
    mode = "max" if node.op.name.startswith("max") else "average"
    _plain(
        listing, composite, "pooling", mode=mode, window_h=height, window_w=width, **_window(pool)
    )


def _softmax(listing: Listing, composite: Composite) -> None:
    node = composite.root
    form = usual_form(node, "nchw" if node.type.rank == 4 else "optimal")
    listing.call(
        "softmax", composite, [listing.read(node.args[0], form), listing.write(node, form)]
    )


def _clip(listing: Listing, composite: Composite) -> None:
    op = composite.root.op
    assert isinstance(op, Elementwise)
    _plain(listing, composite, min=op.parameters[0], max=op.parameters[1])


def _depth_to_space(listing: Listing, composite: Composite) -> None:
    op = composite.root.op
    assert isinstance(op, DepthToSpace)
    _plain(listing, composite, block=op.block)


def _resize(listing: Listing, composite: Composite) -> None:
    op = composite.root.op
    assert isinstance(op, Resize)
    _plain(listing, composite, align_corners=op.coordinates == "align_corners")


_EMITTERS: dict[str, Callable[[Listing, Composite], None]] = {
    "convolution": _convolution,
    "batch_norm": _batch_norm,
    "fully_connected": _fully_connected,
    "gemm": _gemm,
    "binary": lambda listing, part: _plain(listing, part, operation=part.root.op.name),
    "activation": lambda listing, part: _plain(listing, part, activation="relu"),
    "clip": _clip,
    "pooling": _pooling,
    "global_pooling": _pooling,
    "softmax": _softmax,
    "concat": _plain,
    "reshape": _plain,
    "depth_to_space": _depth_to_space,
    "resize_bilinear": _resize,
}
