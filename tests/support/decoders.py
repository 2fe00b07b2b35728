"""Tiny seeded language models."""

import numpy as np

from clmlc.frontends.language.description import Decoder, Layer, Linear
from clmlc.graph import constant


def seeded_decoder(width=64, layers=2, heads=4, key_heads=2, hidden=96, vocabulary=101, seed=0):
    rng, size = np.random.default_rng(seed), width // heads

    def linear(outputs, inputs):
        return Linear(constant(rng.standard_normal((outputs, inputs)) / inputs**0.5, "float32"))

    def norm():
        return constant(1 + rng.standard_normal(width) / 8, "float32")

    def layer():
        keys = key_heads * size
        attention = (linear(outputs, width) for outputs in (width, keys, keys, width))
        feed = linear(hidden, width), linear(hidden, width), linear(width, hidden)
        frequencies = (1e4 ** -(np.arange(0, size, 2) / size)).astype(np.float32)
        return Layer(norm(), *attention, norm(), *feed, frequencies)

    tables = [linear(vocabulary, width).weight for _ in range(2)]
    stack = tuple(layer() for _ in range(layers))
    return Decoder(tables[0], stack, norm(), tables[1], heads, key_heads, 1e-5, size**-0.5, 4096)
