"""Compares two runs' outputs, by name."""

from clmlc.testing import assert_close

TIGHT = {"float32": 1e-5, "float16_acc32": 3e-3, "float16": 1e-2}


def assert_same(actual, expected, tolerance):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert actual[name].dtype == wanted.dtype, name
        assert_close(actual[name], wanted, tolerance, name)


def assert_identical(actual, expected):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape)
        assert actual[name].tobytes() == wanted.tobytes(), name
