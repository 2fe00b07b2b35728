"""Moves for both formats that spell out layers which the compiler fuses, splits or stores apart."""

import contextlib
import math

import numpy as np

from tests.fuzz import moves, tflite_moves
from tests.fuzz.builder import UnsuitableError
from tests.fuzz.tflite_builder import TfliteBuilder
from tests.support.dialects import Onnx, Tflite

_FILLS = (-math.inf, -math.inf, -3e38, -1e9, -1e4)


def grow(g, x):
    """From any value, through a few such layers and some ordinary moves."""
    d = Tflite(g) if isinstance(g, TfliteBuilder) else Onnx(g)
    for _ in range(g.between(1, 3)):
        with contextlib.suppress(UnsuitableError):
            x = g.pick(*LAYERS)(g, d, g.earlier() if g.chance(0.15) else x)
        with contextlib.suppress(UnsuitableError):
            if g.chance(0.25):
                x = _conv(g, d, x) if g.chance(0.6) else _family(d).binary(g, x)


def _family(d):
    return tflite_moves if isinstance(d, Tflite) else moves


def _divisor(g, count, most=math.inf):
    return g.pick(*(n for n in range(1, count + 1) if count % n == 0 and n <= most))


def _with_rank(g, d, x, rank):
    shape = g.shape(x)
    if len(shape) == rank:
        return x
    return d.reshape(x, [-1, *([1] * rank + shape)[1 - rank :]])


def _conv(g, d, x):
    x = _with_rank(g, d, x, 4)
    return g.pick(_family(d).conv, _family(d).conv, _family(d).pool)(g, x)


def _dense(g, d, x, width):
    depth = g.shape(x)[-1]
    bound = (3 / depth) ** 0.5
    return d.add(d.matmul(x, g.weight(depth, width, low=-bound, high=bound)), g.weight(width))


def _as_tokens(g, d, x):
    """(batch, tokens, features)."""
    if len(g.shape(x)) != 4:
        return _with_rank(g, d, x, 3)
    batch, channels = g.shape(x)[0], g.shape(x)[d.channel_axis]
    if d.channel_axis == 3:
        return d.reshape(x, [batch, -1, channels])
    return d.transpose(d.reshape(x, [batch, channels, -1]), [0, 2, 1])


@contextlib.contextmanager
def _masking(g):
    """Masked scores may be of any size. They are no outputs, and no other move reads them."""
    first, results, g.largest_value, usual = len(g.nodes), list(g.results), None, g.largest_value
    try:
        yield
    finally:
        g.largest_value, g.results = usual, results
        for node in g.nodes[first:]:
            node["masks"] = True


def _seen(g, d, batch, queries, keys, may_be_blind):
    if g.chance(0.3):
        padding = g.input(batch, 1, g.pick(1, queries), keys)
        limits = [-2] * (not may_be_blind) + [g.pick(-0.5, 0.75)] * keys
        return d.greater(padding, d.number(limits[:keys]))
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    before, after = (g.pick(999, 999, 0, g.between(-1, 9)) for _ in range(2))
    seen = (-before <= ahead) & (ahead <= g.pick(after, 0, max(keys - queries, 0)))
    seen = seen & (ahead % 3 != 1) if g.chance(0.15) else seen
    if not (may_be_blind or seen.any(1).all()):
        seen[:, 0] = True
    return g.const(seen.tolist(), "bool")


def _weights(g, d, scores):
    (batch, _, queries, keys), is_safe = g.shape(scores), g.chance(0.3)
    with _masking(g):
        for _ in range(g.pick(0, 1, 1, 1, 2) if is_safe else g.pick(0, 1, 1)):
            seen = _seen(g, d, batch, queries, keys, is_safe)
            fill = d.number(-math.inf if is_safe else g.pick(*_FILLS))
            # LiteRT's ADD clamps an infinity, and so would hide that a row sees nothing.
            if g.chance(0.5) or (is_safe and isinstance(d, Tflite)):
                scores = d.where(seen, scores, fill)
            else:
                scores = d.add(scores, d.where(seen, d.number(0), fill))
        weights = d.safe_softmax(scores) if is_safe else d.softmax(scores)
    g.results.append(weights)
    return weights


