"""The same model and options give the same file."""

import clmlc
from tests.support.small_models import residual_block


def test_compilation_is_a_pure_function(tmp_path):
    m, y = residual_block()
    for name in "ab":
        clmlc.compile(m.proto(y)).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
