"""The fused ops that keep their state in variable tensors, over consecutive runs."""

import numpy as np
import pytest

import clmlc
from clmlc import ir
from clmlc.frontends import import_model
from clmlc.testing import assert_close
from tests.frontends.tflite.streams import check, compared, in_litert
from tests.support.comparing import TIGHT
from tests.support.packed_layers import bits_of_weights
from tests.support.tflite_builder import RELU, RELU6, Model, options

TANH, SIGN_BIT = 4, 5
BATCH, STEPS, FEATURES, CELLS, PROJECTED = 2, 3, 5, 7, 4
# LiteRT also rounds the data that meets int8 weights.
HYBRID_TOLERANCE = 3e-2


def weight(m, *shape, hybrid=False):
    if not hybrid:
        return m.weight(*shape, low=-0.6, high=0.6)
    grid = (m.rng.uniform(0.003, 0.005), 0)
    return m.weight(*shape, low=-127, high=127, dtype="int8", grid=grid)


def sequence(m, time_major=False, features=FEATURES, **fields):
    return m.input(*((STEPS, BATCH) if time_major else (BATCH, STEPS)), features, **fields)


def gates(features, make):
    return [-1 if "cifg" in features else make(), make(), make(), make()]


def lstm_weights(m, features):
    """Inputs 1 to 17, the state, and the weights of the norms."""
    hybrid, projects = "hybrid" in features, "projection" in features
    width = PROJECTED if projects else CELLS
    recurrent = (CELLS,) if "diagonal" in features else (CELLS, width)
    peepholes = gates(features, lambda: weight(m, CELLS, hybrid=hybrid))[:3]
    weights = [
        *gates(features, lambda: weight(m, CELLS, FEATURES, hybrid=hybrid)),
        *gates(features, lambda: weight(m, *recurrent, hybrid=hybrid)),
        *(peepholes if "peepholes" in features else [-1] * 3),
        *gates(features, lambda: m.weight(CELLS)),
        weight(m, width, CELLS, hybrid=hybrid) if projects else -1,
        m.weight(width, low=-0.2, high=0.2) if "projection_bias" in features else -1,
    ]
    norms = gates(features, lambda: m.weight(CELLS)) if "norms" in features else []
    return weights, [m.variable(BATCH, width), m.variable(BATCH, CELLS)], norms


def lstm_options(kind, features, **fields):
    clips = {"cellClip": 0.4, "projClip": 0.15} if "clips" in features else {}
    activation = RELU if "relu" in features else TANH
    return options(kind, fusedActivationFunction=activation, **clips, **fields)


def sequence_lstm(m, features="", x=None):
    features = features.split()
    weights, state, norms = lstm_weights(m, features)
    time_major, diagonal = "time_major" in features, "diagonal" in features
    fields = {"timeMajor": time_major, "diagonalRecurrentTensors": diagonal}
    return m.UNIDIRECTIONAL_SEQUENCE_LSTM(
        sequence(m, time_major) if x is None else x,
        *weights,
        *state,
        *norms,
        options=lstm_options("UnidirectionalSequenceLSTM", features, **fields),
    )


def tolerance_of(features):
    return HYBRID_TOLERANCE if "hybrid" in features else 1e-5


@pytest.mark.parametrize(
    "features",
    [
        "",
        "time_major cifg peepholes relu",
        "peepholes projection projection_bias clips",
        "norms peepholes projection",
        "norms cifg clips",
        "diagonal",
        "hybrid peepholes projection projection_bias",
    ],
)
def test_sequence_lstm(m, features):
    check(m, sequence_lstm(m, features), tolerance=tolerance_of(features))


def test_a_step_of_an_lstm_takes_three_launches(m):
    short, long = (
        len(clmlc.compile(m.save(sequence_lstm(m, x=m.input(BATCH, steps, FEATURES)))).steps)
        for m, steps in ((m, 3), (Model(m.path), 7))
    )
    assert long - short <= 3 * 4


