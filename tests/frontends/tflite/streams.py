"""Compares consecutive runs of a file that has state with LiteRT's."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from clmlc import ir
from clmlc.frontends.tflite import from_tflite, signatures_of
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
    path, runs = m.save(*outputs), in_litert(m, keys)
    functions = {k: from_tflite(path, {}, {}, k) for k in signatures_of(path).names}
    st = {
        k: np.zeros(v.type.shape, v.type.dtype) if v.initial is None else v.initial
        for f in functions.values()
        for k, v in f.state.items()
    }
    for key, feeds, expected in runs:
        f = functions[key]
        o = ir.interpret(f, feeds | {q.name: st[q.name] for q in f.params if q.name in st})
        st |= {k: o.pop(v.update) for k, v in f.state.items() if v.update}
        yield o, expected


def check(m, *outputs, tolerance=1e-5, **options):
    for actual, expected in compared(m, *outputs, **options):
        assert_same(actual, expected, tolerance)
