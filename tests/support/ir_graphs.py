"""Graphs and layers in `clmlc.ir`, with random weights."""

from clmlc import ir


def random_const(rng, *shape):
    return ir.const(rng.uniform(-1, 1, shape))


def conv(rng, x, outputs, size=3, **attributes):
    attributes.setdefault("padding", size // 2)
    weight = rng.uniform(-1, 1, (outputs, x.shape[1], size, size)) / size
    return ir.nn.conv2d(x, ir.const(weight), **attributes)


def function_of(*results):
    return ir.Function(ir.free_vars(ir.Tuple(results)), list(results))


def branchy_function(rng):
    x = ir.var("x", (1, 6, 12, 12))
    values = [conv(rng, x, 8)]
    for number in range(9):
        first, second = (values[i] for i in rng.integers(len(values), size=2))
        joined = ir.concatenate([first, second], 1)
        values.append(ir.tanh(conv(rng, joined, 4 + 4 * (number % 3), 1 + 2 * (number % 2))))
    return ir.Function([x], ir.concatenate(values[-3:], 1))
