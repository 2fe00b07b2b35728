"""onnxruntime's own rotary embeddings, norms, activations and products."""

import numpy as np
import pytest
from onnx import TensorProto

import clmlc
from clmlc import ir
from clmlc.frontends import import_model
from tests.frontends.onnx.fused_builder import FusedModel, with_and_without_kernels
from tests.support.comparing import TIGHT
from tests.support.sweeps import mostly_slow

POSITIONS = [[0, 8, 3, 3, 1], [4, 5, 6, 7, 8]]
IDS = [[0, 12, 3, 3, 1], [4, 5, 6, 7, 2]]


def rotary(m, shape, positions, angles, op_type="RotaryEmbedding", **attributes):
    tables = m.weight(9, angles), m.weight(9, angles)
    return m.own(op_type, m.input(*shape), m.numbers(positions, np.int64), *tables, **attributes)


def multimodal(m, **attributes):
    positions = m.rng.integers(0, 9, (3, 2, 5))
    sections = {"mrope_section": [4, 2, 1], "num_heads": 3}
    return rotary(m, (2, 5, 42), positions, 7, "MRotaryEmbedding", **sections, **attributes)


def embedding(m, has_segments=False, mask=None, positions=None, **attributes):
    return m.own(
        "EmbedLayerNormalization", m.numbers(IDS), has_segments and m.numbers(np.mod(IDS, 2)),
        m.weight(13, 7), m.weight(9, 7), has_segments and m.weight(2, 7), m.weight(7), m.weight(7),
        mask and m.numbers(mask), positions and m.numbers(positions), outputs=3, **attributes,
    )  # fmt: skip


def skip_norm(m, kind, skip, vectors, size=1, **attributes):
    x, skip = (m.input(*shape, low=-size, high=size) for shape in ((2, 5, 7), skip))
    weights = (m.weight(7) for _ in range(vectors))
    return m.own(f"Skip{kind}LayerNormalization", x, skip, *weights, outputs=4, **attributes)


def wide(m):
    return m.input(2, 5, 7, low=-4, high=4)


LAYERS = {
    "rotary": lambda m: rotary(m, (2, 5, 18), POSITIONS, 3),
    "rotary from an offset": lambda m: rotary(m, (2, 3, 5, 6), [4], 3, interleaved=1, scale=2.0),
    "rotary in part": lambda m: rotary(
        m, (2, 5, 30), POSITIONS, 3, num_heads=3, rotary_embedding_dim=6, interleaved=1
    ),
    "rotary of heads in part": lambda m: rotary(
        m, (2, 3, 5, 10), POSITIONS, 2, num_heads=3, rotary_embedding_dim=4
    ),
    "multimodal rotary": lambda m: multimodal(m, scale=1.5),
    "multimodal rotary in turns": lambda m: multimodal(m, mrope_layout=1, interleaved=1),
    "standard rotary": lambda m: m.RotaryEmbedding(
        m.input(2, 5, 30), m.weight(9, 3), m.weight(9, 3), m.numbers(POSITIONS, np.int64),
        num_heads=3, rotary_embedding_dim=6,
    ),
    "standard rotary by angles": lambda m: m.RotaryEmbedding(
        m.input(2, 3, 5, 6), m.input(2, 5, 3), m.input(2, 5, 3), interleaved=1
    ),
    "embedding": embedding,
    "embedding with segments": lambda m: embedding(
        m, True, [[1, 1, 1, 0, 0], [0, 1, 2, -1, 1]], POSITIONS, epsilon=0.1
    ),
    "embedding at shared positions": lambda m: embedding(m, positions=POSITIONS[:1]),
    "skip": lambda m: skip_norm(m, "", (2, 5, 7), 3, epsilon=0.1),
    "skip of small values": lambda m: skip_norm(m, "", (5, 7), 1, size=1e-3),
    "simplified skip": lambda m: skip_norm(m, "Simplified", (1, 5, 7), 2),
    "simplified norm": lambda m: m.SimplifiedLayerNormalization(
        wide(m), m.weight(5, 7), axis=1, outputs=2
    ),
    "gated norm": lambda m: m.own("GatedRMSNorm", m.input(2, 15), m.weight(5), m.input(2, 15)),
    "gated norm of small values": lambda m: m.own(
        "GatedRMSNorm", m.input(2, 5, low=0, high=1e-2), m.weight(5), m.input(2, 5),
        activation="sigmoid",
    ),
    "gelu": lambda m: m.own("Gelu", wide(m)),
    "bias gelu": lambda m: m.own("BiasGelu", wide(m), m.weight(7)),
    "fast gelu": lambda m: [m.own("FastGelu", wide(m), bias) for bias in (None, m.weight(7))],
    "quick gelu": lambda m: [m.own("QuickGelu", wide(m), alpha=alpha) for alpha in (None, 1.0)],
    "product": lambda m: m.own(
        "FusedMatMul", wide(m), m.weight(3, 5), transA=1, transB=1, alpha=0.3
    ),
    "product of a vector": lambda m: m.own("TransposeMatMul", m.input(5), wide(m), transA=1),
    "product of moved batches": lambda m: m.own(
        "FusedMatMul", m.input(5, 2, 3, 7), m.input(6, 2, 3, 7),
        transBatchA=1, transBatchB=1, transB=1,
    ),
}  # fmt: skip