@pytest.mark.parametrize("precision", ["float16_acc32", "float16"])
def test_stacked_lstms_in_half(m, precision):
    first = m.SLICE(sequence_lstm(m), m.const([0, 0, 0]), m.const([-1, -1, FEATURES]))
    y = sequence_lstm(m, "peepholes", x=first)
    check(m, y, precision=precision, tolerance=TIGHT[precision])


@pytest.mark.parametrize("features", ["", "norms cifg peepholes projection clips", "hybrid"])
def test_lstm_of_one_step(m, features):
    weights, state, norms = lstm_weights(m, features.split())
    x, settings = m.input(BATCH, FEATURES), lstm_options("LSTM", features.split())
    check(
        m, m.LSTM(x, *weights, *state, *norms, options=settings), tolerance=tolerance_of(features)
    )


def test_lstm_with_the_basic_kernel(m):
    x, hidden, cell = m.input(BATCH, FEATURES), m.variable(BATCH, CELLS), m.variable(BATCH, CELLS)
    weights = weight(m, 4 * CELLS, FEATURES + CELLS), m.weight(4 * CELLS)
    settings = lstm_options("LSTM", [], kernelType=1)
    check(m, *m.LSTM(x, hidden, *weights, cell, options=settings, dtypes=["float32"] * 4))


def both_ways(m, op_type, inputs, settings):
    dtypes = ["float32"] * (1 if settings.mergeOutputs else 2)
    return getattr(m, op_type)(*inputs, options=settings, dtypes=dtypes)


def bidirectional_lstm(m, features):
    features = features.split()
    time_major, width = "time_major" in features, 3 if "narrow" in features else FEATURES
    (forward, first, _), (backward, second, _) = (lstm_weights(m, features) for _ in "fb")
    x = sequence(m, time_major)
    auxiliary = sequence(m, time_major, width) if "auxiliary" in features else -1
    links = [n for _ in "fb" for n in gates(features, lambda: weight(m, CELLS, width))]
    inputs = [x, *forward, *backward, *first, *second, auxiliary]
    inputs += links if "linked" in features else [-1] * 8
    fields = {"timeMajor": time_major, "mergeOutputs": "merged" in features}
    settings = lstm_options("BidirectionalSequenceLSTM", features, **fields)
    return both_ways(m, "BIDIRECTIONAL_SEQUENCE_LSTM", inputs, settings)


@pytest.mark.parametrize(
    "features",
    [
        "",
        "time_major cifg peepholes projection projection_bias clips",
        "auxiliary linked",
        "auxiliary linked narrow",
        "auxiliary linked narrow time_major cifg merged",
        "auxiliary",
        "hybrid time_major",
    ],
)
def test_bidirectional_lstm(m, features):
    check(m, *bidirectional_lstm(m, features), tolerance=tolerance_of(features))


def rnn_weights(m, hybrid=False):
    matrices = (weight(m, CELLS, width, hybrid=hybrid) for width in (FEATURES, CELLS))
    return [*matrices, m.weight(CELLS), m.variable(BATCH, CELLS)]


@pytest.mark.parametrize("activation", [0, RELU6, TANH, SIGN_BIT])
def test_rnn_of_one_step(m, activation):
    settings = options("RNN", fusedActivationFunction=activation)
    check(m, m.RNN(m.input(BATCH, FEATURES), *rnn_weights(m), options=settings))


@pytest.mark.parametrize("features", ["", "time_major", "hybrid"])
def test_sequence_rnn(m, features):
    time_major = "time_major" in features
    settings = options("SequenceRNN", fusedActivationFunction=TANH, timeMajor=time_major)
    inputs = sequence(m, time_major), *rnn_weights(m, "hybrid" in features)
    y = m.UNIDIRECTIONAL_SEQUENCE_RNN(*inputs, options=settings)
    check(m, y, tolerance=tolerance_of(features))


def bidirectional_rnn(m, features):
    time_major, hybrid = "time_major" in features, "hybrid" in features
    width = 3 if "narrow" in features else FEATURES
    inputs = [sequence(m, time_major), *rnn_weights(m, hybrid), *rnn_weights(m, hybrid)]
    inputs.append(sequence(m, time_major, width) if "auxiliary" in features else -1)
    inputs += [weight(m, CELLS, width, hybrid=hybrid) if "linked" in features else -1 for _ in "fb"]
    fields = {"timeMajor": time_major, "mergeOutputs": "merged" in features}
    settings = options("BidirectionalSequenceRNN", fusedActivationFunction=TANH, **fields)
    return both_ways(m, "BIDIRECTIONAL_SEQUENCE_RNN", inputs, settings)


