"""`clmlc.testing`."""

import numpy as np
import pytest

from clmlc import ir
from clmlc.testing import assert_close, build_run_compare


def test_the_helper_notices_wrong_values():
    with pytest.raises(AssertionError, match=r"At \(1,\) it is 2.5 instead of 2.0"):
        assert_close(np.float32([1, 2.5]), np.float32([1, 2]))
    with pytest.raises(AssertionError, match="relative error of inf"):
        assert_close(np.float32([1, np.nan]), np.float32([1, 2]))
    x = ir.var("x", (3,))
    with pytest.raises(AssertionError, match="Output 'output'"):
        build_run_compare(ir.Function([x], -x), {"x": [1, 2, 3]}, expected={"output": [1, 2, 3]})
