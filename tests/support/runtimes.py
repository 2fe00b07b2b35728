"""Runs one model in the Python runtime and in the C runtime."""

import pytest

import clmlc

in_both_runtimes = pytest.mark.parametrize(
    "device", [None, pytest.param("native", marks=pytest.mark.needs("cc"))]
)


def on(device, module):
    return clmlc.Module(module._plan, device)
