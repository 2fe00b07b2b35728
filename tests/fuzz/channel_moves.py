"""Blocks that split, shuffle and join channels, as mobile networks and detectors do."""

from tests.fuzz import moves
from tests.fuzz.builder import UnsuitableError

_WIDTHS = (1, 2, 3, 4, 5, 6, 8, 8, 10, 12, 17)


def _layer(g, x, outputs=None, size=None):
    y = moves.same_conv(g, x, outputs or g.pick(*_WIDTHS), size)
    return g.pick(moves.activation, moves.activation, moves.tail)(g, y)


def _depthwise(g, x):
    channels = g.shape(x)[1]
    return moves.tail(g, moves.same_conv(g, x, channels, 3, channels))


def _pooled(g, x):
    axes = len(g.shape(x)) - 2
    return g.pick(g.MaxPool, g.AveragePool)(x, kernel_shape=[3] * axes, pads=[1] * 2 * axes)


def _unchanged(g, x):
    return x


def _branch(g, x):
    return g.pick(_layer, _layer, _depthwise, _pooled, _unchanged)(g, x)


def _read(g, x):
    y = g.pick(_unchanged, _unchanged, _depthwise, _pooled, moves.tail)(g, x)
    return _layer(g, y) if g.chance(0.8) else y


def _split(g, x, widths):
    return g.Split(x, g.ints(widths), axis=1, outputs=len(widths))


def _shuffled(g, x):
    batch, channels, *space = g.shape(x)
    if g.chance(0.2):
        return g.Gather(x, g.ints(g.random.sample(range(channels), channels)), axis=1)
    groups = [n for n in (2, 3, 4) if channels % n == 0]
    if not groups:
        raise UnsuitableError
    grouped = g.Reshape(x, g.ints([batch, g.pick(*groups), -1, *space]))
    swapped = g.Transpose(grouped, perm=[0, 2, 1, *range(3, 3 + len(space))])
    return g.Reshape(swapped, g.ints([batch, channels, *space]))


def shuffle_units(g, x):
    half = g.pick(*_WIDTHS)
    kept, changed = _layer(g, x, half), _layer(g, x, half)
    for _ in range(g.between(0, 3)):
        joined = _shuffled(g, g.Concat(kept, changed, axis=1))
        kept, changed = _split(g, joined, [half, half])[:: g.pick(1, 1, -1)]
        changed = _layer(g, _branch(g, changed), half, 1)
    return _read(g, _shuffled(g, g.Concat(kept, changed, axis=1)))


def shuffle(g, x):
    return _read(g, _shuffled(g, _branch(g, x)))


def ghost_module(g, x):
    first = _layer(g, x)
    joined = g.Concat(*[first, _branch(g, first)][:: g.pick(1, 1, -1)], axis=1)
    return _read(g, moves.tail(g, joined))


def split_branches(g, x):
    """MixNet's, Res2Net's, a partial convolution, or a cross-stage block."""
    widths = [g.pick(*_WIDTHS) for _ in range(g.between(2, 4))]
    widths = [widths[0]] * len(widths) if g.chance(0.5) else widths
    parts = _split(g, _layer(g, x, sum(widths)), widths)
    results = []
    for part in parts:
        adds = results and g.shape(results[-1]) == g.shape(part) and g.chance(0.3)
        results.append(_branch(g, g.Add(part, results[-1]) if adds else part))
    results += g.random.sample(parts, g.pick(0, 0, 1, 2))
    return _read(g, g.Concat(*g.random.sample(results, len(results)), axis=1))


def growing_stack(g, x):
    x = _layer(g, x)
    for _ in range(g.between(1, 3)):
        x = g.Concat(x, _read(g, x), axis=1)
    return _read(g, x)


def skip_connection(g, x):
    skip = _layer(g, x, g.pick(4, 8, 6))
    coarse = g.GlobalMaxPool(_branch(g, skip))
    sizes = g.ints([*g.shape(coarse)[:2], *g.shape(skip)[2:]])
    resized = g.Resize(coarse, "", "", sizes)
    return _read(g, g.Concat(*[skip, resized][:: g.pick(1, -1)], axis=1))


def heads(g, x):
    joined = [g.Concat(_layer(g, x), _branch(g, x), axis=1) for _ in range(2)]
    return g.Concat(*(g.Reshape(y, g.ints([g.shape(y)[0], -1])) for y in joined), axis=1)


ON_IMAGES = (
    *(shuffle_units, ghost_module, split_branches) * 2,
    *(shuffle, growing_stack, skip_connection, heads),
)
ON_ANYTHING = moves.ON_ANYTHING
