"""Signatures as entries."""

import numpy as np
import pytest

import clmlc


@pytest.fixture
def signed(m):
    """Two signatures that take the same input, and one that cannot be compiled."""
    vector = ((5,), "float32")
    y = m.SIN(m.input(5))
    m.graph.outputs = [y]
    m.sign("serving_default", 0)
    m.sign("cosine", m.subgraph([vector], lambda x: [m.COS(x)]))
    m.sign("train", m.subgraph([vector], lambda x: [m.UNIQUE(x)]))
    return m.save(y)


def test_a_signature_that_cannot_be_compiled_is_left_out_unless_it_is_asked_for(signed):
    x = np.arange(5, dtype="f")
    with pytest.warns(clmlc.ClmlcWarning, match="(?s)'train' is left out.*UNIQUE"):
        module = clmlc.compile(signed)
    assert module.entries == ["serving_default", "cosine"]
    np.testing.assert_allclose(module(x), np.sin(x), atol=1e-6)
    np.testing.assert_allclose(module.entry("cosine")(x), np.cos(x), atol=1e-6)
    assert clmlc.compile(signed, entry="cosine").entries == ["cosine"]
    with pytest.raises(clmlc.ModelError, match="UNIQUE"):
        clmlc.compile(signed, entry="train")
    with pytest.warns(clmlc.ClmlcWarning, match="left out"):
        assert clmlc.verify(signed, compiled=module).entries == {
            "serving_default": True,
            "cosine": True,
        }
        clmlc.verify(signed)
