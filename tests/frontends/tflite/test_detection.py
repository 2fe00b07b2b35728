"""TFLite's ops that choose among boxes, against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import clmlc
from clmlc.testing import assert_close
from tests.support.sweeps import covering, one_in
from tests.support.tflite_builder import litert_outputs


def post_processing(m, per_class=False, threshold=0.2, width=1):
    settings = {"max_detections": 7, "max_classes_per_detection": width, "num_classes": 3}
    settings |= {"use_regular_nms": per_class, "detections_per_class": 3}
    settings |= {"nms_score_threshold": threshold, "nms_iou_threshold": 0.4}
    settings |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    operands = m.input(1, 30, 4), m.input(1, 30, 4, low=0), m.weight(30, 4, low=0.3, high=0.7)
    custom, dtypes = flexbuffers.Dumps(settings), ["float32"] * 4
    return m.TFLite_Detection_PostProcess(*operands, custom=custom, dtypes=dtypes)


@covering(
    ("per_class, threshold", [(False, 0.2), (False, 0.96), (True, 0.8)]), ("width", [1, 2, 4])
)
def test_detection_post_processing(m, per_class, threshold, width):
    path = m.save(*post_processing(m, per_class, threshold, width))
    *expected, count = litert_outputs(path, m.feeds, xnnpack=True).values()
    *actual, found = clmlc.compile(path).run(m.feeds).values()
    assert found == count
    assert (0 < count < 7) == (threshold > 0.9)
    place = np.arange(7 * width)
    is_used = place < count if per_class else (place // width < count) & (place % width < 3)
    for got, wanted in zip(actual, expected, strict=True):
        # LiteRT leaves the unused places as they were.
        wanted[:, ~is_used] = 0
        assert_close(got, wanted, 1e-5)


def test_custom_options_after_the_flatbuffer(m):
    path = m.save(*post_processing(m))
    expected, (op,) = clmlc.compile(path).run(m.feeds), m.graph.operators
    custom, op.customOptions = bytes(op.customOptions), None
    op.largeCustomOptionsOffset, op.largeCustomOptionsSize = 4096, len(custom)
    path.write_bytes(m.content().ljust(4096, b"\0") + custom)
    assert litert_outputs(path, m.feeds, xnnpack=True)["t6"] == expected["t6"] == 7
    np.testing.assert_equal(clmlc.compile(path).run(m.feeds), expected)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(clmlc.ModelError, match="truncated"):
        clmlc.compile(path)


def suppression(m, most, overlap, lowest, sigma=None, boxes=None, given=None):
    if boxes is None:
        centres, sides = m.rng.random((41, 2)), m.rng.uniform(-0.4, 0.4, (41, 2))
        boxes = np.hstack([centres - sides, centres + sides])
    given = given or (lambda value: m.const(value, "float32"))
    numbers = [given(value) for value in (overlap, lowest, sigma) if value is not None]
    operands = m.input(value=boxes), m.input(len(boxes), low=0), m.const(most), *numbers
    if sigma is None:
        return m.NON_MAX_SUPPRESSION_V4(*operands, dtypes=["int32"] * 2)
    return m.NON_MAX_SUPPRESSION_V5(*operands, dtypes=["int32", "float32", "int32"])


@one_in(
    3,
    "settings",
    [
        (9, 0.3, -np.inf),
        (50, 0.1, 0.4),
        (5, 0, 0.1),
        (5, 0.5, 2),
        (0, 0.5, 0),
        (20, 0.2, 0.3, 0),
        (20, 1, 0.5, 0.05),
        (9, 0.3, -np.inf, 0.25),
    ],
)
def test_suppression(m, settings):
    m.check(*suppression(m, *settings))


@pytest.mark.parametrize("sigma", [None, 0, 0.3])
def test_an_overlap_at_the_threshold_suppresses(m, sigma):
    boxes = [[0, 0, 1, 2], [0, 0, 1, 1], [5, 5, 6, 6], [5, 5, 6, 8]]
    outputs = suppression(m, 4, 0.5, 0, sigma, boxes, lambda value: m.input(value=value))
    assert list(m.check(*outputs).run(m.feeds).values())[-1] == 3


@pytest.mark.parametrize("sigma", [None, 0.3])
def test_a_box_with_no_area_is_kept_once(m, sigma):
    """As in TensorFlow. LiteRT repeats it in every place that is left."""
    path = m.save(*suppression(m, 4, 0.5, 0, sigma, [[5, 5, 5, 5]] * 2))
    kept, *_, count = clmlc.compile(path).run(m.feeds).values()
    assert (kept.tolist(), count) == ([0, 1, 0, 0], 2)


def test_thresholds_that_tensorflow_refuses_fail_the_run(m):
    path = m.save(*suppression(m, 4, 0.5, -9, 0.3, given=lambda value: m.input(value=value)))
    module = clmlc.compile(path)
    for name, value, cause in (("t0", 1.5, "from 0 to 1"), ("t2", -1, "Sigma is negative")):
        with pytest.raises(clmlc.RunError, match=cause):
            module.run(m.feeds | {name: value})
    with pytest.raises(clmlc.RunError, match="soft score is negative"):
        module.run(m.feeds | {"t4": -m.feeds["t4"]})


@pytest.mark.parametrize("sigma", [None, 0.3])
def test_half_precision_keeps_the_same_boxes(m, sigma):
    corners = 600 + m.rng.uniform(0, 3, (30, 2))
    boxes = np.hstack([corners, corners + 2])
    m.check(*suppression(m, 8, 0.4, 0.1, sigma, boxes), precision="float16")
