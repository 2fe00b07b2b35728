"""Finds the entry that some inputs mean."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from clmlc.errors import InputError
from clmlc.plan.names import aliases_of, by_own_names
from clmlc.runtime.internals import ModuleInternals

_Shape = tuple[int, ...] | None


def entry_for(
    entries: Sequence[ModuleInternals], inputs: Mapping[str, ArrayLike] | Sequence[ArrayLike]
) -> ModuleInternals:
    """The one whose inputs have exactly these names, or this order, and these shapes."""
    if len(entries) == 1 or not isinstance(inputs, Mapping | tuple):
        return entries[0]
    given: Mapping[str, _Shape] | list[_Shape]
    if isinstance(inputs, Mapping):
        given = {name: _shape_of(value) for name, value in inputs.items()}
    else:
        given = list(map(_shape_of, inputs))
    fitting = [entry for entry in entries if _fits(entry, given)]
    if len(fitting) == 1 or (fitting and fitting[0].plan.notes.get("is_default")):
        return fitting[0]
    listed = "".join(
        f"\n  {entry.name}: { ({t.name: t.shape for t in entry.unbound_inputs}) }"
        for entry in fitting or entries
    )
    if fitting:
        raise InputError(
            f"The inputs fit {len(fitting)} entries. Choose one with entry(NAME), or --entry:"
            + listed
        )
    raise InputError(
        f"No entry takes the inputs {given}, and nothing is padded. Fit them to one of these, or "
        f"compile with their shapes too:{listed}"
    )


def _shape_of(value: ArrayLike) -> _Shape:
    with suppress(TypeError, ValueError, RuntimeError):
        return tuple(np.shape(value))
    return None


def _fits(entry: ModuleInternals, given: Mapping[str, _Shape] | list[_Shape]) -> bool:
    tensors = entry.unbound_inputs
    if isinstance(given, list):
        return given == [tensor.shape for tensor in tensors]
    return by_own_names(given, aliases_of(tensors)) == {t.name: t.shape for t in tensors}
