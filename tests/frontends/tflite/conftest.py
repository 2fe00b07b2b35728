import pytest

from tests.support.tflite_builder import Model


@pytest.fixture
def m(tmp_path):
    """A TFLite model to build."""
    return Model(tmp_path / "m.tflite")
