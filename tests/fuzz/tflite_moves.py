"""The ways in which a TFLite graph grows. They speak of floats, and the builder quantises them."""

import math

from tests.fuzz.builder import UnsuitableError
from tests.fuzz.moves import CHANNELS, axis_of, operand_like
from tests.fuzz.tflite_builder import WEIGHT_TYPES

_UNARY = (
    *("ABS", "COS", "ELU", "EXP", "HARD_SWISH", "LOGISTIC", "NEG", "RELU", "RELU6"),
    *("RELU_0_TO_1", "RELU_N1_TO_1", "SIN", "SQUARE", "TANH"),
)
# LiteRT rounds the data that meets quantised weights to 8 bits, and clmlc does not.
_HYBRID_NOISE = 4e-3


def fused(g):
    return {"fusedActivationFunction": g.pick(0, 0, 1, 2, 3)}


def any_axis(g, x):
    return axis_of(g, x) - g.pick(0, len(g.shape(x)))


def floats(g, x):
    return g.DEQUANTIZE(x, dtype="float32") if g.grid(x) else x


def positive(g, x):
    return g.ADD(g.ABS(x), g.const(0.5), options="Add")


def indices(g, extent, *shape):
    if g.chance(0.5):
        return g.input(*shape, low=0, high=extent - 0.5, dtype=g.pick("int32", "int64"))
    return g.const(_nested(shape, lambda: g.between(0, extent - 1)), "int32")


def _nested(shape, draw):
    return [_nested(shape[1:], draw) for _ in range(shape[0])] if shape else draw()


def convert(g, x):
    if not g.grid(x):
        return g.quantised(x, g.pick("int8", "int8", "uint8", "int16"))
    if g.chance(0.5):
        return floats(g, x)
    dtype = g.pick("int8", "uint8", "int16")
    return g.QUANTIZE(x, dtype=dtype, grid=g.calibrated(g.real(x), dtype))


def unary(g, x):
    return g.pick(
        *[lambda: getattr(g, g.pick(*_UNARY))(x)] * 5,
        lambda: g.LEAKY_RELU(x, options="LeakyRelu", alpha=g.pick(0.1, 0.5, 1.5)),
        lambda: g.GELU(x, options="Gelu", approximate=g.chance(0.5)),
        lambda: getattr(g, g.pick("LOG", "RSQRT", "SQRT"))(positive(g, x)),
    )()


def binary(g, x):
    operands = [x, operand_like(g, x)][:: g.pick(1, -1)]
    op = g.pick("Add", "Add", "Sub", "Mul", "Mul", "Div")
    if op == "Div":
        operands[1] = positive(g, operands[1])
    if g.chance(0.3):
        return getattr(g, g.pick("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU"))(*operands)
    return getattr(g, op.upper())(*operands, options=op, **fused(g))


