"""Makes a matrix product of the convolution that cuts an image into a transformer's tokens."""

import math

from attrs import evolve

from clmlc.graph import Node
from clmlc.graph.patterns import per_channel, split_constant
from clmlc.graph.rewriting import UseCount
from clmlc.ops import movement
from clmlc.ops.convolution import Conv
from clmlc.ops.derived import derived
from clmlc.ops.matmul import MatMul
from clmlc.passes.matching import in_place_of


def patches_as_product(node: Node, uses: UseCount) -> Node | None:
    """A convolution splits only its channels between items, and an image has too few for that.

    The product reads the image where it lies, so that needs no packing either.
    """
    if not isinstance(node.op, movement.Reshape | movement.Transpose) or uses(node.args[0]) > 1:
        return None
    conv, bias = split_constant(node.args[0], "add") or (node.args[0], None)
    if not isinstance(op := conv.op, Conv) or uses(conv) > 1 or not conv.type.is_float:
        return None
    (image, weight), outputs = conv.args, conv.args[1].shape[0]
    (batch, channels, space), window = op.split(image.shape), weight.shape[2:]
    grid = op.split(conv.shape)[2]
    is_plain = op.groups == 1 == max(op.dilation) and not any(map(any, op.padding))
    covers = op.strides == window and space == tuple(map(math.prod, zip(grid, window, strict=True)))
    biases = bias and per_channel(bias, conv.shape, op.channel_axis)
    if not (is_plain and covers and weight.is_constant and channels <= 4 and window[-1] % 4 == 0):
        return None
    if bias and biases is None:
        return None
    sides = [side for pair in zip(grid, window, strict=True) for side in pair]
    cells = movement.reshape(image, op.join(batch, channels, sides))
    first = 1 if op.channels_last else 2
    axes = range(first, first + len(sides))
    inner = (*axes[1::2], axes.stop) if op.channels_last else (1, *axes[1::2])
    rows = movement.reshape(movement.transpose(cells, (0, *axes[::2], *inner)), (batch, *grid, -1))
    taps = movement.move_axis(weight, 1, -1) if op.channels_last else weight
    columns = derived(movement.transpose(movement.reshape(taps, (outputs, -1))))
    matrix = evolve(columns, name=weight.name, origins=weight.origins)
    tokens = MatMul()(rows, matrix)
    tokens = tokens if biases is None else tokens + biases
    result = movement.move_axis(tokens, -1, op.channel_axis)
    return node.with_args(in_place_of(result, node.args[0], image))
