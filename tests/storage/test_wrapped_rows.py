"""Tensors that are longer than an image go on in its next rows."""

import numpy as np
import pytest

from clmlc import expr
from clmlc.storage.placement import Placement
from tests.support.knobs import check_knobs
from tests.support.onnx_builder import Model
from tests.support.sweeps import covering
from tests.support.targets import TEXTURES
from tests.support.transformer_layers import dense

SMALL = f"{TEXTURES} -texture_spatial_limit=40"


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1, 6, 1, 75), 1), ((1, 3, 41, 2), 1), ((1, 45, 3, 5), 2), ((2, 171), 1), ((2, 5, 40), 1)],
)
def test_packing_agrees_with_texels(rng, shape, axis):
    array = rng.uniform(1, 2, shape).astype(np.float32)
    placement, _ = Placement(shape, "float32", axis).as_texture(40)
    assert placement.wrap and max(placement.image_size) < 40
    image = placement.pack(array).reshape(*placement.image_size[::-1], 4)
    for index in np.ndindex(shape):
        x, y = placement.texel(tuple(map(expr.const, index)))
        assert image[y.value, x.value, index[axis] % 4] == array[index]
    assert (np.count_nonzero(image), image.size) == (array.size, placement.elements)
    np.testing.assert_array_equal(placement.unpack(image.reshape(-1)), array)


def test_what_no_image_holds_is_a_buffer():
    assert not Placement((1, 8, 1, 900), "float32", 1).as_texture(40)[0].is_image


PADDED = {"kernel_shape": [3, 3], "pads": [1, 2, 1, 1]}
READERS = {
    "conv": ("conv", lambda m, x: m.conv(x, 6, 5, strides=[1, 2])),
    "winograd": ("winograd", lambda m, x: m.conv(m.conv(x, 6, 17, 1), 17, 16)),
    "pointwise": ("conv_1x1", lambda m, x: m.conv(x, 6, 5, 1)),
    "depthwise": ("depthwise", lambda m, x: m.conv(x, 1, 6, 5, group=6)),
    "transposed": ("conv_transpose", lambda m, x: m.ConvTranspose(x, m.weight(6, 3, 2, 3))),
    "average": ("pool", lambda m, x: m.AveragePool(x, count_include_pad=1, **PADDED)),
    "maximum": ("pool", lambda m, x: m.MaxPool(x, **PADDED)),
    "joined": ("conv", lambda m, x: m.conv(m.Concat(m.conv(x, 6, 4, 1), x, axis=1), 10, 3)),
    "lengthened": ("pool", lambda m, x: m.MaxPool(m.Concat(x, m.Neg(x), axis=3), **PADDED)),
    "norm": ("reduction", lambda m, x: m.InstanceNormalization(x, m.weight(6), m.weight(6))),
}


@covering(
    ("reader", READERS),
    ("sides", [(2, 75), (43, 2), (3, 64)]),
    ("precision", ["float32", "float16_acc32"]),
)
def test_readers_see_zeros_beyond_the_ends(reader, sides, precision):
    m, (template, read) = Model(), READERS[reader]
    y = read(m, m.conv(m.input(1, 3, *sides), 3, 6, 1))
    module = check_knobs(m, [y], template, SMALL, precision, f"{reader}{sides}")
    assert any("wrap" in tensor.reason for tensor in module.tensors)


@covering(
    ("rows, width", [((2, 7), 9), ((75,), 6), ((2, 3, 2, 2), 5), ((3,), 171)]),
    ("target", [SMALL, TEXTURES]),
    ("precision", ["float32", "float16"]),
)
def test_the_operands_of_products(rows, width, target, precision):
    """A division makes a NaN of any padding lane that is not kept out of the sums."""
    m = Model()
    x = m.Softplus(dense(m, m.input(*rows, 5), 5, width))
    y = dense(m, m.Reciprocal(m.Add(x, m.weight(width, low=0.5))), width, 7)
    y = m.MatMul(m.Softmax(y), m.weight(7, 3))
    check_knobs(m, [y], "matmul", target, precision, width)
