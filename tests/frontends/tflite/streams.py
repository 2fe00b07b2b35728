"""Compares consecutive runs of a file that has state with LiteRT's."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import clmlc
from tests.support.comparing import assert_same
from tests.support.tflite_builder import run_signature


def drawn(rng, interpreter, key):
    details = interpreter.get_signature_runner(key).get_input_details().values()
    spans = {np.int8: 127}
    return {
        e["name"]: (rng.uniform(-1, 1, e["shape"]) * spans.get(e["dtype"], 1)).astype(e["dtype"])
        for e in details
    }


def in_litert(m, keys):
    """The signature, the inputs and the outputs of each run."""
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=m.content(), experimental_op_resolver_type=plain)
    runs = [(key, drawn(m.rng, interpreter, key)) for key in keys]
    return [(key, feeds, run_signature(interpreter, feeds, key)) for key, feeds in runs]


def compared(m, *outputs, keys=("main",) * 4, **options):
    """Gives pairs of clmlc's outputs and LiteRT's, for each run and again after a reset."""
    if not m.file.signatureDefs:
        m.save(*outputs)
        m.sign("main", 0)
    module, runs = clmlc.compile(m.save(*outputs), **options), in_litert(m, keys)
    for _ in range(2):
        for key, feeds, expected in runs:
            yield module.entry(key).run(feeds), expected
        module.reset()


def check(m, *outputs, tolerance=1e-5, **options):
    for actual, expected in compared(m, *outputs, **options):
        assert_same(actual, expected, tolerance)
