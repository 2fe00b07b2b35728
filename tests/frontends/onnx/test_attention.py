"""The attention ops of ONNX and of onnxruntime, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import clmlc
from clmlc import ir
from clmlc.frontends import import_model
from tests.frontends.onnx.fused_builder import FusedModel, with_and_without_kernels
from tests.support.comparing import TIGHT, assert_same
from tests.support.onnx_builder import onnxruntime_outputs
from tests.support.sweeps import mostly_slow

LOWEST = float(np.finfo(np.float32).min)
ROUNDED_BY_THE_FILTER = 1e-3
"""Beside -10000, a float32 score keeps three decimals."""
SQUARE = np.random.default_rng(0).integers(0, 2, (2, 5, 7)) | np.eye(5, 7, dtype=int)
RIGHT, LEFT = [[1] * 7, [1, 2, 1, 1, 0, -1, 0]], [[1] * 7, [0, 0, 0, 0, 1, 1, 1]]


def standard(m, mask=None, past=0, lengths=None, is_merged=False, outputs=3, **attributes):
    """Five queries and seven keys."""
    shapes = [(2, 6, 5, 3), (2, 2, 7 - past, 3), (2, 2, 7 - past, 5)]
    if is_merged:
        shapes = [(batch, tokens, heads * width) for batch, heads, tokens, width in shapes]
        attributes |= {"q_num_heads": 6, "kv_num_heads": 2}
    inputs = [m.input(*shape) for shape in shapes]
    inputs.append("" if mask is None else m.input(value=mask))
    inputs += [m.input(2, 2, past, width) if past else "" for width in (3, 5)]
    inputs += [m.numbers(lengths, np.int64)] if lengths else []
    results = m.Attention(*inputs, outputs=1 if lengths else outputs, **attributes)
    return [results] if lengths else results


BIAS = np.random.default_rng(1).normal(size=(2, 6, 5, 7)).astype(np.float32)
STANDARD = [
    {},
    {"is_merged": True, "is_causal": 1, "scale": 0.3},
    {"past": 2, "is_causal": 1, "softcap": 0.7, "mask": BIAS[0, 0]},
    {"mask": SQUARE[:, None] * np.arange(5)[:, None] > 0, "softmax_precision": 1},
    {"lengths": [7, 3], "is_causal": 1},
    {"lengths": [0, 4], "mask": BIAS},
    {"past": 3, "left_window_size": 2, "right_window_size": 1},
    {"lengths": [7, 5], "left_window_size": 0, "is_causal": 1},
    *(
        {"outputs": 4, "qk_matmul_output_mode": mode, "mask": BIAS, "softcap": 0.7, "past": 2}
        for mode in range(4)
    ),
]


@with_and_without_kernels("form", STANDARD)
def test_standard_attention(check, form):
    m = FusedModel(25)
    check(m, *standard(m, **form))


def test_a_short_mask_hides_the_other_keys():
    m = FusedModel(24)
    query, key, mask = m.input(1, 2, 5, 3), m.input(1, 2, 7, 3), m.input(5, 4)
    near = m.Slice(key, m.ints(0), m.ints(4), m.ints(2))
    both = m.Attention(query, key, key, mask), m.Attention(query, near, near, mask)
    np.testing.assert_allclose(*ir.interpret(import_model(m.proto(*both)), m.feeds).values(), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 2])
def test_standard_ops_take_a_length_that_the_data_sets(axis):
    m = FusedModel(24)
    limits = m.ints(6), m.const([0.5], "f"), m.const([0], "f")
    kept = m.NonMaxSuppression(m.input(1, 6, 4), m.input(1, 1, 6), *limits)
    rows = m.Gather(kept, m.const(2), axis=1)
    x = m.Gather(m.input(6, 2, 6, 4), rows, axis=axis)
    x = m.RotaryEmbedding(x, *(m.Gather(m.input(6, 6, 2), rows, axis=axis // 2) for _ in "cs"))
    model = m.proto(m.Attention(x, x, x))
    assert_same(clmlc.compile(model).run(m.feeds), onnxruntime_outputs(model, m.feeds), 1e-5)


def projecting(m, mask=None, past=2, bias=None, widths=None, **attributes):
    """Five queries and seven keys."""
    total = sum(widths or [15] * 3)
    attributes |= {"qkv_hidden_sizes": widths} if widths else {}
    results = m.own(
        "Attention", m.input(2, 5 if past else 7, 11), m.weight(11, total), m.weight(total),
        None if mask is None else m.numbers(mask), past and m.input(2, 2, 3, past, 5),
        bias and m.input(*bias), num_heads=3, outputs=2 if past else 1, **attributes,
    )  # fmt: skip
    return results if past else [results]


def multi_head(m, mask=None, past=2, bias=None, added=5, filled=None, outputs=3, **attributes):
    new = m.input(2, 5, 15), m.input(2, added, 15), m.input(2, added, 15 if past else 6)
    return m.own(
        "MultiHeadAttention", *new, m.weight(45 if past else 36),
        None if mask is None else m.numbers(mask), bias and m.input(*bias),
        *(past and m.input(2, 3, past, 5) for _ in "kv"), filled and m.numbers([filled]),
        num_heads=3, outputs=outputs, **attributes,
    )  # fmt: skip


SHARED_FORMS = [
    {"scale": 0.3},
    {"mask": [7, 3]},
    {"mask": [9, 1], "unidirectional": 1},
    {"mask": [0, 4], "mask_filter_value": -1.5, "unidirectional": 1},
    {"mask": [7, 4, 0, 5, 10, 0, 7, 14]},
    {"mask": RIGHT, "unidirectional": 1},
    {"mask": SQUARE},
    {"mask": [0, 4], "mask_filter_value": LOWEST},
    {"mask": [0, 4], "mask_filter_value": LOWEST, "unidirectional": 1},
    {"mask": LEFT, "mask_filter_value": LOWEST, "unidirectional": 1},
    {"mask": LEFT, "mask_filter_value": -1e30, "unidirectional": 1},
]
FORMS = [
    *((layer, form) for layer in (projecting, multi_head) for form in SHARED_FORMS),
    (projecting, {"mask": [7, 6, 1, 2]}),
    (projecting, {"mask": [[0], [1]]}),
    (projecting, {"past": 0, "widths": [15, 15, 6], "mask": RIGHT, "bias": (1, 3, 7, 7)}),
    (multi_head, {"mask": [7, 3], "bias": (2, 1, 5, 7), "unidirectional": 1}),
    (multi_head, {"past": 0, "added": 7, "mask": RIGHT}),
    (multi_head, {"past": 9, "filled": 2}),
    (
        multi_head,
        {"past": 9, "filled": 2, "unidirectional": 1, "mask": RIGHT, "bias": (1, 1, 5, 7)},
    ),
    (multi_head, {"past": 9, "filled": 2, "mask": [7, 3]}),
]


@with_and_without_kernels("layer, form", FORMS)
def test_multi_head_attention(check, layer, form):
    m = FusedModel()
    check(m, *layer(m, **form))


@with_and_without_kernels("form", [{"mask": [0, -1]}, {"mask": LEFT, "unidirectional": 1}])
def test_a_query_whose_keys_are_all_masked_still_attends(check, form):
    m = FusedModel()
    check(m, *multi_head(m, **form), tolerance=ROUNDED_BY_THE_FILTER)


@pytest.mark.parametrize("form", [{"bias": (1, 3, 5, 7)}, {"mask": [7, 3], "unidirectional": 1}])
def test_multi_head_scores(form):
    m = FusedModel()
    model = m.proto(*multi_head(m, outputs=4, **form))
    model.graph.output[3].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    expected = onnxruntime_outputs(model, m.feeds)
    for name, result in ir.interpret(import_model(model), m.feeds).items():
        np.testing.assert_allclose(result, expected[name], rtol=1e-5, atol=1e-5)


def test_keys_that_come_as_heads_take_no_bias():
    m = FusedModel()
    inputs = m.input(2, 5, 15), m.input(2, 3, 7, 5), m.input(2, 3, 7, 5), m.weight(45)
    m.check_import(*m.own("MultiHeadAttention", *inputs, num_heads=3, outputs=3))


@mostly_slow("count", [3, 2], quick=[0])
def test_packed_heads(count):
    m = FusedModel()
    packed, query = m.input(2, 7, 3, count, 5), [m.input(2, 5, 15)] * (3 - count)
    parts = [
        m.Reshape(m.Gather(packed, m.const(n), axis=3), m.ints(2, 7, 15)) for n in range(count)
    ]
    bias = m.weight(45) if count == 3 else None
    result = m.own("MultiHeadAttention", *[*query, packed, None, None][:3], bias, num_heads=3)
    m.check_like([result], [m.own("MultiHeadAttention", *query, *parts, bias, num_heads=3)])


def test_projecting_attention_with_a_shared_buffer():
    m = FusedModel()
    x, weight, bias, past = (
        m.input(2, 3, 11),
        m.weight(11, 45),
        m.weight(45),
        m.input(2, 2, 3, 9, 5),
    )
    shared, _ = m.own(
        "Attention", x, weight, bias, None, past, None, m.numbers([4]),
        num_heads=3, unidirectional=1, past_present_share_buffer=1, outputs=2,
    )  # fmt: skip
    held = m.Slice(past, m.ints(0), m.ints(4), m.ints(3))
    grown, _ = m.own(
        "Attention", x, weight, bias, None, held, num_heads=3, unidirectional=1, outputs=2
    )
    both = ir.interpret(import_model(m.proto(shared, grown)), m.feeds).values()
    np.testing.assert_allclose(*both, atol=1e-5)


def grouped(
    m, tokens, past, last_keys, total, *, is_packed=False, known=("total",), angles=0,
    positions=None, bias=None, has_sinks=False, counts=None, added=None, outputs=3, **attributes,
):  # fmt: skip
    """Six heads share two. Of the lengths, those that are not `known` are inputs."""
    batch, added = len(last_keys), tokens if added is None else added
    if is_packed:
        new = [m.input(batch, tokens, 160), None, None]
    else:
        new = [m.input(batch, tokens, 96), m.input(batch, added, 32), m.input(batch, added, 32)]
    lengths = {"last_keys": last_keys, "total": total}
    optional = [
        *(angles and m.weight(11, angles) for _ in "cs"),
        positions and m.numbers(positions, np.int64),
        bias and m.input(*bias, tokens, total),
        has_sinks and m.weight(6),
        *([None] * 4 + [m.numbers(counts)] if counts else []),
    ]
    return m.own(
        "GroupQueryAttention", *new,
        *(None if past is None else m.input(batch, 2, past, 16) for _ in "kv"),
        *((m.const if k in known else m.numbers)(x, np.int32) for k, x in lengths.items()),
        *optional, num_heads=6, kv_num_heads=2, do_rotary=int(angles > 0), outputs=outputs,
        **attributes,
    )  # fmt: skip


STEPS = {
    "prompt": (5, None, [4, 2], 5),
    "prompt after an empty cache": (5, 0, [4], 5),
    "prompt into a buffer": (5, 9, [1, 4], 5),
    "token that grows the cache": (1, 6, [6, 3], 7),
    "token into a buffer": (1, 9, [2, 6], 7),
    "chunk that grows the cache": (3, 4, [6], 7),
    "chunk into a buffer": (3, 9, [6], 7),
}
VARIANTS = [
    {"scale": 0.4, "known": ("total", "last_keys")},
    {"is_packed": True, "angles": 8, "local_window_size": 2, "softcap": 0.6},
    {"angles": 8, "rotary_interleaved": 1, "bias": (1, 6), "has_sinks": True},
    {"smooth_softmax": 1, "outputs": 4, "qk_output": 2, "local_window_size": 3},
    {"outputs": 4, "qk_output": 1, "softcap": 0.6, "bias": (1, 1)},
    {"causal": 0},
]
GROUPED = [
    *((step, variant) for step in STEPS for variant in VARIANTS),
    *((step, {"known": (), "angles": 8}) for step in STEPS if "grows" not in step),
    ("prompt into a buffer", {"known": (), "angles": 8, "positions": [[2, 9, 1, 0, 3]] * 2}),
    ("token into a buffer", {"known": (), "angles": 8, "positions": [[10], [0]], "bias": (2, 6)}),
    ("chunk into a buffer", {"angles": 8, "positions": [[3, 10, 0]]}),
    ("chunk into a buffer", {"angles": 8, "added": 0}),
    ("token into a buffer", {"added": 0}),
    ("prompt into a buffer", {"angles": 8, "added": 0}),
]


@with_and_without_kernels("step, variant", GROUPED)
def test_group_query_attention(check, step, variant):
    m = FusedModel()
    tokens, past, last_keys, total = STEPS[step]
    # onnxruntime's own kernels disagree on where the window of a padding token lies.
    if "local_window_size" in variant and tokens == total:
        last_keys = [total - 1] * len(last_keys)
    check(m, *grouped(m, tokens, past, last_keys, total, **variant))


@with_and_without_kernels("counts", [[3, 3], [1, 2]])
def test_padded_chunks(check, counts):
    m = FusedModel()
    result, *present = grouped(m, 3, 9, [6, 2], 9, counts=counts, angles=8)
    check(m, m.Slice(result, m.ints(0), m.ints(min(counts)), m.ints(1)), *present)


@pytest.mark.slow
def test_norms_of_queries_and_keys():
    m = FusedModel()
    query, key, value = m.input(1, 5, 32), m.input(1, 5, 16), m.input(1, 5, 16)
    rest = value, None, None, m.numbers([4]), m.const(5, np.int32), m.weight(9, 8), m.weight(9, 8)
    weights, heads = (m.weight(16), m.weight(16)), {"num_heads": 2, "kv_num_heads": 1}

    def normed(x, weight, epsilon):
        rows = m.Reshape(x, m.ints(1, -1, 16))
        return m.Reshape(
            m.SimplifiedLayerNormalization(rows, weight, epsilon=epsilon), m.ints(1, 5, -1)
        )

    settings = {**heads, "do_rotary": 1, "outputs": 3}
    fused = m.own(
        "GroupQueryAttention", query, key, *rest, *[None] * 5, *weights,
        qk_norm_epsilon=0.1, k_norm_epsilon=0.3, **settings,
    )  # fmt: skip
    apart = map(normed, (query, key), weights, (0.1, 0.3))
    m.check_like(fused, m.own("GroupQueryAttention", *apart, *rest, **settings))


def test_what_a_buffer_holds_beyond_its_tokens_is_never_seen():
    m = FusedModel()
    outputs = grouped(m, *STEPS["token into a buffer"], known=(), angles=8, is_packed=True)
    for array in m.feeds.values():
        if array.ndim == 4:
            array[:, :, 6:] = np.nan
    m.check(*outputs)


HALVES = [
    lambda m: standard(m, past=2, is_causal=1, mask=BIAS),
    lambda m: projecting(m, mask=[0, 4], mask_filter_value=LOWEST),
    lambda m: multi_head(m, mask=RIGHT, bias=(1, 3, 5, 7)),
    lambda m: grouped(m, *STEPS["chunk into a buffer"], **VARIANTS[2]),
]


@with_and_without_kernels("layer", HALVES)
def test_float16(check, layer):
    m = FusedModel(23)
    outputs = layer(m)
    m.halve()
    check(m, *outputs, tolerance=TIGHT["float16_acc32"])


def test_scores_of_float16_do_not_overflow():
    m = FusedModel(23)
    x = m.input(1, 3, 16, low=200, high=400)
    outputs = m.own("MultiHeadAttention", x, x, x, num_heads=1)
    m.halve()
    m.check_import(outputs, tolerance=TIGHT["float16_acc32"])


@pytest.mark.parametrize(
    "layer",
    [
        lambda m, x: m.Attention(x, x, x, q_num_heads=2, kv_num_heads=2, is_causal=1),
        lambda m, x: m.own(
            "MultiHeadAttention", x, x, x, None, m.numbers([[1] * 257]), num_heads=2,
            unidirectional=1, mask_filter_value=LOWEST,
        ),
        lambda m, x: m.own(
            "GroupQueryAttention", x, x, x, None, None, m.numbers([9]), m.numbers(257),
            num_heads=2, kv_num_heads=2, local_window_size=9,
        ),
    ],
)  # fmt: skip
def test_no_mask_is_stored(layer):
    m = FusedModel(23)
    for node in import_model(m.proto(layer(m, m.input(1, 257, 16)))).nodes():
        assert node.shape[-2:] != (257, 257) or node.shape[:2] == (1, 2)


@mostly_slow(
    "step, variant, values, message",
    [
        ("token into a buffer", {}, [[-1, 0], [2, 9]], "seqlens_k is out of range"),
        ("chunk into a buffer", {}, [[1]], "past tokens"),
        ("token into a buffer", {"known": ()}, [0, 11], "from 1 to 9. For a cache that grows"),
        ("prompt", {"known": ()}, [4, 6], "total_sequence_length"),
        ("chunk into a buffer", {"angles": 8, "positions": [[0, 1, 2]]}, [[[0, 11, 2]]], "posit"),
    ],
    quick=[0],
)
def test_lengths_that_fail_a_run(step, variant, values, message):
    m = FusedModel()
    result, *_ = grouped(m, *STEPS[step], **variant)
    name = [name for name, x in m.feeds.items() if x.shape == np.shape(values[0])][-1]
    m.check_failures(result, name, values, message)


@pytest.mark.slow
def test_other_lengths_that_fail_a_run():
    m = FusedModel(24)
    m.check_failures(*standard(m, lengths=[7, 3]), list(m.feeds)[-1], [[8, 3], [7, -1]], "nonpad")
    m = FusedModel()
    result, *_ = multi_head(m, past=9, filled=2)
    m.check_failures(result, list(m.feeds)[-1], [[5], [-1]], "past_sequence_length")


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda m: projecting(m, do_rotary=1), "do_rotary"),
        (lambda m: projecting(m, mask=np.ones((2, 1, 7, 7))), "mask has shape"),
        (lambda m: projecting(m, window=3), r"\['window'\] are not supported"),
        (lambda m: multi_head(m, mask=[[1] * 5] * 2), "5 columns"),
        (lambda m: multi_head(m, bias=(2, 2, 5, 7)), "does not fit"),
        (lambda m: multi_head(m, added=7, unidirectional=1), "5 queries for 7"),
        (lambda m: multi_head(m, past=9, filled=2, outputs=4), "shape of its scores"),
        (lambda m: grouped(m, *STEPS["prompt"], k_quant_type="PER_TENSOR"), "quantised"),
        (lambda m: grouped(m, *STEPS["prompt"], sliding_window_cache=1), "sliding_window_cache"),
        (lambda m: grouped(m, 1, 3, [4], 5), "total_sequence_length must be"),
        (lambda m: standard(m, past=2, lengths=[7, 7]), "not both"),
    ],
)
def test_refusals(layer, message):
    m = FusedModel(24)
    m.check_refusal(layer(m)[0], message)
