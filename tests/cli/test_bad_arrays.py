"""Damaged files of input arrays get a clear error."""

import io
import zipfile

import numpy as np
import pytest

import clmlc
from clmlc.cli.arrays import read_inputs
from tests.support.small_models import residual_block


@pytest.fixture
def model():
    m, y = residual_block()
    return m.proto(y)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_damaged_arrays(model, tmp_path, save):
    module, stream, path = clmlc.compile(model), io.BytesIO(), tmp_path / "in"
    save(stream, np.float32([1, 2]))
    content, refused = stream.getvalue(), 0
    for position in range(len(content)):
        for mask in (1, 8, 32, 255):
            damaged = bytearray(content)
            damaged[position] ^= mask
            path.write_bytes(damaged[:position] if mask == 255 else damaged)
            try:
                read_inputs(path, module.inputs, None, {}, None)
            except clmlc.InputError:
                refused += 1
    assert refused > len(content)


def test_arrays_that_claim_too_much_or_are_none(model, tmp_path):
    module = clmlc.compile(model)
    with (tmp_path / "huge").open("wb") as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**55,)}
        np.lib.format.write_array_header_1_0(stream, header)
    with zipfile.ZipFile(tmp_path / "text", "w") as archive:
        archive.writestr("x0", "no array")
    for name in ("huge", "text"):
        with pytest.raises(clmlc.InputError):
            module.run(read_inputs(tmp_path / name, module.inputs, None, {}, None))