def outputs_of(layer, m):
    results = LAYERS[layer](m)
    return [results] if isinstance(results, str) else results


@with_and_without_kernels("layer", LAYERS)
def test_layer(check, layer):
    m = FusedModel(23)
    check(m, *outputs_of(layer, m))


HALVES = ["rotary in part", "embedding with segments", "skip", "simplified skip", "bias gelu"]


@with_and_without_kernels("layer", HALVES)
def test_float16(check, layer):
    m = FusedModel(23)
    outputs = outputs_of(layer, m)
    m.halve()
    check(m, *outputs, tolerance=TIGHT["float16_acc32"])


def test_bfloat16_results_are_rounded_but_statistics_are_not():
    m = FusedModel()
    inputs = [m.Cast(x, to=TensorProto.BFLOAT16) for x in (wide(m), wide(m), m.weight(7))]
    model = m.proto(*m.own("SkipLayerNormalization", *inputs, outputs=4))
    with pytest.warns(clmlc.ClmlcWarning, match="bfloat16"):
        results = ir.interpret(import_model(model), m.feeds).values()
    assert [(x.view(np.uint32) & 0xFFFF).any() for x in results] == [False, True, True, False]


@mostly_slow("precision", ["float32", "float16_acc32", "float16"], quick=[0])
def test_an_encoder_layer(precision):
    m = FusedModel()
    x, lengths, _ = embedding(m, True, [[1] * 5, [1, 1, 1, 0, 0]])
    y = m.own("Attention", x, m.weight(7, 18), m.weight(18), lengths, num_heads=2)
    y = m.own("BiasGelu", m.MatMul(y, m.weight(6, 7)), m.weight(7))
    m.check(
        m.own("SkipLayerNormalization", y, x, *(m.weight(7) for _ in range(3))), precision=precision
    )


@mostly_slow(
    "layer, name, values, message",
    [
        ("embedding", "x0", [np.add(IDS, 1), np.subtract(IDS, 1)], "A token is out of range"),
        ("embedding with segments", "x1", [np.mod(IDS, 3)], "A segment"),
        ("embedding with segments", "x3", [IDS, np.negative(POSITIONS)], "A position"),
        ("rotary", "x1", [IDS, np.negative(POSITIONS), np.add(POSITIONS, 2**32)], "A position"),
        ("rotary from an offset", "x1", [[5], [-1]], "from 0 to 8"),
        ("standard rotary", "x1", [IDS, np.negative(POSITIONS)], "A position"),
    ],
    quick=[0, 4],
)
def test_ids_that_fail_a_run(layer, name, values, message):
    m = FusedModel(23)
    m.check_failures(outputs_of(layer, m)[0], name, values, message)


