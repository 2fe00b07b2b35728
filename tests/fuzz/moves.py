"""The ways in which a graph grows. Each takes the builder and a value, and adds some nodes."""

import math

from tests.fuzz.builder import UnsuitableError

CHANNELS = (1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 13, 16, 18, 24, 33)
_ACTIVATIONS = ("Relu", "Relu", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu", "HardSigmoid")
_FUNCTIONS = ("Abs", "Neg", "Erf", "Exp", "Softplus", "Elu", "Sin", "Softsign", "Atan")


def axis_of(g, x):
    if not g.shape(x):
        raise UnsuitableError
    return g.between(0, len(g.shape(x)) - 1)


def activation(g, x):
    if g.chance(0.15):
        return g.Mul(x, g.Sigmoid(x))
    if g.chance(0.15):
        return g.Clip(x, g.const(g.pick(0, -0.5)), g.const(g.pick(6, 0.75)))
    return getattr(g, g.pick(*_ACTIVATIONS))(x)


def function(g, x):
    if g.chance(0.25):
        return getattr(g, g.pick("Sqrt", "Log", "Reciprocal"))(g.Add(g.Abs(x), g.const(0.5)))
    return getattr(g, g.pick(*_FUNCTIONS))(x)


def operand_like(g, x, broadcast=True):
    shape = g.shape(x)

    def fits(name):
        other = g.shape(name)
        pairs = zip(other[::-1], shape[::-1], strict=False)
        return name != x and (
            all(a == b or 1 in (a, b) for a, b in pairs) if broadcast else other == shape
        )

    if g.chance(0.6) and (found := g.earlier(fits)):
        return found
    if broadcast:
        shape = [1 if g.chance(0.4) else n for n in shape][g.pick(0, 0, g.between(0, len(shape))) :]
    return g.pick(g.weight, g.weight, g.input)(*shape)


def binary(g, x):
    operands = [x, operand_like(g, x)][:: g.pick(1, -1)]
    if g.chance(0.1):
        return g.Div(operands[0], g.Add(g.Abs(operands[1]), g.const(0.5)))
    return getattr(g, g.pick("Add", "Add", "Mul", "Mul", "Sub", "Max", "Min"))(*operands)


def batch_norm(g, x):
    channels = g.shape(x)[1]
    statistics = [g.weight(channels) for _ in range(3)]
    return g.BatchNormalization(x, *statistics, g.weight(channels, low=0.5))


def tail(g, x):
    for _ in range(g.pick(0, 1, 1, 2)):
        x = g.pick(activation, activation, batch_norm, binary)(g, x)
    return x


def convolve(g, x, outputs, kernel, group=1, op="Conv", **attributes):
    inputs = g.shape(x)[1]
    bound = (3 * group / inputs / math.prod(kernel)) ** 0.5
    sides = (outputs, inputs // group) if op == "Conv" else (inputs, outputs // group)
    source = g.input if g.chance(0.06) else g.weight
    weight = source(*sides, *kernel, low=-bound, high=bound)
    bias = [g.weight(outputs)] if g.chance(0.8) else []
    return getattr(g, op)(x, weight, *bias, group=group, **attributes)


def same_conv(g, x, outputs=None, size=None, group=1):
    size, axes = size or g.pick(1, 1, 3), len(g.shape(x)) - 2
    outputs = outputs or g.pick(*CHANNELS)
    return convolve(g, x, outputs, [size] * axes, group, pads=[size // 2] * 2 * axes)


def window(g, x):
    """A kernel and attributes that fit."""
    kernel, strides, dilations, before, after = [], [], [], [], []
    for side in g.shape(x)[2:]:
        size, dilation = g.pick(1, 2, 3, 3, 3, 5), g.pick(1, 1, 1, 2)
        pads = g.pick([size // 2] * 2, [g.between(0, size - 1), g.between(0, size - 1)])
        if (size - 1) * dilation >= side + sum(pads):
            size, pads = 1, [0, 0]
        kernel.append(size)
        strides.append(g.pick(1, 1, 2, 2, 3))
        dilations.append(dilation)
        before.append(pads[0])
        after.append(pads[1])
    return kernel, {"strides": strides, "dilations": dilations, "pads": before + after}


def conv(g, x, op="Conv"):
    inputs = g.shape(x)[1]
    group = g.pick(*(n for n in range(1, inputs + 1) if inputs % n == 0)) if g.chance(0.3) else 1
    outputs = g.pick(*CHANNELS) if group == 1 else group * g.pick(1, 1, 2, 3, 4)
    kernel, attributes = window(g, x)
    if op == "ConvTranspose":
        attributes["output_padding"] = [g.between(0, s - 1) for s in attributes["strides"]]
    return tail(g, convolve(g, x, outputs, kernel, group, op, **attributes))


def conv_transpose(g, x):
    return conv(g, x, "ConvTranspose")


def winograd(g, x):
    x = x if g.shape(x)[1] >= 16 else same_conv(g, x, g.pick(16, 17, 22), 1)
    axes = len(g.shape(x)) - 2
    pads = [g.pick(1, 1, 0, 2) for _ in range(2 * axes)]
    return tail(g, convolve(g, x, g.pick(16, 19, 24), [3] * axes, pads=pads))


def pointwise(g, x):
    strides = [g.pick(1, 1, 1, 2) for _ in g.shape(x)[2:]]
    return tail(g, convolve(g, x, g.pick(*CHANNELS), [1] * len(strides), strides=strides))


def separable(g, x):
    channels = g.shape(x)[1]
    kernel, attributes = window(g, x)
    return pointwise(g, tail(g, convolve(g, x, channels, kernel, channels, **attributes)))


def pool(g, x):
    kernel, attributes = window(g, x)
    del attributes["dilations"]
    if g.chance(0.5):
        return g.MaxPool(x, kernel_shape=kernel, **attributes)
    return g.AveragePool(x, kernel_shape=kernel, count_include_pad=g.pick(0, 1), **attributes)


def squeeze_and_excite(g, x):
    squeezed = g.pick(g.GlobalAveragePool, g.GlobalAveragePool, g.GlobalMaxPool)(x)
    hidden = activation(g, same_conv(g, squeezed, size=1))
    gate = g.Sigmoid(same_conv(g, hidden, g.shape(x)[1], 1))
    scaled = g.Mul(*[gate, x][:: g.pick(1, -1)])
    return pointwise(g, scaled) if g.chance(0.6) else scaled


def residual(g, x):
    return activation(g, g.Add(same_conv(g, x, g.shape(x)[1]), x))


def branches(g, x):
    """Inception modules and dense blocks, with parts that other concatenations hold too."""
    shape = g.shape(x)

    def fits(name):
        other = g.shape(name)
        return len(other) == len(shape) and (other[0], other[2:]) == (shape[0], shape[2:])

    parts = [x] if g.chance(0.3) else []
    for _ in range(g.between(1, 3)):
        if g.chance(0.3):
            parts.append(g.earlier(fits) or x)
        else:
            source = parts[-1] if parts and g.chance(0.25) else x
            part = same_conv(g, source, g.pick(4, 4, 8, 8, 12, 3, 6))
            parts.append(activation(g, part) if g.chance(0.5) else part)
    joined = g.Concat(*parts, axis=1)
    if g.chance(0.4):
        grown = same_conv(g, tail(g, joined), g.pick(4, 8, 5))
        more = g.pick([joined, grown], [*parts, grown], [grown, joined], [*parts[1:], grown])
        joined = g.Concat(*more, axis=1)
    return g.pick(pointwise, conv, pool, tail)(g, tail(g, joined))


def channels_last(g, x):
    """As TensorFlow's exporters write: a transpose on either side of each convolution."""
    rank = len(g.shape(x))
    y = g.Transpose(x, perm=[0, *range(2, rank), 1])
    y = g.pick(activation, binary, concatenate, pad, layer_norm, dense)(g, y)
    y = g.Transpose(y, perm=[0, rank - 1, *range(1, rank - 1)])
    return conv(g, y) if g.chance(0.5) else y


def shuffle(g, x):
    batch, channels, *sides = g.shape(x)
    group = g.pick(*(n for n in range(1, channels + 1) if channels % n == 0))
    y = g.Reshape(x, g.ints([batch, group, channels // group, *sides]))
    y = g.Transpose(y, perm=[0, 2, 1, *range(3, len(sides) + 3)])
    return g.Reshape(y, g.ints(g.shape(x)))


def resize(g, x):
    sizes = [*g.shape(x)[:2], *(g.pick(2 * n, g.between(2, 12)) for n in g.shape(x)[2:])]
    if g.chance(0.5):
        scales = g.const([1, 1, *(g.pick(1, 2, 4) for _ in sizes[2:])])
        return g.Resize(
            x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
    mapping = g.pick("half_pixel", "asymmetric", "align_corners")
    return g.Resize(x, "", "", g.ints(sizes), mode="linear", coordinate_transformation_mode=mapping)


def blocks(g, x):
    if g.chance(0.5):
        return g.DepthToSpace(x, blocksize=2, mode=g.pick("DCR", "CRD"))
    return g.SpaceToDepth(x, blocksize=2)


def instance_norm(g, x):
    channels = g.shape(x)[1]
    return g.InstanceNormalization(x, g.weight(channels), g.weight(channels), epsilon=0.01)


def reshape(g, x):
    rest, shape = math.prod(g.shape(x)), []
    if g.chance(0.4):
        shape = g.shape(x)[: g.between(0, 2)]
        rest //= math.prod(shape)
    for _ in range(g.between(0, 5 - len(shape))):
        shape.append(g.pick(*(n for n in range(1, min(rest, 64) + 1) if rest % n == 0)))
        rest //= shape[-1]
    return g.Reshape(x, g.ints(shape if rest == 1 else [*shape, rest]))


def transpose(g, x):
    axis_of(g, x)
    rank = len(g.shape(x))
    return g.Transpose(x, perm=g.random.sample(range(rank), rank))


def concatenate(g, x):
    axis = axis_of(g, x)
    other = operand_like(g, x, broadcast=False)
    return g.Concat(*(g.pick(x, other) for _ in range(g.pick(0, 0, 1))), x, other, axis=axis)


def cut(g, x):
    axis = axis_of(g, x)
    side = g.shape(x)[axis]
    first = g.pick(g.between(0, side - 1), side // 8 * 4)
    if first and g.chance(0.4):
        return g.pick(*g.Split(x, g.ints([first, side - first]), axis=axis, outputs=2))
    step = g.pick(1, 1, 2, 3, -1, -2)
    end = g.between(first + 1, side) if step > 0 else -side - 1
    return g.Slice(x, *(g.ints([n]) for n in (first, end, axis, step)))


def pad(g, x):
    axis_of(g, x)
    mode, shape = g.pick("constant", "constant", "edge", "reflect"), g.shape(x)
    pads = [
        g.between(0, min(2, n - 1 if mode == "reflect" else 2)) * g.chance(0.5) for n in shape * 2
    ]
    if len(shape) > 2 and g.chance(0.6):
        pads[:2] = pads[len(shape) : len(shape) + 2] = [0, 0]
    return g.Pad(x, g.ints(pads), g.const(g.pick(0, 0, 0.5)), mode=mode)


def repeat(g, x):
    if g.chance(0.5):
        return g.Tile(x, g.ints(g.pick(1, 1, 2, 3) for _ in g.shape(x)))
    shape = [g.pick(1, 3, 4) if n == 1 else n for n in [1] * g.chance(0.3) + g.shape(x)]
    return g.Expand(x, g.ints(shape[-6:]))


def gather(g, x):
    axis = axis_of(g, x)
    side, shape = g.shape(x)[axis], g.pick([], [3], [5], [2, 2])
    if g.chance(0.5):
        indices = g.input(*shape, low=-side, high=side - 0.1, dtype=g.pick("int64", "int32"))
    else:
        indices = g.ints(g.between(-side, side - 1) for _ in range(g.between(1, 6)))
    return g.Gather(x, indices, axis=axis)


def reduce(g, x):
    axes, keep = sorted({axis_of(g, x) for _ in range(g.between(1, 3))}), g.pick(1, 1, 0)
    op = g.pick("Mean", "Mean", "Sum", "Max", "Min", "L2", "LogSumExp")
    if op == "Sum":
        y = g.ReduceSum(x, g.ints(axes), keepdims=keep)
    else:
        y = getattr(g, f"Reduce{op}")(x, axes=axes, keepdims=keep)
    return g.Sub(x, y) if keep and g.chance(0.4) else y


def softmax(g, x):
    return g.pick(g.Softmax, g.Softmax, g.LogSoftmax)(x, axis=axis_of(g, x))


def layer_norm(g, x):
    axis = g.pick(len(g.shape(x)) - 1, axis_of(g, x))
    shape = g.shape(x)[axis:]
    return g.LayerNormalization(x, g.weight(*shape), g.weight(*shape), axis=axis, epsilon=0.01)


def running_sum(g, x):
    axis = g.const(axis_of(g, x), "int64")
    return g.CumSum(x, axis, exclusive=g.pick(0, 1), reverse=g.pick(0, 1))


def dense(g, x):
    axis_of(g, x)
    shape, outputs = g.shape(x), g.pick(*CHANNELS, 40, 70)
    source = g.input if g.chance(0.25) else g.weight
    if len(shape) == 2 and g.chance(0.5):
        bound = (3 / shape[1]) ** 0.5
        weight = source(outputs, shape[1], low=-bound, high=bound)
        return g.Gemm(x, weight, g.weight(outputs), transB=1, alpha=g.pick(1.0, 0.5))
    batch = [g.pick(1, n) for n in shape[:-2]] if g.chance(0.3) else []
    if len(shape) > 1 and g.chance(0.2):
        bound = (3 / shape[-2]) ** 0.5
        return g.MatMul(source(*batch, outputs, shape[-2], low=-bound, high=bound), x)
    bound = (3 / shape[-1]) ** 0.5
    y = g.MatMul(x, source(*batch, shape[-1], outputs, low=-bound, high=bound))
    return activation(g, g.Add(y, g.weight(outputs))) if g.chance(0.5) else y


def classifier(g, x):
    return dense(g, g.Flatten(g.GlobalAveragePool(x) if g.chance(0.6) else x))


def attention(g, x):
    rank = len(g.shape(x))
    if rank < 2:
        raise UnsuitableError
    keys = g.Transpose(operand_like(g, x, False), perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = g.Mul(g.MatMul(x, keys), g.const(0.25))
    scores = binary(g, scores) if g.chance(0.4) else scores
    return g.MatMul(g.Softmax(scores, axis=-1), operand_like(g, x, False))


def decision(g, x):
    """Ops with steps read only exact values, where rounding cannot move a step."""
    shape = g.shape(x)
    source = g.earlier(lambda name: name in g.exact and g.shape(name) == shape) or g.input(*shape)
    kind = g.pick("where", "mask", "floor", "position", "top")
    if kind == "where":
        return g.Where(g.Greater(source, g.const(0.25)), x, operand_like(g, x))
    if kind == "mask":
        return g.Mul(g.Cast(g.Less(source, g.const(0)), to=1), x)
    if kind == "floor":
        return g.Add(g.pick(g.Floor, g.Sign)(source), x)
    axis = axis_of(g, x)
    if kind == "position":
        return g.Add(g.Cast(g.pick(g.ArgMax, g.ArgMin)(source, axis=axis), to=1), x)
    return g.TopK(source, g.ints([g.between(1, min(shape[axis], 5))]), axis=axis, outputs=2)[0]


ON_IMAGES = (
    *(conv, conv, pointwise, separable, separable, branches, branches, branches, winograd, pool),
    *(squeeze_and_excite, residual, conv_transpose, channels_last, shuffle, resize, blocks),
    *(instance_norm, classifier, winograd),
)
ON_ANYTHING = (
    *(activation, function, binary, binary, reshape, reshape, transpose, concatenate, cut, pad),
    *(repeat, gather, reduce, softmax, layer_norm, running_sum, dense, dense, attention, decision),
)
