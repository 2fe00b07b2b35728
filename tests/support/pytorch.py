"""Compares clmlc with PyTorch. Without PyTorch, a test file that imports this is skipped."""

import types
from collections import deque

import numpy as np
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


class Cell(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.count, self.cached, self.array = step, 0, None, np.ones(3, np.float32)
        self.plain, self.weight = torch.ones(3), nn.Parameter(torch.ones(3), requires_grad=False)
        self.register_buffer("buffer", torch.ones(3))
        self.learnt = nn.Parameter(torch.full([3], 0.5))
        self.history, self.table = [], {"h": torch.ones(3)}
        self.delay, self.box = deque([0, 0, 0], 3), types.SimpleNamespace(h=torch.ones(3))

    def forward(self, x):
        scope = {"self": self, "x": x, "torch": torch, "y": x * 2}
        exec(self.step, scope)
        return scope["y"] + self.plain + self.buffer + self.weight


def contents(cell):
    return repr([{**vars(cell), "_modules": None}, type(cell.plain)])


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
