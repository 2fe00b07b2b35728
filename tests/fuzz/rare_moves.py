"""Moves that few models have: odd uses of weights, integers, and indices that are data."""

from tests.fuzz import moves
from tests.fuzz.builder import UnsuitableError


def as_filter(g, x):
    """A computed filter, as in a Siamese tracker."""
    _, channels, *kernel = g.shape(x)
    image = g.pick(g.input, g.weight)(1, channels, *(n + g.between(0, 3) for n in kernel))
    image = moves.tail(g, image)
    return g.Conv(image, g.Mul(x, g.const(0.125)) if g.chance(0.5) else x)


def shared_filter(g, x):
    """One constant as the filter of two layers, and as an operand of other ops."""
    channels, axes = g.shape(x)[1], len(g.shape(x)) - 2
    bound = (1 / channels / 3**axes) ** 0.5
    weight = g.weight(channels, channels, *[3] * axes, low=-bound, high=bound)
    for _ in range(2):
        x = moves.tail(g, g.pick(g.Conv, g.Conv, g.ConvTranspose)(x, weight, pads=[1] * 2 * axes))
    return g.Add(g.GlobalAveragePool(x), g.ReduceMax(g.Mul(weight, g.input(1)), axes=[0]))


def pruned_layer(g, x):
    inputs, axes = g.shape(x), len(g.shape(x)) - 2
    outputs = g.pick(*moves.CHANNELS, 64)
    is_dense = g.chance(0.5)
    shape = [inputs[-1], outputs] if is_dense else [outputs, inputs[1], *[1] * axes]
    weight = g.Relu(g.weight(*shape, low=g.pick(-5, -30)))
    return moves.tail(g, (g.MatMul if is_dense else g.Conv)(x, weight))


def ragged_pool(g, x):
    kernel, attributes = moves.window(g, x)
    return g.MaxPool(
        x, kernel_shape=kernel, ceil_mode=1, **{**attributes, "pads": [0] * 2 * len(kernel)}
    )


def leaky(g, x):
    return g.PRelu(x, g.weight(g.shape(x)[1], *[1] * (len(g.shape(x)) - 2)))


def warp(g, x):
    grid = g.input(g.shape(x)[0], g.between(1, 5), g.between(1, 5), 2, low=-1.3, high=1.3)
    padding = g.pick("zeros", "border", "reflection")
    return g.GridSample(x, grid, padding_mode=padding, align_corners=g.pick(0, 1))


def integers(g, x):
    dtype, shape = g.pick("int32", "int64"), g.shape(x)
    a = g.input(*shape, low=-9, high=9, dtype=dtype)
    b = g.input(*(g.pick(1, n) for n in shape), low=1, high=5, dtype=dtype)
    return g.Mul(x, g.Cast(g.pick(g.Add, g.Div, g.Mod, g.Max)(a, b), to=1))


def pick_elements(g, x):
    axis, shape = moves.axis_of(g, x), g.shape(x)
    side, shape[axis] = shape[axis], g.between(1, 5)
    return g.GatherElements(
        x, g.input(*shape, low=-side, high=side - 0.1, dtype="int64"), axis=axis
    )


def overwrite_rows(g, x):
    moves.axis_of(g, x)
    rows = g.random.sample(range(g.shape(x)[0]), min(g.shape(x)[0], 2))
    updates = g.Gather(moves.operand_like(g, x, False), g.ints(rows[::-1]))
    return g.ScatterND(x, g.const([[row] for row in rows], "int64"), updates)


def gram(g, x):
    if len(g.shape(x)) < 2:
        raise UnsuitableError
    equation = g.pick("...ij,...kj->...ik", "...ij,...ik->...jk", "...ij,...ij->...j")
    return g.Einsum(x, g.Mul(x, g.const(0.25)) if g.chance(0.5) else x, equation=equation)


def projections(g, x):
    """Q, K and V, which become one product."""
    moves.axis_of(g, x)
    depth, heads, width = g.shape(x)[-1], g.pick(1, 2, 3), g.pick(2, 4, 5)
    bound, rows = (3 / depth) ** 0.5, g.Reshape(x, g.ints([1, -1, depth]))

    def project(order):
        y = g.MatMul(rows, g.weight(depth, heads * width, low=-bound, high=bound))
        y = g.Add(y, g.weight(heads * width)) if g.chance(0.7) else y
        return g.Transpose(g.Reshape(y, g.ints([1, -1, heads, width])), perm=order)

    scores = g.MatMul(g.Mul(project([0, 2, 1, 3]), g.const(0.5)), project([0, 2, 3, 1]))
    return g.MatMul(g.Softmax(scores, axis=-1), project([0, 2, 1, 3]))


def spelled_out_norm(g, x):
    axes = [g.pick(-1, moves.axis_of(g, x))]
    x = g.Sub(x, g.ReduceMean(x, axes=axes)) if g.chance(0.6) else x
    variance = g.ReduceMean(g.Mul(x, x) if g.chance(0.5) else g.Pow(x, g.const(2)), axes=axes)
    return moves.binary(g, g.Div(x, g.Sqrt(g.Add(variance, g.const(0.01)))))


ON_IMAGES = (as_filter, shared_filter, pruned_layer, pruned_layer, ragged_pool, leaky, warp)
ON_ANYTHING = (integers, pick_elements, overwrite_rows, gram, projections, spelled_out_norm)
