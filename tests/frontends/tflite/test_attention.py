"""Attention as TFLite files carry it: in a composite, or as a custom op."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import clmlc
from tests.support.sweeps import mostly_slow
from tests.support.tflite_builder import options

NAME = "odml.scaled_dot_product_attention"


def operands(m, shared_heads):
    mask = np.triu(np.full((1, 1, 5, 7), -np.inf), 3)
    keys, values = (m.input(1, 7, shared_heads, 6) for _ in range(2))
    return m.input(1, 5, 4, 6), keys, values, m.input(value=mask)


def test_a_composite_is_inlined(m):
    def body(*inputs):
        swap = m.const([0, 2, 1, 3])
        query, key, value = (m.TRANSPOSE(x, swap) for x in inputs[:3])
        scores = m.BATCH_MATMUL(query, key, options=options("BatchMatMul", adjY=True))
        weights = m.SOFTMAX(m.ADD(scores, inputs[3]), options=options("Softmax", beta=0.4))
        return [m.TRANSPOSE(m.BATCH_MATMUL(weights, value, options=options("BatchMatMul")), swap)]

    inputs = operands(m, 4)
    inner = m.subgraph([(x.shape,) for x in m.feeds.values()], body)
    composite = options("StableHLOComposite", name=NAME, decompositionSubgraphIndex=inner)
    composite.compositeAttributes = np.frombuffer(flexbuffers.Dumps({"scale": 0.4}), np.uint8)
    m.check(m.STABLEHLO_COMPOSITE(*inputs, options=composite))


@mostly_slow(
    "shared_heads, settings", [(2, {"scale": 0.75}), (4, {"logit_cap": 0.5}), (1, {})], quick=[0]
)
def test_the_custom_op(m, shared_heads, settings):
    inputs, custom = operands(m, shared_heads), flexbuffers.Dumps(settings)
    m.check(getattr(m, NAME)(*inputs, custom=custom, shape=(1, 5, 4, 6)), xnnpack=True)


@pytest.mark.parametrize(
    ("custom", "message"),
    [(flexbuffers.Dumps({"window": 3}), "window"), (b"\xff\xff\xff", "options")],
)
def test_options_that_are_refused(m, custom, message):
    with pytest.raises(clmlc.ModelError, match=message):
        clmlc.compile(m.save(getattr(m, NAME)(*operands(m, 2), custom=custom)))