@pytest.mark.parametrize(
    "features",
    ["merged", "auxiliary time_major", "auxiliary linked narrow", "hybrid auxiliary linked"],
)
def test_bidirectional_rnn(m, features):
    check(m, *bidirectional_rnn(m, features), tolerance=tolerance_of(features))


@pytest.mark.parametrize(
    ("build", "features"), [(bidirectional_lstm, "merged"), (bidirectional_rnn, "auxiliary merged")]
)
def test_where_litert_errs_batch_first_it_is_as_litert_time_first(m, build, features):
    twin = Model(m.path.with_name("twin.tflite"))
    twin.save(*build(twin, f"{features} time_major"))
    twin.sign("main", 0)
    function = import_model(m.save(*build(m, features)))
    ((_, feeds, expected),) = in_litert(twin, ["main"])
    zeros = {name: np.zeros(state.type.shape, "f") for name, state in function.state.items()}
    actual = ir.interpret(function, zeros | {name: x.swapaxes(0, 1) for name, x in feeds.items()})
    for name, wanted in expected.items():
        assert_close(actual[name], wanted.swapaxes(0, 1), 1e-5)


@pytest.mark.parametrize(("rank", "features"), [(1, ""), (3, "bias"), (2, "hybrid bias")])
def test_svdf(m, rank, features):
    filters, length = rank * CELLS, 3
    weights = (weight(m, filters, n, hybrid="hybrid" in features) for n in (FEATURES, length))
    y = m.SVDF(
        m.input(BATCH, FEATURES),
        *weights,
        m.weight(CELLS) if "bias" in features else -1,
        m.variable(BATCH, filters * length),
        options=options("SVDF", rank=rank, fusedActivationFunction=RELU),
    )
    check(m, y, keys=["main"] * 5, tolerance=tolerance_of(features))


def integers(m, *shape, dtype="int8", scale=0.005, most=127):
    return m.weight(*shape, low=-most, high=most, dtype=dtype, grid=(scale, 0))


def assert_within_steps(m, y, steps):
    for actual, expected in compared(m, y):
        ((name, wanted),) = expected.items()
        assert actual[name].dtype == wanted.dtype
        assert len(np.unique(wanted)) > 5
        assert np.abs(actual[name].astype(int) - wanted).max() <= steps


def test_integer_svdf(m):
    y = m.SVDF(
        m.input(BATCH, FEATURES, dtype="int8", grid=(0.01, 9)),
        integers(m, 2 * CELLS, FEATURES),
        integers(m, 2 * CELLS, 3, dtype="int16", scale=1e-3, most=900),
        integers(m, CELLS, dtype="int32", scale=1, most=2e6),
        m.variable(BATCH, 6 * CELLS, dtype="int16", grid=(2e-4, 0)),
        options=options("SVDF", rank=2, fusedActivationFunction=RELU),
        dtype="int8",
        grid=(0.02, -7),
    )
    assert_within_steps(m, y, 1)


