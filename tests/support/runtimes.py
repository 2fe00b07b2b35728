"""Runs one model in the Python runtime and in the C runtime."""

import pytest

import clmlc
from clmlc.runtime.module import internals

in_both_runtimes = pytest.mark.parametrize(
    "device", [None, pytest.param("native", marks=pytest.mark.needs("cc"))]
)


def on(device, module):
    return clmlc.Module(internals(module).plan, device)
