"""Small models with state, and onnxruntime carrying that state from run to run."""

import numpy as np

from tests.support.comparing import TIGHT, assert_same
from tests.support.onnx_builder import Model, onnxruntime_outputs

SHAPE = (2, 3, 37, 5)
"""Of a cache: batch, heads, positions, features."""


def transposed(m, cache, row, at):
    first = [m.Transpose(x, perm=[2, 0, 1, 3]) for x in (cache, row)]
    return m.Transpose(
        m.ScatterND(first[0], m.Reshape(at, m.ints(1, 1)), first[1]), perm=[1, 2, 0, 3]
    )


def attend(m, query, cache):
    scores = m.MatMul(query, m.Transpose(cache, perm=[0, 1, 3, 2]))
    return m.MatMul(m.Softmax(scores, axis=-1), cache)


def recurrent():
    """`x1` is a hidden state, `x2` counts the runs, and `x3` picks a row, so a run can fail."""
    m = Model()
    x, hidden, count = m.input(3, 5), m.input(3, 7), m.input(value=np.int64(0))
    bias = m.Gather(m.weight(4, 7), m.input(value=np.int64(1)))
    mixed = m.Add(m.MatMul(x, m.weight(5, 7)), m.MatMul(hidden, m.weight(7, 7)))
    fed = m.Tanh(m.Add(mixed, bias))
    y = m.Add(m.Gemm(fed, m.weight(7, 2), m.weight(2)), m.Cast(count, to=1))
    state = {hidden: fed, count: m.Add(count, m.const(1, np.int64))}
    return m.proto(y, *state.values()), m.feeds, state


def frames(feeds, state, count, seed=0):
    """Floats are drawn anew for each."""
    random = np.random.default_rng(seed)
    return [
        {
            name: random.uniform(-1, 1, x.shape).astype(x.dtype) if x.dtype.kind == "f" else x
            for name, x in feeds.items()
            if name not in state
        }
        for _ in range(count)
    ]


def onnxruntime_stream(model, feeds, state, inputs):
    """For each run, its outputs and the state after it."""
    held = {name: np.zeros_like(feeds[name]) for name in state}
    for frame in inputs:
        outputs = onnxruntime_outputs(model, {**frame, **held})
        held = {name: outputs.pop(output) for name, output in state.items()}
        yield outputs, held


def check_stream(module, model, feeds, state, inputs):
    expected = onnxruntime_stream(model, feeds, state, inputs)
    for frame, (outputs, held) in zip(inputs, expected, strict=True):
        assert_same(module.run(frame), outputs, TIGHT[module.precision])
        found = module.get_state()
        assert_same({name: found[name] for name in held}, held, TIGHT[module.precision])
