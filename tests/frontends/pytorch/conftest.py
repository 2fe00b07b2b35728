import pytest


@pytest.fixture(autouse=True)
def seed():
    pytest.importorskip("torch").manual_seed(0)