def attention(g, d, x):
    x = _as_tokens(g, d, x)
    (batch, queries, _), shared, group = g.shape(x), g.pick(1, 1, 2, 3), g.pick(1, 1, 2)
    other = x if g.chance(0.6) else g.input(batch, g.pick(2, 3, 8, 17, 70, 130), g.pick(3, 8))
    keys, heads, depth = g.shape(other)[1], shared * group, g.pick(1, 3, 4, 5, 8, 16)
    width = g.pick(depth, depth, 1, 6, 36)

    def split(source, count, size):
        y = d.reshape(_dense(g, d, source, count * size), [batch, -1, count, size])
        y = d.transpose(y, [0, 2, 1, 3])
        if count in (1, heads):
            return y
        y = d.expand(d.reshape(y, [batch, count, 1, keys, size]), [batch, count, group, keys, size])
        return d.reshape(y, [batch, heads, keys, size])

    q, k, v = split(x, heads, depth), split(other, shared, depth), split(other, shared, width)
    scale, where = d.number(depth**-0.5), g.pick("query", "scores", "scores")
    q = d.multiply(q, scale) if where == "query" else q
    if g.chance(0.2):
        scores = d.transpose(d.matmul(k, q, 4, (False, True)), [0, 1, 3, 2])
    else:
        scores = d.matmul(q, k, 4, (False, True))
    scores = d.multiply(scores, scale) if where == "scores" else scores
    if g.chance(0.15):
        scores = d.multiply(d.tanh(scores), d.number(3))
    if g.chance(0.3):
        sides = (g.pick(1, n) for n in (heads, queries))
        scores = d.add(scores, g.pick(g.weight, g.input)(*sides, keys))
    if queries == keys and g.chance(0.07):
        scores = d.add(scores, d.transpose(scores, [0, 1, 3, 2]))
    weights = _weights(g, d, scores)
    if g.chance(0.25):
        mixed = d.transpose(d.matmul(v, weights, 4, (True, True)), [0, 3, 1, 2])
    else:
        mixed = d.transpose(d.matmul(weights, v, 4), [0, 2, 1, 3])
    return d.reshape(mixed, [batch, queries, heads * width])


def _normalised(d, x, axes, centre=True):
    x = d.subtract(x, d.reduce("mean", x, axes)) if centre else x
    return d.divide(x, d.sqrt(d.add(d.reduce("mean", d.multiply(x, x), axes), d.number(0.01))))


def residual_and_norm(g, d, x):
    x = _as_tokens(g, d, x)
    width = g.shape(x)[-1]
    total = d.add(x, g.pick(lambda: g.input(*g.shape(x)), lambda: d.tanh(x))())
    y = d.multiply(_normalised(d, total, [2], g.chance(0.7)), g.weight(width))
    return d.add(total, _dense(g, d, y, width))


