"""Moves whose weights are quantised, in each form that a device keeps packed."""

import math

from tests.fuzz import moves

_CODES = {"int8": (-128, 127), "uint8": (0, 255), "int4": (-8, 7), "uint4": (0, 15)}
_OWN = {"domain": "com.microsoft"}
_DEPTHS = (5, 16, 31, 32, 33, 64, 75, 128, 200, 257)
_ROWS = (1, 1, 1, 2, 3, 4, 5, 8, 9, 17, 40, 70)


def _scales(g, size, *shape):
    """Of about this size. Real files hold halves or floats, and some have either sign."""
    low = -size if g.chance(0.2) else size / 4
    return g.scales(*shape, low=low, high=size, are_halves=g.chance(0.5))


def _weight(g, shape, outputs, inputs, bound):
    """With scales for the tensor, an axis, or blocks along the inputs or the outputs."""
    dtype = g.pick(*_CODES)
    low, high = _CODES[dtype]
    axis = g.pick(outputs, outputs, outputs, inputs)
    form, how = g.pick("tensor", "axis", "axis", "blocks", "blocks"), {"axis": axis}
    grid = [] if form == "tensor" else [shape[axis]]
    if form == "blocks":
        axis, block = g.pick(inputs, inputs, inputs, outputs), g.pick(2, 3, 4, 8, 12, 16, 32, 64)
        grid = [-(-n // block) if a == axis else n for a, n in enumerate(shape)]
        # onnxruntime takes one scale for that of a whole tensor.
        how = {"axis": axis, "block_size": block} if math.prod(grid) > 1 else {}
        grid = grid if how else []
    zeros = [g.codes(*grid, low=low, high=high, dtype=dtype)] if g.chance(0.6) else []
    codes = g.codes(*shape, low=low, high=high, dtype=dtype)
    weight = g.DequantizeLinear(codes, _scales(g, 2 * bound / (high - low), *grid), *zeros, **how)
    g.results.remove(weight)
    return weight


def _rows(g, x):
    """Mostly a new input, since earlier values are seldom deep enough to fill several words."""
    if g.shape(x) and g.chance(0.4):
        return x
    return g.input(*g.pick([], [], [1], [2]), g.pick(*_ROWS), g.pick(*_DEPTHS))


def _biased(g, y):
    return moves.activation(g, g.Add(y, g.weight(g.shape(y)[-1]))) if g.chance(0.6) else y


def dense(g, x):
    x = _rows(g, x)
    shape, outputs = g.shape(x), g.pick(*moves.CHANNELS, 40, 70)
    bound = (3 / shape[-1]) ** 0.5
    if len(shape) == 2 and g.chance(0.4):
        weight = _weight(g, [outputs, shape[1]], 0, 1, bound)
        return g.Gemm(x, weight, g.weight(outputs), transB=1, alpha=g.pick(1.0, 0.5))
    if len(shape) > 1 and g.chance(0.15):
        return g.MatMul(_weight(g, [outputs, shape[-2]], 0, 1, (3 / shape[-2]) ** 0.5), x)
    batch = [g.pick(1, n) for n in shape[:-2]] if g.chance(0.2) else []
    weight = _weight(g, [*batch, shape[-1], outputs], len(batch) + 1, len(batch), bound)
    return _biased(g, g.MatMul(x, weight))


def _nbits(g, x):
    depth, outputs = g.shape(x)[-1], g.pick(*moves.CHANNELS, 40, 70)
    bits, block = g.pick(4, 4, 4, 8, 8, 2), g.pick(16, 32, 32, 64, 128)
    blocks = -(-depth // block)
    operands = [
        g.codes(outputs, blocks, block * bits // 8),
        _scales(g, (12 / depth) ** 0.5 / 2**bits, outputs, blocks),
    ]
    if bits == 4 and g.chance(0.2):
        operands.append(g.weight(outputs, blocks, low=0, high=15))
    elif g.chance(0.5):
        operands.append(g.codes(outputs, -(-blocks * bits // 8)))
    return g.MatMulNBits(x, *operands, K=depth, N=outputs, bits=bits, block_size=block, **_OWN)


def nbits(g, x):
    return _biased(g, _nbits(g, _rows(g, x)))


def projections(g, x):
    """Those of one tensor may become one product."""
    x = _rows(g, x)
    return g.Concat(*(g.pick(_nbits, _matmul)(g, x) for _ in range(g.pick(2, 3))), axis=-1)


def _matmul(g, x):
    depth = g.shape(x)[-1]
    return g.MatMul(x, _weight(g, [depth, g.pick(*moves.CHANNELS)], 1, 0, (3 / depth) ** 0.5))


def _indices(g, extent):
    shape = g.pick([1], [g.between(2, 9)], [2, g.between(1, 5)])
    return g.input(*shape, low=-extent, high=extent - 0.1, dtype=g.pick("int32", "int64"))


def look_up(g, x):
    shape = [g.pick(3, 9, 50, 131), *g.pick([], [], [3]), g.pick(*_DEPTHS[:7])]
    axis = g.pick(0, 0, 0, len(shape) - 1)
    table = _weight(g, shape, 0, len(shape) - 1, 1)
    rows = g.Gather(table, _indices(g, shape[axis]), axis=axis)
    if len(shape) == 2 and axis == 0 and g.chance(0.4):
        # The last layer of a language model is tied to its table.
        return g.MatMul(g.Mul(rows, g.const(0.125)), g.Transpose(table))
    return _biased(g, rows)


def block_look_up(g, x):
    dtype, block = g.pick("uint8", "uint8", "int4", "uint4"), g.pick(16, 32)
    shape, how = [g.pick(3, 9, 50, 131), g.pick(*_DEPTHS[:7])], {"block_size": block}
    if dtype == "uint8":
        how["bits"] = g.pick(4, 4, 8, 2)
        grid = [shape[0], -(-shape[1] * 8 // how["bits"] // block)]
        zeros = [shape[0], -(-grid[1] * how["bits"] // 8)]
    else:
        how |= {"gather_axis": g.pick(0, 0, 1), "quantize_axis": g.pick(1, 1, 0)}
        sides = enumerate(shape)
        zeros = grid = [-(-n // block) if a == how["quantize_axis"] else n for a, n in sides]
    kind = dict(zip(("low", "high"), _CODES[dtype], strict=True), dtype=dtype)
    operands = [
        g.codes(*shape, **kind),
        _indices(g, shape[how.get("gather_axis", 0)]),
        _scales(g, 2 / 2 ** how.get("bits", 4), *grid),
        *([g.codes(*zeros, **kind)] if g.chance(0.6) else []),
    ]
    return _biased(g, g.GatherBlockQuantized(*operands, **how, **_OWN))


def conv(g, x, op="Conv"):
    if g.chance(0.3):
        x = moves.same_conv(g, x, g.pick(16, 17, 22, 40), 1)
    inputs = g.shape(x)[1]
    group = g.pick(*(n for n in range(1, inputs + 1) if inputs % n == 0)) if g.chance(0.3) else 1
    outputs = g.pick(*moves.CHANNELS) if group == 1 else group * g.pick(1, 1, 2, 3, 4)
    kernel, attributes = moves.window(g, x)
    bound = (3 * group / inputs / math.prod(kernel)) ** 0.5
    if op == "Conv":
        weight = _weight(g, [outputs, inputs // group, *kernel], 0, 1, bound)
    else:
        weight = _weight(g, [inputs, outputs // group, *kernel], 1, 0, bound)
    return moves.tail(g, getattr(g, op)(x, weight, g.weight(outputs), group=group, **attributes))


def conv_transpose(g, x):
    return conv(g, x, "ConvTranspose")


def separable(g, x):
    channels, axes = g.shape(x)[1], len(g.shape(x)) - 2
    kernel, attributes = moves.window(g, x)
    filters = _weight(g, [channels, 1, *kernel], 0, 1, (3 / math.prod(kernel)) ** 0.5)
    x = moves.tail(g, g.Conv(x, filters, g.weight(channels), group=channels, **attributes))
    shape = [g.pick(*moves.CHANNELS), channels, *[1] * axes]
    return moves.tail(g, g.Conv(x, _weight(g, shape, 0, 1, (3 / channels) ** 0.5)))


ON_IMAGES = (conv, conv, conv, conv_transpose, separable)
ON_ANYTHING = (dense, dense, nbits, nbits, projections, look_up, block_look_up)
