"""MediaPipe's landmark ops, which LiteRT lacks, against their definitions in NumPy."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from scipy.ndimage import map_coordinates

import clmlc
from clmlc.testing import assert_close
from tests.support.comparing import TIGHT
from tests.support.sweeps import covering
from tests.support.targets import BUFFERS, TEXTURES

SIZE = {"output_height": 5, "output_width": 7}
BOX = {
    **SIZE,
    "left_rotation_idx": 4,
    "right_rotation_idx": 1,
    "scale_x": 1.5,
    "scale_y": 1.25,
    "subset_idxs": [0, 8, 3, 5, 6],
    "target_rotation_radians": 0.25,
}


def box_matrix(landmarks):
    points = landmarks[0, :, 0].astype(float) + 1j * landmarks[0, :, 1]
    turn = np.exp(1j * (np.angle(points[1] - points[4]) - 0.25))
    level = points[BOX["subset_idxs"]] / turn
    centre = complex(*((part.min() + part.max()) / 2 for part in (level.real, level.imag))) * turn
    across, down = np.ptp(level.real) * 1.5 / 7 * turn, np.ptp(level.imag) * 1.25 / 5 * turn * 1j
    columns = np.array([across, down, 0, centre - 3.5 * across - 2.5 * down])
    return np.stack([columns.real, columns.imag, *np.eye(4)[2:]])


def cropped(image, matrix):
    y, x = np.indices((5, 7)) + 0.5
    places = np.tensordot(matrix[[1, 0]], [x, y, 0 * x, 0 * x + 1], 1) - 0.5
    planes = [map_coordinates(plane, places, order=1) for plane in image[0].transpose(2, 0, 1)]
    return np.stack(planes, -1)[None]


def moved(points, matrix):
    return np.concatenate([points[..., :2] @ matrix[:2, :2].T + matrix[:2, 3], points[..., 2:]], -1)


def attention(m, box=BOX):
    landmarks, image = m.input(1, 9, 3, low=0, high=11), m.input(1, 11, 13, 6)
    matrix = m.Landmarks2TransformMatrix(landmarks, custom=flexbuffers.Dumps(box), shape=(1, 4, 4))
    size = flexbuffers.Dumps(SIZE)
    crop = m.TransformTensorBilinear(m.ABS(image), matrix, custom=size, shape=(1, 5, 7, 6))
    points = [m.TransformLandmarks(m.input(1, 5, n), matrix, shape=(1, 5, n)) for n in (2, 3)]
    return m.save(matrix, m.NEG(crop), *points)


@covering(("target", [TEXTURES, BUFFERS]), ("precision", ["float32", "float16"]))
def test_values(m, target, precision):
    module = clmlc.compile(attention(m), target, precision=precision)
    landmarks, image, *points = m.feeds.values()
    matrix, crop, *results = module(*m.feeds.values())
    expected = box_matrix(landmarks)
    wanted_crop = -cropped(abs(image), expected)
    assert 0.1 < (wanted_crop == 0).mean() < 0.9
    assert_close(crop, wanted_crop, TIGHT[precision])
    # Coordinates are float32 in every precision.
    assert_close(matrix[0], expected, 2e-6)
    for result, given in zip(results, points, strict=True):
        assert_close(result, moved(given, expected), 2e-6)
    assert len(module.steps) <= 8


def test_a_stored_matrix_and_its_points_stay_float32(m):
    matrix = m.TILE(m.MUL(m.input(1, 4, 4), m.weight(1, 4, 4)), m.const([1, 1, 1]))
    points = m.TransformLandmarks(m.input(1, 5, 2, high=200), matrix)
    path = m.save(m.NEG(points))
    exact, half = (clmlc.compile(path, precision=p, opt_level=0) for p in ("float32", "float16"))
    assert_close(half(*m.feeds.values()), exact(*m.feeds.values()), 1e-6)


def test_verify_runs_the_rest_in_litert(m):
    result = clmlc.verify(attention(m), m.feeds)
    assert result.ok
    assert result.reference == "LiteRT (with MediaPipe's ops in NumPy)"


@pytest.mark.parametrize(
    "change, message",
    [
        ({"landmarks_range": 9}, "Landmarks2TransformMatrix: It is version 1"),
        ({"subset_idxs": [9]}, "from 0 to 8"),
        ({"scale_x": "wide"}, "'scale_x' is missing or damaged"),
        ({"output_width": 0}, "output_width must be above 0"),
        ({"shear": 1}, "'shear' is not supported"),
    ],
)
def test_other_options_are_refused(m, change, message):
    with pytest.raises(clmlc.ModelError, match=message):
        clmlc.compile(attention(m, BOX | change))