def group_norm(g, d, x):
    x = _conv(g, d, x) if g.chance(0.7) else _with_rank(g, d, x, 4)
    shape, axis = g.shape(x), d.channel_axis
    groups = _divisor(g, shape[axis])
    if axis == 3:
        y = _normalised(d, d.reshape(x, [shape[0], -1, groups, shape[3] // groups]), [1, 3])
    elif g.chance(0.5):
        y = _normalised(d, d.reshape(x, [shape[0], groups, -1]), [2])
    else:
        affine = (g.weight(groups) if g.chance(0.3) else d.number([n] * groups) for n in (1, 0))
        y = g.InstanceNormalization(d.reshape(x, [shape[0], groups, -1]), *affine, epsilon=0.01)
    per_channel = [shape[axis], 1, 1][: 4 - axis]
    y = d.add(d.multiply(d.reshape(y, shape), g.weight(*per_channel)), g.weight(*per_channel))
    return _conv(g, d, y) if g.chance(0.6) else y


def long_reduction(g, d, x):
    sides = [g.pick(1, 2, 3, 4, 9), g.pick(129, 257, 512, 1000, 1028, 4099)][:: g.pick(1, 1, -1)]
    exact = g.input(*sides)
    axes = g.pick(*[[sides.index(max(sides))]] * 3, [0, 1])
    if g.chance(0.15):
        return d.argmax(exact, axes[0])
    long = d.add(exact, d.reduce("max", d.reshape(x, [-1]), [0]))
    if g.chance(0.3):
        long = _conv(g, d, d.reshape(long, [1, *sides[:: 1 if d.channel_axis == 1 else -1], 1]))
        axes = [axis for axis, extent in enumerate(g.shape(long)) if extent > 30 or g.chance(0.3)]
    return g.pick(
        lambda: d.reduce(g.pick("mean", "max", "min", "sum"), long, axes or [0], g.chance(0.5)),
        lambda: d.softmax(long, log=g.chance(0.4)),
        lambda: _normalised(d, long, axes or [0], g.chance(0.7)),
    )()


def _rolled(g, d, x, axis, shift):
    rank, extent = len(g.shape(x)), g.shape(x)[axis]
    if not (cut := shift % extent):
        return x
    return d.join([d.cut(x, rank, axis, cut, extent), d.cut(x, rank, axis, 0, cut)], axis)


def roll(g, d, x):
    x = _conv(g, d, x) if g.chance(0.6) else x
    x = _rolled(g, d, x, moves.axis_of(g, x), g.pick(1, 2, 4, 4, 8, -1))
    return _conv(g, d, x) if g.chance(0.5) else x


def shifted_windows(g, d, x):
    x = _with_rank(g, d, x, 4)
    (batch, height, width, channels), shift = g.shape(x), g.pick(0, 1, 2)
    tall, wide = _divisor(g, height), _divisor(g, width)
    y = _rolled(g, d, _rolled(g, d, _normalised(d, x, [3]), 1, shift), 2, shift)
    y = d.reshape(y, [batch * height // tall, tall, width // wide, wide * channels])
    y = d.reshape(d.transpose(y, [0, 2, 1, 3]), [-1, tall * wide, channels])
    y = _dense(g, d, attention(g, d, y) if g.chance(0.4) else y, channels)
    y = d.transpose(d.reshape(y, [-1, width // wide, tall, wide * channels]), [0, 2, 1, 3])
    y = d.reshape(y, g.shape(x))
    return d.add(x, _rolled(g, d, _rolled(g, d, y, 1, -shift), 2, -shift))


def products_between_convolutions(g, d, x):
    x = _conv(g, d, x)
    shape, y = g.shape(x), _as_tokens(g, d, x)
    y = g.pick(lambda: y, lambda: _normalised(d, y, [2]), lambda: attention(g, d, y))()
    y = _dense(g, d, d.tanh(_dense(g, d, y, g.pick(*moves.CHANNELS))), shape[d.channel_axis])
    y = d.reshape(d.transpose(y, [0, 2, 1]) if d.channel_axis == 1 else y, shape)
    return _conv(g, d, d.add(*[x, y][:: g.pick(1, -1)]) if g.chance(0.6) else y)


def long_rows(g, d, x):
    """With a small limit on textures, their rows wrap."""
    x = _with_rank(g, d, x, 4)
    batch, channels = g.shape(x)[0], g.shape(x)[d.channel_axis]
    space = [_divisor(g, math.prod(g.shape(x)) // batch // channels, 3), -1][:: g.pick(1, -1)]
    x = d.reshape(
        x, [batch, channels, *space] if d.channel_axis == 1 else [batch, *space, channels]
    )
    x = _conv(g, d, x)
    return _conv(g, d, d.join([x, d.tanh(x)], d.channel_axis) if g.chance(0.4) else x)


def _filtered(g, d, x, outputs, size, strides=(1, 1), is_padded=True, is_depthwise=False):
    inputs = g.shape(x)[d.channel_axis]
    outputs, group = (inputs, inputs) if is_depthwise else (outputs, 1)
    if d.channel_axis == 1:
        pads = [n // 2 * is_padded for n in size] * 2
        return moves.convolve(g, x, outputs, size, group, strides=list(strides), pads=pads)
    fields = {"padding": int(not is_padded), "strideH": strides[0], "strideW": strides[1]}
    op, shape, fields["options"] = "CONV_2D", (outputs, *size, inputs), "Conv2D"
    if is_depthwise:
        op, shape = "DEPTHWISE_CONV_2D", (1, *size, inputs)
        fields |= {"options": "DepthwiseConv2D", "depthMultiplier": 1}
    return tflite_moves.filtered(g, op, x, shape, outputs, math.prod(shape) // outputs, **fields)


def long_window(g, d, x):
    size = [g.pick(8, 9, 11, 13, 31), g.pick(1, 1, 3, 9)][:: g.pick(1, -1)]
    x, strides = _with_rank(g, d, x, 4), [g.pick(1, 1, 2), g.pick(1, 1, 3)]
    return _filtered(g, d, x, g.pick(3, 4, 7), size, strides, is_depthwise=g.chance(0.5))


def wide_products(g, d, x):
    """Deep and wide enough to stage, and at times for a tail that is written once."""
    depth, width = g.pick(16, 35, 70, 260), g.pick(16, 30, 37, 64)
    if g.chance(0.4):
        return d.tanh(_dense(g, d, d.tanh(_dense(g, d, _as_tokens(g, d, x), depth)), width))
    x = _filtered(g, d, _with_rank(g, d, x, 4), min(depth, 70), [1, 1])
    return d.tanh(_filtered(g, d, d.tanh(x), width, [g.pick(1, 3)] * 2))


def patches(g, d, x):
    size = [g.pick(1, 2, 4), g.pick(4, 4, 8)]
    sides = [n * g.between(1, 4) + g.chance(0.1) for n in size]
    sides.insert(d.channel_axis - 1, g.pick(1, 3, 4))
    image = d.add(g.input(g.pick(1, 2), *sides), d.reduce("max", d.reshape(x, [-1]), [0]))
    return _as_tokens(g, d, _filtered(g, d, image, g.pick(*moves.CHANNELS), size, size, False))


LAYERS = (
    *(attention, attention, attention, group_norm, group_norm, long_reduction, long_reduction),
    *(residual_and_norm, roll, shifted_windows, products_between_convolutions, long_rows),
    *(long_window, wide_products, wide_products, patches),
)
