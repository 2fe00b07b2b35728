"""Models of any size that are quick to compile and to check."""

import gc

import numpy as np

import clmlc
from clmlc import ir
from clmlc.runtime.remote import session as sessions
from tests.support.runtimes import on
from tests.support.targets import BUFFERS

MB = 1 << 20


class Lookup:
    """A model that picks rows from tables, each of so many megabytes and seeded by its number."""

    def __init__(self, *megabytes, first_seed=0, picks=50, tables=None):
        seeded = enumerate(megabytes, first_seed)
        tables = tables or [table(size, seed) for seed, size in seeded]
        self.rows = np.linspace(0, 1, picks)[:, None] * [len(t) - 1 for t in tables]
        self.rows = self.rows.T.astype(np.int32)
        self.expected = [t[rows] for t, rows in zip(tables, self.rows, strict=True)]
        inputs = [ir.var(f"x{n}", (picks,), "int32") for n in range(len(tables))]
        taken = [ir.take(ir.const(t), x, axis=0) for t, x in zip(tables, inputs, strict=True)]
        self.module = clmlc.compile(ir.Function(inputs, taken), BUFFERS)

    def check(self, loaded):
        outputs = loaded.run({f"x{n}": rows for n, rows in enumerate(self.rows)})
        np.testing.assert_array_equal(list(outputs.values()), self.expected)
        return loaded

    def sent(self, device="adb"):
        """By a load, which is checked and dropped."""
        before = sessions.session(device).sent_bytes
        self.check(on(device, self.module))
        gc.collect()
        return sessions.session(device).sent_bytes - before


def table(megabytes, seed):
    return np.random.default_rng(seed).random((int(megabytes * MB) // 404, 101), np.float32)
