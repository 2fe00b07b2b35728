import onnx
import pytest

from clmlc.frontends.onnx.structure import NEWEST_OPSET
from tests.operator_tables import PAGE, page


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < NEWEST_OPSET, reason="needs a newer onnx")
def test_the_page_is_current():
    assert PAGE.read_text() == page(), "Run `python -m tests.operator_tables`."
