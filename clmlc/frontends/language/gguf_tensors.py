"""The tensors of a GGUF file, as constants."""

import gguf
from attrs import evolve

from clmlc.errors import ModelError
from clmlc.frontends.weight_files import Extent, Stored
from clmlc.graph import Array, Node, Shape, constant
from clmlc.graph.lazy import Box, Lazy
from clmlc.ops.cast_and_select import cast
from clmlc.ops.derived import derived

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_BLOCKS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K")


def gguf_tensor(name: str, extent: Extent, shape: Shape, kind: gguf.GGMLQuantizationType) -> Node:
    """`shape` is row-major."""
    if kind.name not in (*_FLOATS, *_BLOCKS):
        raise ModelError(f"The tensor {name!r} has the type {kind.name}, which is not supported.")
    if kind.name in ("F32", "F16"):
        node = derived(cast(constant(Stored(extent, shape, _FLOATS[kind.name])), "float32"))
    else:
        node = constant(_Blocks(extent, shape, kind))
    return evolve(node, name=name, origins=(name,))


class _Blocks(Lazy):
    def __init__(self, extent: Extent, shape: Shape, kind: gguf.GGMLQuantizationType) -> None:
        super().__init__(shape, "float32")
        self._bytes = Stored(extent, gguf.quant_shape_to_byte_shape(shape, kind), "uint8")
        self._kind = kind

    def read(self, box: Box) -> Array:
        rows = self._bytes.read((*box[:-1], slice(0, self._bytes.shape[-1])))
        return gguf.quants.dequantize(rows, self._kind)[..., box[-1]]
