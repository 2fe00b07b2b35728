"""Compares clmlc with PyTorch. Without PyTorch, a test file that imports this is skipped."""

import pytest

import clmlc
from clmlc.testing import assert_close
from tests.support.comparing import TIGHT

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


class Call(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, *xs):
        return self.function(*xs, **self.parts)


def check(model, *xs, tolerance=None, **options):
    model = model if isinstance(model, nn.Module) else Call(model)
    module = clmlc.compile(model, example_inputs=xs, **options)
    expected = torch.utils._pytree.tree_leaves(model(*(x.clone() for x in xs)))
    outputs = module.run({tensor.name: x for tensor, x in zip(module.inputs, xs, strict=True)})
    for (name, actual), wanted in zip(outputs.items(), expected, strict=True):
        wanted = wanted.detach().numpy()
        assert actual.dtype == wanted.dtype, name
        assert_close(actual, wanted, tolerance or TIGHT[module.precision], name)
    return module
