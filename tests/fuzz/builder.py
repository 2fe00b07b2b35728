"""A graph under construction. It knows every value, so it can refuse an ill-conditioned node."""

import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tests.fuzz.cases import array_of, is_exact, run_node

MOST_ELEMENTS = 40_000


class UnsuitableError(Exception):
    """The node is invalid, or its result is too large to be worth checking."""


class Builder:
    """`g.Conv(x, g.weight(...), pads=[...])` adds a node and returns its output's name."""

    refusals = (ort.Fail, ort.InvalidArgument, ort.NotImplemented, ort.RuntimeException)

    def __init__(self, random):
        self.random = random
        self.tensors, self.nodes, self.values = {}, [], {}
        self.exact = set()
        self.largest_value = 100
        self.results = []
        """The float or quantised values that later nodes may read."""
        self._seed = random.randrange(2**16)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.randrange(100) >= 100 * (1 - probability)

    def between(self, least, most):
        return self.random.randint(least, most)

    def shape(self, name):
        return list(self.values[name].shape)

    def input(self, *shape, low=-1, high=1, dtype="float32"):
        name = self._tensor("x", shape=shape, range=[low, high], dtype=dtype, input=True)
        self.exact.add(name)
        return name

    def weight(self, *shape, low=-1, high=1):
        return self._tensor("w", shape=shape, range=[low, high], dtype="float32", input=False)

    def codes(self, *shape, low=0, high=255, dtype="uint8"):
        """Whole numbers, with both ends."""
        return self._tensor("q", shape=shape, codes=[low, high], dtype=dtype, input=False)

    def scales(self, *shape, low, high, are_halves):
        fields = {"range": [low, high], "dtype": "float32", "input": False}
        return self._tensor(
            "s", shape=shape, scales="float16" if are_halves else "float32", **fields
        )

    def const(self, value, dtype="float32"):
        name = self._tensor("c", value=value, dtype=dtype, input=False)
        self.exact.add(name)
        return name

    def ints(self, values):
        return self.const(list(values), "int64")

    def earlier(self, suits=lambda name: True):
        """Mostly the latest value that suits, so that chains form; None if there is none."""
        found = [name for name in self.results if suits(name)]
        if not found:
            return None
        return self.random.choice(found) if self.chance(0.35) else found[-1]

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = self.result_names(outputs)
            self.append(
                {"op": op, "inputs": list(inputs), "outputs": names, "attributes": attributes}
            )
            return names[0] if outputs == 1 else names

        return add

    def result_names(self, count):
        return [f"v{len(self.nodes)}" + f"_{n}" * (count > 1) for n in range(count)]

    def evaluated(self, node, operands):
        try:
            values = run_node(node, operands)
        except self.refusals as error:
            raise UnsuitableError from error
        for array in values.values():
            if not 0 < array.size <= MOST_ELEMENTS:
                raise UnsuitableError
            is_bounded = array.dtype.kind == "f" and self.largest_value is not None
            if is_bounded and not np.abs(array).max() <= self.largest_value:
                raise UnsuitableError
        return values

    def append(self, node):
        values = self.evaluated(node, self.values)
        self.nodes.append(node)
        self.values.update(values)
        self.exact.update(values if is_exact(node, self.exact) else ())
        self.results += [name for name in node["outputs"] if values[name].dtype == np.float32]

    def _tensor(self, prefix, **fields):
        if np.prod(fields.get("shape", ())) > MOST_ELEMENTS:
            raise UnsuitableError
        name = f"{prefix}{len(self.tensors)}"
        self.tensors[name] = {**fields, "seed": self._seed + len(self.tensors)}
        self.values[name] = array_of(self.tensors[name])
        return name
