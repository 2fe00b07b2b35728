"""Random blocks of each GGUF type, with the values that the `gguf` package reads in them."""

import gguf
import numpy as np

from clmlc.frontends.language.gguf_tensors import gguf_tensor
from clmlc.frontends.weight_files import Extent

# Where a block has its halves, and about the largest multiple of the first that a weight can be.
BLOCK_TYPES = {
    "Q4_0": ((0,), 8),
    "Q4_1": ((0, 2), 16),
    "Q5_0": ((0,), 16),
    "Q5_1": ((0, 2), 32),
    "Q8_0": ((0,), 128),
    "Q4_K": ((0, 2), 1024),
    "Q5_K": ((0, 2), 2048),
    "Q6_K": ((208,), 4096),
}


def random_blocks(kind, shape, seed=0):
    """A row of bytes for each row. Some scales are zero, and the K types' are partly denormal."""
    (length, size), (places, reach) = gguf.GGML_QUANT_SIZES[type_named(kind)], BLOCK_TYPES[kind]
    rng = np.random.default_rng(seed)
    blocks = rng.integers(256, size=(np.prod(shape) // length, size), dtype=np.uint8)
    for place in places:
        halves = rng.uniform(-0.2, 0.2, (len(blocks), 1)) / reach
        halves[rng.random(len(blocks)) < 0.1] = 0
        blocks[:, place : place + 2] = halves.astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def type_named(kind):
    return gguf.GGMLQuantizationType[kind]


def tensor_in(path, raw, shape, kind):
    """At an odd place in a file."""
    path.write_bytes(bytes(6) + raw.tobytes())
    return gguf_tensor(path.name, Extent.of_file(path).part(6, None), shape, type_named(kind))


def random_tensor(folder, kind, shape, seed=0):
    """The constant, its values, and its bytes in the file."""
    raw = random_blocks(kind, shape, seed)
    node = tensor_in(folder / f"{kind}.{seed}", raw, shape, kind)
    return node, gguf.quants.dequantize(raw, type_named(kind)), raw.nbytes
