"""The gate and the up product of one packed row, in one kernel or in two."""

import numpy as np
import pytest

import clmlc
from tests.support.knobs import check_knobs
from tests.support.onnx_builder import Model
from tests.support.packed_layers import FORMS, gated, packed
from tests.support.sweeps import covering
from tests.support.targets import TEXTURES
from tests.support.template_layers import SETTINGS


@covering(
    ("form", FORMS),
    ("fused", [0, 1]),
    ("split, ahead", [(1, 0), (4, 1), (64, 0), (128, 1)]),
    ("activation, is_gate_first", [("Sigmoid", True), ("Gelu", False)]),
    ("target, precision", SETTINGS[::-3]),
)
def test_random_knobs(form, fused, split, ahead, activation, is_gate_first, target, precision):
    m = Model()
    y = gated(m, form, activation=activation, is_gate_first=is_gate_first)
    knobs = {"fused": fused, "split": split, "ahead": ahead}
    module = check_knobs(m, [y], "matvec", target, precision, form, **knobs)
    assert sum(step.template == "matvec" for step in module.steps) == 2 - fused


def products_in_each(module):
    return [step.ops.count("matmul") for step in module.steps if "matmul" in step.ops]


def test_an_adreno_fuses_them_only_if_tuned():
    m = Model()
    assert products_in_each(m.check(gated(m, "int4 blocks"), target=TEXTURES)) == [2, 2]


@pytest.mark.parametrize("case", ["read twice", "other form", "other input", "no matvec"])
def test_what_stays_apart(case):
    m = Model()
    x, other = (m.Tanh(m.input(1, 96)) for _ in range(2))
    gate = m.MatMul(x, packed(m, (96, 21), 0, 1, "int4 blocks"))
    weight = packed(m, (96, 21), 0, 1, "int8 blocks" if case == "other form" else "int4 blocks")
    up = m.MatMul(other if case == "other input" else x, weight)
    outputs = [m.Mul(m.Relu(gate), up), *[up] * (case == "read twice"), other]
    disabled = ["matvec"] * (case == "no matvec")
    assert products_in_each(m.check(*outputs, disabled_templates=disabled)) == [1, 1]


def test_a_later_kernel_watches_what_the_twin_no_longer_bounds():
    m = Model()
    x = m.input(value=m.rng.choice([-4e4, 4e4], (1, 96)).astype(np.float32))
    gate, up = (m.MatMul(x, packed(m, (96, 32), 0, 1, "int4 blocks", 2)) for _ in range(2))
    wide = m.Mul(m.Mul(m.Sigmoid(gate), up), m.const(1000, "f"))
    narrow = m.Mul(wide, m.const([[5e-4], [3e-4]], "f"), name="narrow")
    module = clmlc.compile(m.proto(m.MatMul(narrow, m.weight(32, 8))), precision="float16")
    assert products_in_each(module) == [2, 2, 1]
    with pytest.raises(clmlc.RunError, match="'narrow' overflows a half"):
        module.run(m.feeds)
