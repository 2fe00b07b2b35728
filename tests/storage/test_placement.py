"""How a logical index becomes an address or a texel."""

import numpy as np
import pytest

from clmlc import expr
from clmlc.storage.placement import Placement

G, T, N, W = "global", "global.texture", "global.texture-nhwc", "global.texture-weight"


@pytest.mark.parametrize(
    ("shape", "axis", "scope", "width", "height"),
    [
        ((1, 4, 40, 40), 1, T, 40, 40),
        ((1, 96, 1, 1), 1, W, 24, 1),
        ((4, 4, 3, 3), 0, N, 9, 4),
        ((32, 32, 1, 1), 0, W, 32, 8),
        ((1, 96, 20, 20), 1, N, 400, 24),
        ((1, 20, 20, 96), 3, T, 24, 400),
        ((1, 256, 256, 256), 1, G, None, None),
    ],
)
def test_foldings_are_tvms(shape, axis, scope, width, height):
    placement, _ = Placement(shape, "float32", axis).as_texture(16384)
    assert placement.scope == scope
    assert scope == G or placement.image_size == (width, height)


@pytest.mark.parametrize("order", [None, (1, 2, 3, 0)])
@pytest.mark.parametrize("axis", [0, 1, 3])
def test_packing_agrees_with_addresses(rng, axis, order):
    array = rng.standard_normal((5, 6, 2, 3)).astype(np.float32)
    placement = Placement(array.shape, "float32", axis, order)
    packed = placement.pack(array).reshape(-1)
    for index in np.ndindex(array.shape):
        assert packed[placement.address(tuple(map(expr.const, index))).value] == array[index]
    assert np.count_nonzero(packed) == array.size
    np.testing.assert_array_equal(placement.unpack(packed), array)
