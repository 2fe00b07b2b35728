from clmlc import ir
from clmlc.testing import build_run_compare
from tests.support.onnx_builder import Model
from tests.support.small_models import residual_block


def ops_of(module):
    return [list(step.ops) for step in module.steps]


def test_batch_norm_and_pad_fold_into_the_convolution():
    m = Model()
    padded = m.Pad(m.input(1, 5, 7, 6), m.ints(0, 0, 1, 0, 0, 0, 0, 2), name="pad")
    statistics = (m.weight(6), m.weight(6), m.weight(6), m.weight(6, low=0.1))
    y = m.BatchNormalization(m.conv(padded, 5, 6, name="conv"), *statistics, name="norm")
    module = m.check(m.Relu(y, name="relu"))
    assert ops_of(module) == [["pack"], ["conv2d", "add", "relu"]]
    assert module.steps[1].nodes == ("pad", "conv", "norm", "relu")


def test_a_pad_of_ones_does_not_fold():
    m = Model()
    padded = m.Pad(m.input(1, 5, 7, 6), m.ints(0, 0, 1, 0, 0, 0, 0, 2), m.const(1, "f"))
    assert ops_of(m.check(m.conv(padded, 5, 6)))[0] == ["pad", "pack"]


def test_a_scale_does_not_fold_into_a_convolution_with_other_users():
    m = Model()
    y = m.conv(m.input(1, 4, 5, 5), 4, 4)
    module = m.check(m.Mul(y, m.weight(4, 1, 1)), m.Neg(y))
    assert sum("conv2d" in ops for ops in ops_of(module)) == 1


def test_constants_fold_and_dead_and_repeated_nodes_go():
    m = Model()
    x = m.input(3, 4)
    m.Hardmax(x)
    folded = m.Exp(m.Transpose(m.weight(4, 3)))
    module = m.check(m.Add(m.Mul(m.Tanh(x), folded), m.Tanh(x)))
    assert ops_of(module) == [["tanh", "multiply", "add"]]


def test_silu_and_a_residual_close_into_the_convolution():
    m = Model()
    stem = m.conv(m.input(1, 3, 8, 8), 3, 8)
    y = m.conv(stem, 8, 8)
    module = m.check(m.Add(m.Mul(y, m.Sigmoid(y)), stem))
    assert ops_of(module)[2:] == [["conv2d", "add", "sigmoid", "multiply", "add"]]


def test_a_tail_with_a_flat_operand_stays_out_of_the_convolution():
    m = Model()
    x = m.input(1, 5, 8, 8)
    assert ops_of(m.check(m.Relu(m.Add(m.conv(x, 5, 5), x)))) == [
        ["pack"],
        ["conv2d", "add"],
        ["add", "relu"],
    ]


def test_reshapes_and_transposes_fuse_into_a_matmul():
    m = Model()
    y = m.Add(m.MatMul(m.Transpose(m.input(12, 5)), m.weight(12, 12)), m.weight(12))
    y = m.Add(m.Transpose(m.Reshape(y, m.ints(5, 3, 4)), perm=[1, 2, 0]), m.input(3, 1, 5))
    assert len(m.check(y).steps) == 1


def test_opt_level_0_fuses_nothing():
    m, y = residual_block()
    module = m.check(y, opt_level=0)
    assert len(module.steps) == 8
    assert all(len(step.ops) == 1 for step in module.steps)


def test_long_chains_and_repeated_gathers_stay_small(rng):
    x = ir.var("x", (64,))
    chain = stencil = x
    for _ in range(1500):
        chain = ir.sin(chain)
    for _ in range(20):
        stencil = ir.strided_slice(stencil, [1], [None]) + ir.strided_slice(stencil, [0], [-1])
    module = build_run_compare(ir.Function([x], [chain, stencil]))
    assert max(len(step.source) for step in module.steps) < 10_000
