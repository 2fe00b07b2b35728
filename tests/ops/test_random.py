import numpy as np
import pytest

import clmlc
from clmlc.graph import Function, Input, Node, TensorType
from clmlc.ops.random import uniform

SHAPE = (3, 11_111)


def mixed(x):
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


@pytest.fixture(scope="module")
def numbers():
    seed, stream = (
        Node(Input(), (), TensorType((1,), dtype), name)
        for name, dtype in (("seed", "uint32"), ("stream", "int32"))
    )
    module = clmlc.compile(Function([seed, stream], {"y": uniform(SHAPE, seed, stream)}))
    return lambda seed, stream: module(np.uint32([seed]), np.int32([stream])).ravel()


@pytest.mark.portable
@pytest.mark.parametrize(("seed", "stream"), [(0, 0), (2**32 - 1, 0), (123_456_789, 2**31 - 1)])
def test_every_device_gives_the_same_numbers(numbers, seed, stream):
    key = mixed(((seed + 1) * 0x9E3779B9 + stream) % 2**32)
    bits = mixed(mixed((np.arange(np.prod(SHAPE), dtype=np.uint64) + key) % 2**32) ^ key)
    found = numbers(seed, stream)
    np.testing.assert_allclose(found, (bits + 0.5) / 2**32, 2e-7)
    assert found.min() > 0 and found.max() < 1


def test_neighbouring_places_seeds_and_streams_are_independent(numbers):
    first = numbers(0, 0)
    pairs = [(first[::2][:-1], first[1::2]), (first, numbers(0, 1)), (first, numbers(1, 0))]
    for a, b in (*pairs, (numbers(0, 1), numbers(1, 0))):
        counts, expected = np.histogram2d(a, b, 16, [(0, 1)] * 2)[0], len(a) / 256
        assert abs(((counts - expected) ** 2 / expected).sum() - 255) < 3.5 * 510**0.5
