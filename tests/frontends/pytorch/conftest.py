import functools

import pytest


@pytest.fixture(autouse=True)
def seed():
    pytest.importorskip("torch").manual_seed(0)


@pytest.fixture(autouse=True)
def ops_listed_once(monkeypatch):
    """PyTorch lists its C++ ops again for each namespace, fifty times in one decomposition."""
    helpers, name = pytest.importorskip("torch._export.utils"), "_materialize_cpp_cia_ops"
    if hasattr(helpers, name):
        monkeypatch.setattr(helpers, name, functools.cache(getattr(helpers, name)))
