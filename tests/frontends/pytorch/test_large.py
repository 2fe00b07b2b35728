"""Large models, whose weights are borrowed or stay in their files. The thresholds are lowered."""

import copy
import os
import pickle
import zipfile

import pytest

import clmlc
from clmlc import ir
from clmlc.frontends import import_model
from clmlc.frontends.weight_files import Stored
from clmlc.testing import assert_close
from tests.support.comparing import TIGHT
from tests.support.large_models import count_as_large, forbid_whole_weights, weights_of
from tests.support.pytorch import nn, torch
from tests.support.targets import BUFFERS, TEXTURES


class Network(nn.Module):
    """With a tied table, a filter in another order, and a weight that is a view of a storage."""

    def __init__(self, dtype):
        super().__init__()
        self.table, self.head = nn.Embedding(71, 21), nn.Linear(21, 71)
        self.head.weight = self.table.weight
        self.filter = nn.Conv2d(6, 22, 3).to(memory_format=torch.channels_last)
        self.to(dtype)
        self.mix = nn.Parameter(torch.randn(25, 64, dtype=dtype)[3:24, 5:62].T)

    def forward(self, ids):
        x = self.filter(self.table(ids)).flatten(2)
        return self.head(x @ self.mix).float()


def case(dtype):
    network, ids = Network(dtype).eval(), torch.randint(71, (1, 6, 5))
    return network, ids, copy.deepcopy(network).float()(ids).detach().numpy()


def saved(network, ids, folder):
    with pytest.warns(match="complete tensor"):
        torch.export.save(torch.export.export(network, (ids,)), folder / "model.pt2")
    return folder / "model.pt2"


@pytest.mark.parametrize(
    ("is_file", "target", "precision"),
    [(False, TEXTURES, "float32"), (True, BUFFERS, "float32"), (True, TEXTURES, "float16_acc32")],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_weights_are_read_in_pieces(dtype, is_file, target, precision, tmp_path, monkeypatch):
    network, ids, expected = case(dtype)
    model, inputs = (saved(network, ids, tmp_path), None) if is_file else (network, (ids,))
    count_as_large(monkeypatch)
    forbid_whole_weights(monkeypatch)
    target = f"{target} -max_allocation=2000"
    module = clmlc.compile(model, target, precision=precision, example_inputs=inputs)
    with torch.no_grad():
        network.table.weight.zero_()
    assert_close(module(ids), expected, TIGHT[precision])
    is_half = dtype == torch.float16 or precision != "float32"
    storage = {tensor.storage for tensor in weights_of(module) if "/part" in tensor.name}
    assert storage == {"float16" if is_half else "float32"}


def test_a_file_is_not_loaded(tmp_path, monkeypatch):
    network, ids, expected = case(torch.float32)
    path = saved(network, ids, tmp_path)
    count_as_large(monkeypatch)
    weights = [
        node for node in import_model(path).nodes() if node.is_constant and node.type.size > 8
    ]
    assert len(weights) >= 5
    assert all(isinstance(weight.lazy, Stored) for weight in weights)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "zipped.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    sent = pickle.dumps(import_model(tmp_path / "zipped.pt2"))
    assert b"torch" not in sent.replace(b"pytorch", b"")
    assert_close(ir.interpret(pickle.loads(sent), {"ids": ids.numpy()})["output"], expected, 1e-5)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(clmlc.ModelError, match="damaged or truncated"):
        clmlc.compile(path)
