"""Makes small models take the paths of large ones."""

from clmlc.frontends import weight_files
from clmlc.graph import lazy
from clmlc.plan import Role
from clmlc.runtime.module import internals


def count_as_large(monkeypatch, piece=64):
    monkeypatch.setattr(lazy, "LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(lazy, "FEWEST_LAZY_ELEMENTS", 8)
    monkeypatch.setattr(lazy, "PIECE_ELEMENTS", piece)
    monkeypatch.setattr(weight_files, "_MOST_MAPPED_BYTES", 16 * piece)


def forbid_whole_weights(monkeypatch, most=1000):
    """Fails the test if more elements than these are read at once."""

    def guard(kind, name):
        original = getattr(kind, name)

        def guarded(self, *box):
            values = original(self, *box)
            assert values.size <= most, f"{values.shape} of {self.shape} were read at once"
            return values

        monkeypatch.setattr(kind, name, guarded)

    for kind in (weight_files.Stored, lazy.Borrowed):
        guard(kind, "read")
        guard(kind, "whole")
    guard(lazy.Lazy, "whole")


def weights_of(module):
    return [t for t in internals(module).plan.tensors if t.role is Role.CONSTANT]
