"""Large models, whose weights stay in their files. The thresholds are lowered."""

import os

import numpy as np
import pytest

import clmlc
from clmlc.frontends import import_model
from tests.support.comparing import TIGHT, assert_same
from tests.support.large_models import count_as_large, forbid_whole_weights, weights_of
from tests.support.targets import BUFFERS, TEXTURES
from tests.support.tflite_builder import VALID, litert_outputs, options


def weight(m, kind, *shape):
    if kind == "float32":
        return m.weight(*shape)
    if kind == "float16":
        return m.DEQUANTIZE(m.weight(*shape, dtype=kind))
    grid = (m.rng.uniform(0.05, 0.1, shape[0]), 0, 0)
    steps = m.rng.integers(-8, 8, shape, np.int8)
    if kind == "int4":
        steps = steps.ravel()[::2] & 15 | steps.ravel()[1::2] << 4
    return m.DEQUANTIZE(m.stored(steps, shape, kind, grid=grid))


def layers(m, kind):
    window = options("Conv2D", padding=VALID, strideW=1, strideH=1)
    x = m.CONV_2D(m.input(1, 5, 4, 10), weight(m, kind, 13, 3, 3, 10), m.weight(13), options=window)
    return m.FULLY_CONNECTED(x, weight(m, kind, 19, 78), m.weight(19))


def move_weights_past_the_flatbuffer(m):
    tail, start = b"", 2**15 + 1
    for buffer in m.file.buffers[1:]:
        content, buffer.data = buffer.data.tobytes(), None
        buffer.offset, buffer.size = start + len(tail), len(content)
        tail += content
    m.path.write_bytes(m.content().ljust(start, b"\0") + tail)


@pytest.mark.parametrize(
    ("is_past", "target", "precision"), [(False, TEXTURES, "float32"), (True, BUFFERS, "float16")]
)
@pytest.mark.parametrize("kind", ["float32", "float16", "int8", "int4"])
def test_weights_are_read_in_pieces(m, kind, is_past, target, precision, monkeypatch):
    expected = litert_outputs(m.save(layers(m, kind)), m.feeds)
    if is_past:
        move_weights_past_the_flatbuffer(m)
    count_as_large(monkeypatch)
    forbid_whole_weights(monkeypatch)
    assert sum(bool(n.lazy and n.type.size > 1000) for n in import_model(m.path).nodes()) == 2
    limit = 800 if "int" in kind else 2000
    module = clmlc.compile(m.path, f"{target} -max_allocation={limit}", precision=precision)
    m.path.unlink()
    assert_same(module.run(m.feeds), expected, TIGHT[precision])
    parts = (t for t in weights_of(module) if t.name.rpartition("/")[2].startswith("part"))
    floats = "float16" if "float16" in (kind, precision) else "float32"
    assert {tensor.storage for tensor in parts} == {"uint32" if "int" in kind else floats}


@pytest.mark.parametrize("is_past", [False, True])
def test_a_file_that_is_cut_short(m, is_past, monkeypatch):
    m.save(layers(m, "float32"))
    if is_past:
        move_weights_past_the_flatbuffer(m)
    count_as_large(monkeypatch)
    os.truncate(m.path, m.path.stat().st_size - 3000)
    with pytest.raises(clmlc.ModelError, match="damaged or truncated"):
        clmlc.compile(m.path)
