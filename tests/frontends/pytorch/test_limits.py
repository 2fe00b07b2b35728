"""Sizes that a PyTorch model gives cost the importer no memory, or are refused first."""

import math
import tracemalloc

import pytest

import clmlc
from clmlc.frontends import import_model
from tests.support.pytorch import Call, check, functional, nn, torch

HUGE = 2**40


def wide(x, *shape):
    return x[:1].expand(shape)


def peak_of_importing(function, x):
    program = torch.export.export(Call(function), (x,))
    tracemalloc.start()
    try:
        import_model(program)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_strided_ops():
    def compute(x):
        turned, diagonal = x.permute(2, 0, 1), x.diagonal(-1, 2, 0) * 2
        return (
            [x.diagonal(offset, 2, 1) for offset in (-9, -4, 0, 1, 3)],
            (x.diagonal_scatter(diagonal, -1, 2, 0), x.unfold(1, 4, 9), x.unfold(-1, 2, 2)),
            (x.slice_scatter(-x[..., :2], 2, 1, 5, 3), x.slice_scatter(-x[:1], 0, 1, 3, HUGE)),
            (x > 0).slice_scatter(x[:, :2] > 1, 1, 0, 3, 2),
            (turned.as_strided((3, 2), (2, 1), 7), turned.as_strided((4, 1, 3), (0, HUGE, 9), 2)),
            (x[1].expand(2, 4, 5).as_strided((3,), (6,)), x[..., ::2].as_strided((2, 2), (5, 4))),
        )

    check(compute, torch.randn(3, 4, 5))


@pytest.mark.parametrize("rows", [256, 300, 1024, 70_000])
def test_an_identity_matrix_counts_in_each_width_of_integer(rows):
    check(lambda x: x @ torch.eye(rows, 7), torch.randn(2, rows))


def test_large_patterns_are_computed_and_not_stored():
    def compute(x, rows):
        n = len(x)
        steps = torch.arange(n)
        patterns = torch.eye(n), torch.ones(n, n).tril(), x.diag(), steps[:, None] > steps
        return [pattern[rows] for pattern in (*patterns, functional.one_hot(steps, n))]

    module = check(compute, torch.randn(3000), torch.tensor([2999, 0, 257]))
    assert max(math.prod(tensor.shape) for tensor in module.tensors) == 3 * 3000


def test_writing_through_strides():
    def compute(x):
        written = x.clone()
        written.as_strided((2, 2), (7, 2), 3).mul_(2)
        return written, x[0].clone().fill_diagonal_(3), x[0].t().clone().fill_diagonal_(2)

    check(compute, torch.randn(3, 4, 5))


@pytest.mark.parametrize("cut", [slice(1, 3), slice(None, None, 2)])
def test_a_view_of_memory_outside_its_operand_is_refused(cut):
    with pytest.raises(clmlc.ModelError, match="outside its operand"):
        import_model(Call(lambda x: x[cut].as_strided((3,), (1,))), example_inputs=torch.ones(6))


def test_large_windows_need_no_tables():
    def compute(x):
        square = wide(x, 9000, 9000)
        return (
            (x.unfold(0, 2048, 1).sum(1), x.as_strided((90_000, 2048), (1, 2)).sum(1)),
            (square.diagonal(), square.diagonal_scatter(x[:9000]).sum(0)),
            wide(x, 10**8).slice_scatter(x, 0, 0, None, 1000).sum(),
            functional.adaptive_max_pool2d(square[None], 3),
        )

    assert peak_of_importing(compute, torch.ones(100_000)) < 100e6


def test_huge_tables_are_refused():
    def compute(x):
        return (
            torch.arange(HUGE) + x[0],
            torch.tril_indices(2**20, 2**20),
            wide(x, HUGE).unfold(0, 2, 1),
            wide(x, 2**20).contiguous()[::2].as_strided((2**18, 2**18), (2, 2)),
            functional.interpolate(x[None, None], HUGE),
            functional.adaptive_avg_pool2d(x[None, None], (1, HUGE + 1)),
            functional.adaptive_max_pool2d(wide(x, 1, 2**20, 2**20), 2, True)[1],
            functional.max_pool2d(wide(x, 1, 2**15, 2**15), 2**10, 1, return_indices=True)[1],
        )

    with pytest.raises(clmlc.ModelError) as caught:
        import_model(Call(compute), example_inputs=torch.ones(3))
    assert str(caught.value).count("over the limit of 67,108,864") == 8


def test_a_weight_that_repeats_one_element_is_not_spelled_out():
    model = nn.PReLU()
    model.weight = nn.Parameter(wide(torch.ones(1), HUGE))
    model.forward = lambda x: x + model.weight[:3]
    with pytest.raises(clmlc.ModelError, match="over the limit"):
        import_model(model, example_inputs=torch.ones(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, rnn: x.unbind(dim=1),
        lambda x, rnn: x.split(2, 1),
        lambda x, rnn: torch.chunk(x, chunks=10**8, dim=-2),
        lambda x, rnn: x.tensor_split(10**8),
        lambda x, rnn: rnn(x),
    ],
)
def test_a_call_that_unrolls_too_far_is_refused(function):
    rnn = nn.GRU(1, 1, batch_first=True)
    model = Call(lambda x, rnn: function(wide(x, 1, 10**8, 1), rnn), rnn=rnn)
    with pytest.raises(clmlc.ModelError, match="over the limit of 20,000"):
        import_model(model, example_inputs=torch.ones(1))
