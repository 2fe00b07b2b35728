"""Builds models with quantised weights, and sees whether those stay packed."""

import math

import ml_dtypes
import numpy as np

from clmlc.plan import Role
from clmlc.runtime.module import artifact_of
from tests.frontends.onnx.fused_builder import FusedModel


class QuantizedModel(FusedModel):
    def draw(self, dtype, *shape):
        limits = ml_dtypes.iinfo(dtype)
        return self.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)

    def codes(self, dtype, *shape):
        return self.const(self.draw(dtype, *shape))

    def scales(self, *shape):
        return self.weight(*shape, low=0.002, high=0.02)

    def nbits(self, x, depth, outputs, bits=4, block=32, zeros=None, flat=False, **rest):
        """A MatMulNBits with a bias. `zeros` is "packed", "float" or None."""
        blocks = -(-depth // block)

        def table(make, columns):
            return make(outputs * columns) if flat else make(outputs, columns)

        points = {
            None: lambda: None,
            "packed": lambda: table(lambda *s: self.codes("uint8", *s), -(-blocks * bits // 8)),
            "float": lambda: table(lambda *s: self.weight(*s, low=0, high=2**bits - 1), blocks),
        }[zeros]()
        inputs = (
            self.codes("uint8", outputs, blocks, block * bits // 8),
            table(lambda *s: self.weight(*s, low=-0.02, high=0.02), blocks),
            points,
            rest.pop("groups", None),
            self.weight(outputs),
        )
        attributes = {"K": depth, "N": outputs, "bits": bits, "block_size": block, **rest}
        return self.own("MatMulNBits", x, *inputs, **attributes)


def weight_bytes(module):
    """On the device."""
    return artifact_of(module).fixed_bytes(Role.CONSTANT)


def float32_bytes(model):
    return 4 * sum(math.prod(tensor.dims) for tensor in model.graph.initializer)


def as_bytes(values, bits):
    """Packed along the last axis, with the lowest bits first."""
    fields = np.unpackbits(np.uint8(values)[..., None], -1, bits, "little")
    return np.packbits(fields.reshape(*values.shape[:-1], -1), -1, "little")