@mostly_slow(
    "skip, is_last, activation",
    [((2, 6), 1, 1), (None, 1, 0), (None, 0, 1), ((2, 3, 5, 6), 1, 0), ((2, 1, 1, 6), 1, 1)],
    quick=[0],
)
def test_group_norm(skip, is_last, activation):
    m = FusedModel(21)
    x, affine = m.input(*((2, 3, 5, 6) if is_last else (2, 6, 3, 5))), (m.weight(6), m.weight(6))
    settings = {"groups": 2, "channels_last": is_last, "activation": activation, "epsilon": 0.1}
    if skip:
        added, bias = m.input(*skip), m.weight(6)
        fused = m.own("SkipGroupNorm", x, *affine, added, bias, outputs=2, **settings)
        x = m.Sum(x, m.Unsqueeze(added, m.ints(1, 2)) if len(skip) == 2 else added, bias)
    else:
        fused = [m.own("GroupNorm", x, *affine, **settings)]
    y = m.Transpose(x, perm=[0, 3, 1, 2]) if is_last else x
    y = m.GroupNormalization(y, *affine, num_groups=2, epsilon=0.1)
    y = m.Transpose(y, perm=[0, 2, 3, 1]) if is_last else y
    m.check_like(fused, [m.Mul(y, m.Sigmoid(y)) if activation else y, x][: len(fused)])


def test_group_norm_of_float16_with_float32_weights():
    m = FusedModel()
    x = m.input(value=np.ones((1, 3, 5, 6), np.float16))
    y = m.own("GroupNorm", x, m.weight(6), m.const([0.5] * 6, "f"), groups=2, activation=0)
    result = ir.interpret(import_model(m.proto(y)), m.feeds)[y]
    assert result.dtype == np.float16 and (result == 0.5).all()


def bias_split_gelu(m):
    x, bias = m.input(2, 5, 14), m.weight(14)
    values, gates = m.Split(m.Add(x, bias), axis=-1, num_outputs=2, outputs=2)
    return m.own("BiasSplitGelu", x, bias), m.Mul(values, m.Gelu(gates))


def bias_add(m):
    inputs = wide(m), m.weight(7), wide(m)
    return m.own("BiasAdd", *inputs), m.Sum(*inputs)


def gemm_fast_gelu(m):
    x, weight, bias = wide(m), m.weight(7, 3), m.weight(3)
    return m.own("GemmFastGelu", x, weight, bias), m.own("FastGelu", m.MatMul(x, weight), bias)


def nhwc_conv(m):
    x, weight, bias = m.input(2, 8, 7, 6), m.weight(10, 3, 2, 3), m.weight(10)
    window = {"auto_pad": "SAME_UPPER", "strides": [3, 2], "group": 2}
    y = m.Conv(*(m.Transpose(a, perm=[0, 3, 1, 2]) for a in (x, weight)), bias, **window)
    return m.own("NhwcConv", x, weight, bias, **window), m.Transpose(y, perm=[0, 2, 3, 1])


@mostly_slow("layer", [bias_split_gelu, bias_add, gemm_fast_gelu, nhwc_conv], quick=[0, 3])
def test_ops_that_onnxruntime_has_only_for_gpus(layer):
    m = FusedModel(20)
    fused, spelt = layer(m)
    m.check_like([fused], [spelt])


@pytest.mark.slow
@pytest.mark.parametrize("is_bidirectional", [0, 1])
def test_relative_position_bias(is_bidirectional):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    m = FusedModel()
    table, tokens = m.rng.normal(size=(32, 3)).astype(np.float32), m.const(150)
    y = m.own(
        "RelativePositionBias", m.input(value=table.T.reshape(32, 3)), tokens, tokens,
        is_bidirectional=is_bidirectional, max_distance=128,
    )  # fmt: skip
    ahead = torch.arange(150) - torch.arange(150)[:, None]
    buckets = T5Attention._relative_position_bucket(ahead, bool(is_bidirectional), 32, 128)
    result = clmlc.compile(m.proto(y)).run(m.feeds)[y]
    np.testing.assert_array_equal(result, table.T[None, :, buckets.numpy()])


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda m: rotary(m, (2, 5, 18), POSITIONS, 3, is_packed_batching=1), "packed"),
        (lambda m: rotary(m, (2, 3, 5, 10), POSITIONS, 3), "10 features by 3 angles"),
        (lambda m: rotary(m, (2, 5, 18), [[1], [2]], 3), "positions must be of shape"),
        (lambda m: m.own("PagedAttention", wide(m)), "not supported"),
    ],
)
def test_refusals(layer, message):
    m = FusedModel()
    m.check_refusal(layer(m), message)
