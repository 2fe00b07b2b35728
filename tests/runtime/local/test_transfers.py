"""Large copies to and from pinned memory, which threads share."""

import numpy as np
import pytest

from clmlc.runtime.local import transfers
from tests.support.processes import run_python

_AFTER_THE_MAIN_THREAD = """
import atexit, threading, numpy as np
from clmlc.runtime.local import transfers
transfers._MOST_COPYING_THREADS = 3

def copy():
    threading.main_thread().join() if threading.current_thread().name == "server" else None
    copied = np.zeros(2**20)
    transfers._copy_on_host(copied, np.ones(2**20))
    print(copied.all())

atexit.register(copy)
threading.Thread(target=copy, name="server").start()
"""


@pytest.mark.parametrize("shape", [(), (0, 3), (7, 100_003), (1, 2**21 + 1)])
@pytest.mark.parametrize("order", "CF")
def test_every_element_arrives(monkeypatch, shape, order):
    monkeypatch.setattr(transfers, "_MOST_COPYING_THREADS", 5)
    source = np.asarray(np.random.default_rng(0).random(shape), order=order)
    transfers._copy_on_host(copied := np.zeros(shape), source)
    assert np.array_equal(copied, source)


def test_a_thread_that_outlives_the_main_one_still_copies():
    result = run_python("-c", _AFTER_THE_MAIN_THREAD)
    assert result.stdout.split() == ["True"] * 2, result.stderr