def steps(g, x):
    """Functions that jump, on values that no precision rounds."""
    a = g.input(*g.shape(x), low=-4, high=4)
    b = g.input(*g.shape(x)[-1:], low=0.5, high=3)
    if g.chance(0.4):
        jumped = getattr(g, g.pick("FLOOR", "CEIL", "ROUND", "SIGN"))(a)
    else:
        if g.chance(0.3):
            a = g.CAST(a, dtype=g.pick("uint8", "int8", "bool"))
        a = g.CAST(a, dtype="int32")
        b = g.const(_nested(g.shape(b), lambda: g.pick(-3, -2, -1, 1, 2, 5)), "int32")
        op = g.pick("Add", "Div", "Mul", "Sub")
        if g.chance(0.5):
            whole = getattr(g, op.upper())(a, b, options=op, dtype="int32", **fused(g))
        else:
            op = g.pick("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "BITWISE_XOR")
            whole = getattr(g, op)(a, b, dtype="int32")
        jumped = g.CAST(whole)
    return g.ADD(x, jumped, options="Add")


def select(g, x):
    # LiteRT drops the axes of a result of one element.
    if g.values[x].size == 1:
        raise UnsuitableError
    op = g.pick("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
    shape = g.pick(g.shape(x), g.shape(x)[:1], g.shape(x)[-1:])
    pair = [g.input(*shape, low=-2, high=2, dtype="int32") for _ in range(2)]
    choose = g.SELECT if shape == g.shape(x)[:1] else g.SELECT_V2
    return choose(getattr(g, op)(*pair, dtype="bool"), x, g.weight(*g.shape(x)))


def dequantised(g, weight):
    """Any form that DEQUANTIZE reads. LiteRT then computes in float, so the check is tight."""
    shape, dtype = g.shape(weight), g.pick(*WEIGHT_TYPES)
    if g.chance(0.5):
        stored = g.asymmetric(weight, dtype, g.pick(None, 0, axis_of(g, weight)))
    else:
        blocks = [g.pick(1, 1, 1, n, g.between(1, n)) for n in shape[:-1]]
        stored = g.in_blocks(weight, dtype, [*blocks, g.pick(4, 8, 16, 32, 32, g.between(2, 70))])
    weight = g.DEQUANTIZE(stored, dtype="float32")
    g.results.remove(weight)
    return weight


def in_whole_blocks(g, matrix):
    """What FULLY_CONNECTED and EMBEDDING_LOOKUP read themselves."""
    if (depth := g.shape(matrix)[1]) % 32 == 0 and g.chance(0.5):
        return g.in_blocks(matrix, "int4", 32 * g.divisor(depth // 32))
    return g.in_blocks(matrix, g.pick(*WEIGHT_TYPES), [1, g.divisor(depth)])


def filtered(g, op, x, shape, outputs, fan_in, *before, **attributes):
    """A layer whose weights are floats, halves, or quantised whatever its data is."""
    bound = (3 / fan_in) ** 0.5
    weight = g.weight(*shape, low=-bound, high=bound)
    bias = "" if op == "FULLY_CONNECTED" and g.chance(0.2) else g.weight(outputs)
    if not g.grid(x) and g.chance(0.25):
        weight = dequantised(g, weight)
    elif not g.grid(x) and op == "FULLY_CONNECTED" and g.chance(0.25):
        weight = in_whole_blocks(g, weight)
        attributes |= {"dtype": "float32", "noise": _HYBRID_NOISE}
    elif not g.grid(x) and g.chance(0.3):
        # LiteRT's depthwise kernel reads a scale for each channel, however many there are.
        axis = 3 if op == "DEPTHWISE_CONV_2D" else g.pick(None, 0)
        # With float data, its convolution reads int2 as int8.
        narrowest = "int2" if op == "FULLY_CONNECTED" else "int4"
        weight = g.symmetric(weight, g.pick("int8", "int8", "int4", narrowest), axis)
        if axis is None and g.types[weight]["dtype"] == "int8" and g.chance(0.5):
            g.types[weight]["dtype"] = "uint8"
        attributes |= {"dtype": "float32", "noise": _HYBRID_NOISE}
    elif not g.grid(x) and g.chance(0.2):
        halves = g.const(g.values[weight].tolist(), "float16")
        weight = g.DEQUANTIZE(halves, dtype="float32")
        g.results.remove(weight)
    operands = (*before, weight, x) if before else (x, weight)
    # The noise goes by the result's size, so a clip would hide how coarsely large data is rounded.
    is_coarse = "noise" in attributes and abs(g.values[x]).max() > 8
    return getattr(g, op)(*operands, bias, **({} if is_coarse else fused(g)), **attributes)


def window(g):
    return {"padding": g.pick(0, 0, 1), "strideH": g.pick(1, 1, 2, 3), "strideW": g.pick(1, 2, 3)}


def kernel(g, x, geometry, dilations=(1, 1)):
    """Without padding, it must fit."""
    sizes = [(g.pick(1, 2, 3, 3, 5), n, d) for n, d in zip(g.shape(x)[1:3], dilations, strict=True)]
    return [min(k, (n - 1) // d + 1) if geometry["padding"] else k for k, n, d in sizes]


def conv(g, x):
    inputs, dilations = g.shape(x)[3], (g.pick(1, 1, 2), g.pick(1, 1, 3))
    geometry = {**window(g), "dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    size = kernel(g, x, geometry, dilations)
    if g.chance(0.35):
        multiplier = g.pick(1, 1, 2, 3)
        if inputs * multiplier > 2048:
            raise UnsuitableError  # With thousands of channels, LiteRT's kernel never returns.
        geometry |= {"options": "DepthwiseConv2D", "depthMultiplier": multiplier}
        shape = (1, *size, inputs * multiplier)
        return filtered(g, "DEPTHWISE_CONV_2D", x, shape, shape[3], math.prod(size), **geometry)
    groups = g.pick(*(n for n in (1, 2, 3, 4) if inputs % n == 0)) if g.chance(0.2) else 1
    shape = (groups * g.pick(*CHANNELS[:9]), *size, inputs // groups)
    fan_in = math.prod(shape[1:])
    return filtered(g, "CONV_2D", x, shape, shape[0], fan_in, options="Conv2D", **geometry)


def conv_transpose(g, x):
    (batch, *sides, inputs), geometry = g.shape(x), window(g)
    shape = (g.pick(*CHANNELS[:7]), g.between(1, 4), g.between(1, 4), inputs)
    strides, space = (geometry["strideH"], geometry["strideW"]), []
    for side, size, stride in zip(sides, shape[1:3], strides, strict=True):
        least = (side - 1) * stride + (size if geometry["padding"] else 1)
        space.append(least + g.between(0, stride - 1))
    result = g.ints([batch, *space, shape[0]])
    geometry["options"] = "TransposeConv"
    return filtered(g, "TRANSPOSE_CONV", x, shape, shape[0], 4 * inputs, result, **geometry)


def pool(g, x):
    geometry = window(g)
    height, width = g.shape(x)[1:3] if g.chance(0.15) else kernel(g, x, geometry)
    op = getattr(g, g.pick("AVERAGE_POOL_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"))
    return op(x, options="Pool2D", filterHeight=height, filterWidth=width, **geometry, **fused(g))


def resize(g, x):
    size = g.ints(g.pick(2 * side, g.between(1, 30)) for side in g.shape(x)[1:3])
    mode = g.pick({}, {"alignCorners": True}, {"halfPixelCenters": True})
    if g.chance(0.6):
        return g.RESIZE_BILINEAR(x, size, options="ResizeBilinear", **mode)
    mode = {"alignCorners": g.chance(0.4), "halfPixelCenters": g.chance(0.5)}
    return g.RESIZE_NEAREST_NEIGHBOR(x, size, options="ResizeNearestNeighbor", **mode)


def blocks(g, x):
    sizes = [g.between(1, 3), g.between(1, 3)]
    if g.chance(0.4):
        op = g.pick("DepthToSpace", "SpaceToDepth")
        name = "DEPTH_TO_SPACE" if op == "DepthToSpace" else "SPACE_TO_DEPTH"
        return getattr(g, name)(x, options=op, blockSize=2)
    firsts = [g.between(0, 2) for _ in sizes]
    triples = zip(firsts, g.shape(x)[1:3], sizes, strict=True)
    widths = [[first, -(first + side) % size] for first, side, size in triples]
    batched = g.SPACE_TO_BATCH_ND(x, g.ints(sizes), g.ints(widths))
    return g.BATCH_TO_SPACE_ND(batched, g.ints(sizes), g.ints(w[:: g.pick(1, -1)] for w in widths))


def local_norm(g, x):
    numbers = {"radius": g.pick(0, 1, 2, 20), "bias": 1.5, "alpha": 0.3, "beta": g.pick(0.5, 0.75)}
    options = "LocalResponseNormalization"
    return g.LOCAL_RESPONSE_NORMALIZATION(floats(g, x), options=options, **numbers)


def dense(g, x):
    axis_of(g, x)
    keeps, outputs = g.chance(0.5), g.pick(*CHANNELS)
    width = math.prod(g.shape(x)[-1 if keeps else axis_of(g, x) :])
    attributes = {"keepNumDims": keeps, "asymmetricQuantizeInputs": g.chance(0.5)}
    attributes["options"] = "FullyConnected"
    return filtered(g, "FULLY_CONNECTED", x, (outputs, width), outputs, width, **attributes)


def deep_dense(g, x):
    """From one row to many, and deep enough for several words and blocks of packed weights."""
    depth = g.pick(32, 64, 96, 128, 256, g.between(17, 300))
    x = g.input(g.pick(1, 1, 1, 2, 3, 4, 5, 9, 33, 70), depth)
    x = g.quantised(x, "int8") if g.chance(0.15) else x
    outputs = g.pick(*CHANNELS, 64, 67, 130)
    attributes = {"options": "FullyConnected"}
    return filtered(g, "FULLY_CONNECTED", x, (outputs, depth), outputs, depth, **attributes)


def look_up(g, x):
    table = g.weight(g.pick(*CHANNELS), g.pick(32, 64, g.between(2, 70)))
    ids = g.input(g.between(1, 5), low=0, high=g.shape(table)[0] - 0.5, dtype="int32")
    if g.chance(0.5):
        return g.EMBEDDING_LOOKUP(ids, in_whole_blocks(g, table), dtype="float32")
    axis = g.pick(0, 0, 1) if g.shape(table)[1] >= g.shape(table)[0] else 0
    return g.GATHER(dequantised(g, table), ids, options="Gather", axis=axis)


def matmul(g, x):
    if len(shape := g.shape(x)) < 2:
        raise UnsuitableError
    left, right = g.chance(0.3), g.chance(0.5)
    sides = [shape[-2 if left else -1], g.pick(*CHANNELS)][:: -1 if right else 1]
    batch = [g.pick(1, n) for n in shape[g.between(0, len(shape) - 2) : -2]]
    other = g.pick(g.weight, g.input)(*batch, *sides)
    if not (g.grid(x) or g.tensors[other]["input"]) and g.chance(0.5):
        other = dequantised(g, other)
    return g.BATCH_MATMUL(x, other, options="BatchMatMul", adjX=left, adjY=right)


def reduce(g, x):
    axes = g.ints(any_axis(g, x) for _ in range(g.between(1, 3)))
    op = g.pick("MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
    source = floats(g, x) if op == "REDUCE_PROD" else x
    return getattr(g, op)(source, axes, options="Reducer", keepDims=g.chance(0.5))


def rows(g, x):
    axis = g.const(any_axis(g, x), "int32")
    flags = {"exclusive": g.chance(0.5), "reverse": g.chance(0.5)}
    return g.pick(
        lambda: g.SOFTMAX(x, options="Softmax", beta=g.pick(1, 1, 0.4, 2.5)),
        lambda: g.LOG_SOFTMAX(x),
        lambda: g.L2_NORMALIZATION(x, options="L2Norm"),
        lambda: g.CUMSUM(floats(g, x), axis, options="Cumsum", **flags),
    )()


def rank_order(g, x):
    x = x if x in g.exact else g.input(*g.shape(x))
    axis = g.const(any_axis(g, x), "int32")
    if g.grid(x) or g.chance(0.5):
        op, (dtype, code) = g.pick("Max", "Min"), g.pick(("int32", 2), ("int64", 4))
        find = getattr(g, f"ARG_{op.upper()}")
        return find(x, axis, options=f"Arg{op}", outputType=code, dtype=dtype)
    count = g.const(g.between(1, g.shape(x)[-1]), "int32")
    return g.TOPK_V2(x, count, outputs=2, dtype=["float32", "int32"])


def reshape(g, x):
    axis_of(g, x)
    shape = g.shape(x)
    cut = g.between(0, len(shape))
    merged = [*shape[:cut], g.pick(-1, math.prod(shape[cut:]))]
    ones = [axis - g.pick(0, len(shape)) for axis, n in enumerate(shape) if n == 1]
    order = [
        axis - g.pick(0, len(shape)) for axis in g.random.sample(range(len(shape)), len(shape))
    ]
    return g.pick(
        lambda: g.RESHAPE(x, g.ints(merged)),
        lambda: g.RESHAPE(x, options="Reshape", newShape=merged),
        lambda: g.SQUEEZE(x, options="Squeeze", squeezeDims=ones[: g.between(0, 2)]),
        lambda: g.EXPAND_DIMS(x, g.const(g.between(-len(shape) - 1, len(shape)), "int32")),
        lambda: g.TRANSPOSE(x, g.ints(order)),
        lambda: g.REVERSE_V2(x, g.ints([any_axis(g, x)])),
        lambda: g.TILE(x, g.ints(g.pick(1, 1, 2, 3) for _ in shape)),
        lambda: g.BROADCAST_TO(x, g.ints([2, *(g.pick(1, 3) if n == 1 else n for n in shape)])),
    )()


def join(g, x):
    shape, axis = g.shape(x), any_axis(g, x)
    if g.chance(0.3):
        axis = g.between(-len(shape) - 1, len(shape))
        return g.PACK(x, operand_like(g, x, False), options="Pack", valuesCount=2, axis=axis)
    parts = [x]
    for _ in range(g.between(1, 2)):
        shape[axis] = g.between(1, 5)
        parts.insert(g.between(0, 1), g.pick(g.weight, g.input)(*shape))
    return g.CONCATENATION(*parts, options="Concatenation", axis=axis)


def split(g, x):
    axis = any_axis(g, x)
    extent, number = g.shape(x)[axis], g.const(axis, "int32")
    if extent <= 3 and g.chance(0.5):
        return g.UNPACK(x, outputs=extent, options="Unpack", num=extent, axis=axis)
    if extent % 2 == 0 and g.chance(0.5):
        return g.SPLIT(number, x, outputs=2, options="Split", numSplits=2)
    sizes = g.ints([g.between(1, extent), -1][:: g.pick(1, -1)])
    return g.SPLIT_V(x, sizes, number, outputs=2, options="SplitV", numSplits=2)


def cut(g, x):
    axis_of(g, x)
    shape = g.shape(x)
    if g.chance(0.25):
        begins = [g.between(0, n - 1) for n in shape]
        sizes = (g.pick(-1, g.between(1, n - b)) for n, b in zip(shape, begins, strict=True))
        return g.SLICE(x, g.ints(begins), g.ints(sizes))
    kinds = [g.pick("cut", "cut", "cut", "shrinkAxis") for _ in shape]
    entries = list(zip(kinds, shape, strict=True))
    first = g.between(0, len(shape))
    # LiteRT misreads an ellipsis of no axes, and overruns its result if an offset has masks.
    offset = g.chance(0.15)
    if first < len(shape) and not offset and g.chance(0.25):
        entries[first : g.between(first + 1, len(shape))] = [("ellipsis", 1)]
    elif g.chance(0.2):
        del entries[max(first, 1) :]
    if g.chance(0.2):
        entries.insert(g.between(0, len(entries)), ("newAxis", 1))
    bounds, masks = [], {}
    for position, (kind, n) in enumerate(entries):
        step = g.pick(1, 1, 2, 3, -1, -2) if kind == "cut" else 1
        begin = g.between(0, n - 1)
        end = begin + step * (g.between(1, n + 1) if kind == "cut" else 1)
        if offset:
            end = min(max(end, 0), n) - begin
        elif end < 0 or (end < n and g.chance(0.3)):
            end -= n
        bounds.append((begin - n * g.chance(0.3), end, step))
        ends = [mark for mark in ("begin", "end") if not offset and g.chance(0.25)]
        for mark in ends if kind == "cut" else [kind]:
            masks[f"{mark}Mask"] = masks.get(f"{mark}Mask", 0) | 1 << position
    operands = map(g.ints, zip(*bounds, strict=True))
    return g.STRIDED_SLICE(x, *operands, options="StridedSlice", offset=offset, **masks)


def pad(g, x):
    axis_of(g, x)
    mode = g.pick(None, None, 0, 1)
    most = [2 if mode is None else min(n - 1 + mode, 3) for n in g.shape(x)]
    widths = g.ints([g.pick(0, g.between(0, n)) for _ in range(2)] for n in most)
    if mode is not None:
        return g.MIRROR_PAD(x, widths, options="MirrorPad", mode=mode)
    return g.PAD(x, widths) if g.chance(0.5) else g.PADV2(x, widths, g.const(0.75))


def gather(g, x):
    shape, axis = g.shape(x), axis_of(g, x)
    if g.chance(0.25):
        return g.GATHER_ND(x, indices(g, min(shape[: axis + 1]), g.between(1, 3), axis + 1))
    batches = g.pick(0, g.between(0, axis))
    chosen = indices(g, shape[axis], *shape[:batches], *[g.between(1, 3)] * g.between(0, 2))
    return g.GATHER(
        x, chosen, options="Gather", axis=axis - g.pick(0, len(shape)), batchDims=batches
    )


def update(g, x):
    axis_of(g, x)
    part = g.input(*(g.between(1, n) for n in g.shape(x)))
    start = g.input(len(g.shape(x)), low=-2, high=6, dtype="int32")
    return g.DYNAMIC_UPDATE_SLICE(x, part, start)


def made(g, x):
    """Tensors from nothing but numbers."""
    count = g.shape(x)[-1] if g.shape(x) else 3
    start, delta = g.pick(0, 0.3, -1), g.pick(1, -1) / g.between(3, 40)
    ids, table = g.input(1, low=0, high=3.5, dtype="int32"), g.weight(4, count + count % 2)
    if g.chance(0.3):
        return g.RANGE(*map(g.const, (start, start + delta * g.between(1, 50), delta)))
    if g.chance(0.4):
        table = g.symmetric(table, g.pick("int8", "int4"), g.pick(None, 0))
        return g.EMBEDDING_LOOKUP(ids, table, dtype="float32")
    if g.chance(0.5):
        return g.SCATTER_ND(g.ints([[2], [0], [2]]), g.input(3, count), g.ints([4, count]))
    operands = g.const(count + 3, "int32"), g.const(2.5), g.const(-1)
    return g.ONE_HOT(ids, *operands, options="OneHot", axis=g.pick(-1, 0, 1))


ON_IMAGES = (conv, conv, conv, conv_transpose, pool, pool, resize, resize, blocks, local_norm)
ON_ANYTHING = (
    *(convert, unary, unary, binary, binary, binary, dense, dense, matmul, reduce, reduce, rows),
    *(
        reshape,
        reshape,
        join,
        split,
        cut,
        cut,
        pad,
        gather,
        steps,
        select,
        rank_order,
        update,
        made,
        deep_dense,
        deep_dense,
        look_up,
    ),
)