def integer_lstm(m, features, intermediates=5):
    projects, has_norms = "projection" in features, "norms" in features
    width, output = PROJECTED if projects else CELLS, (0.008, -21)
    peepholes = gates(features, lambda: integers(m, CELLS, dtype="int16", scale=1e-4, most=9000))
    norms = gates(features, lambda: integers(m, CELLS, dtype="int16", scale=1e-3, most=900))
    grid = (0.08 if "saturating" in features else 0.01, 13)
    is_step = "step" in features
    shape = (BATCH, FEATURES) if is_step else (BATCH, STEPS, FEATURES)
    y = (m.LSTM if is_step else m.UNIDIRECTIONAL_SEQUENCE_LSTM)(
        m.input(*shape, dtype="int8", grid=grid),
        *gates(features, lambda: integers(m, CELLS, FEATURES)),
        *gates(features, lambda: integers(m, CELLS, width)),
        *(peepholes[:3] if "peepholes" in features else [-1] * 3),
        *gates(features, lambda: integers(m, CELLS, dtype="int32", most=5e5 if has_norms else 9e3)),
        integers(m, width, CELLS) if projects else -1,
        integers(m, width, dtype="int32", most=5000) if projects else -1,
        m.variable(BATCH, width, dtype="int8", grid=output),
        m.variable(BATCH, CELLS, dtype="int16", grid=(2**-12, 0)),
        *(norms if has_norms else [-1] * 4),
        options=lstm_options("LSTM" if is_step else "UnidirectionalSequenceLSTM", features),
        dtype="int8",
        grid=output,
    )
    hidden = (0.007, 5) if projects or "rescaled" in features else output
    inner = [m.tensor((0,), "int16", grid=(2**-12, 0)) for _ in range(intermediates - 1)]
    m.graph.operators[-1].intermediates = [*inner, m.tensor((0,), "int8", grid=hidden)]
    return y


@pytest.mark.parametrize(
    "features",
    [
        "",
        "saturating rescaled",
        "cifg peepholes",
        "projection clips",
        "step norms projection",
        "norms",
    ],
)
def test_integer_lstm(m, features):
    assert_within_steps(m, integer_lstm(m, features.split()), 1)


def test_an_op_sees_the_state_that_an_earlier_one_left(m):
    x, inputs = m.input(BATCH, FEATURES), rnn_weights(m)
    before = m.NEG(inputs[-1])
    for _ in range(2):
        m.RNN(x, *inputs, options=options("RNN", fusedActivationFunction=TANH))
    check(m, m.ADD(before, inputs[-1]))


def test_a_half_constant_starts_the_state_only_once(m):
    x, (*weights, _) = m.input(BATCH, FEATURES), rnn_weights(m)
    start = m.weight(BATCH, CELLS, dtype="float16")
    state = m.DEQUANTIZE(start, shape=(BATCH, CELLS), isVariable=True)
    check(m, m.RNN(x, *weights, state, options=options("RNN", fusedActivationFunction=TANH)))


def test_a_variable_tensor_that_each_run_fills_is_no_state(m):
    x, (*weights, _) = m.input(BATCH, FEATURES), rnn_weights(m)
    state = m.SIN(m.input(BATCH, CELLS), shape=(1, CELLS), isVariable=True)
    check(m, m.RNN(x, *weights, state, options=options("RNN", fusedActivationFunction=TANH)))
    assert not import_model(m.path).state


def test_what_is_not_done_is_refused_by_name(m):
    rnn = options("RNN", fusedActivationFunction=TANH)
    x, (*weights, _) = m.input(BATCH, FEATURES), rnn_weights(m)
    stored = m.weight(BATCH, CELLS, isVariable=True)
    outputs = [
        m.RNN(x, *weights, m.input(BATCH, CELLS), options=rnn),
        m.RNN(x, *weights, m.variable(1, CELLS), options=rnn),
        m.RNN(x, *weights, stored, options=rnn),
        integer_lstm(m, ["step"], intermediates=12),
        sequence_lstm(m, x=m.input(BATCH, 2001, FEATURES)),
    ]
    with pytest.raises(clmlc.ModelError) as caught:
        import_model(m.save(*outputs))
    causes = [
        "a variable tensor",
        "batch size",
        "stored values",
        "five intermediate",
        "fewer turns",
    ]
    for cause, line in zip(causes, str(caught.value).splitlines()[1:-1], strict=True):
        assert cause in line


def test_hybrid_weights_stay_quantised(m):
    lstm = sequence_lstm(m, "hybrid peepholes projection")
    settings = options("SequenceRNN", fusedActivationFunction=TANH)
    inputs = sequence(m), *rnn_weights(m, hybrid=True)
    found = bits_of_weights(m.save(lstm, m.UNIDIRECTIONAL_SEQUENCE_RNN(*inputs, options=settings)))
    assert len(found) >= 5
    assert set(found) == {8}
