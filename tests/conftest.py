import os

import numpy as np
import pytest

# Memory that no kernel wrote reads as NaN, in every test.
os.environ["CLMLC_POISON"] = "1"
os.environ.pop("CLML_PROFILING", None)


@pytest.fixture(scope="session", autouse=True)
def device():
    """Fails every test, instead of skipping it, where there is no OpenCL device."""
    from clmlc.runtime.devices import choose_device

    return choose_device()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
