"""Runs one model in the Python runtime and in the C runtime."""

import pytest

import clmlc
from clmlc.runtime.module import artifact_of

in_both_runtimes = pytest.mark.parametrize(
    "device", [None, pytest.param("native", marks=pytest.mark.needs("cc"))]
)


def on(device, module):
    return clmlc.Module(artifact_of(module), device)
