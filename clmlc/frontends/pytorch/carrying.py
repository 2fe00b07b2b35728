"""Which weights and inputs of a functional program carry state from one call to the next."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from attrs import frozen

from clmlc.frontends.pytorch import programs
from clmlc.frontends.pytorch.aliasing import place, sharing
from clmlc.frontends.pytorch.keeping import SHARES_MEMORY, refusal
from clmlc.frontends.pytorch.repeating import ends_of
from clmlc.frontends.pytorch.state import tensors_in

_IDEMPOTENT = ("abs", "clamp", "clamp_max", "clamp_min", "hardtanh", "relu")
_ASSERT_TYPE = torch.ops.aten._assert_tensor_metadata.default


@frozen
class Carried:
    name: str
    end: Any
    """The call that gives its next value. None if the program only reads it."""


def carried_by(
    program: programs.Program, renamed: Mapping[str, str | None], known: Collection[str]
) -> dict[Any, Carried]:
    """By placeholder. `renamed` is from `programs.state_names`."""
    changes = {
        (spec.kind.name == "USER_INPUT_MUTATION", spec.target): end
        for spec, end in ends_of(program)
        if spec.kind.name.endswith("_MUTATION")
    }
    weights = tensors_in(programs.weights(program))
    placeholders = program.graph.find_nodes(op="placeholder")
    pairs = list(zip(program.graph_signature.input_specs, placeholders, strict=True))
    used = {spec.target for spec, call in pairs if call.users or (False, spec.target) in changes}
    find, carried = sharing(weights), {}
    for spec, call in pairs:
        if spec.kind.name == "USER_INPUT":
            end = changes.get((True, call.name))
            if end is not None and (call.name in known or not _is_idempotent(call, end)):
                carried[call] = Carried(call.name, end)
        elif spec.target in renamed:
            if name := renamed[spec.target]:
                carried[call] = Carried(name, changes.get((False, spec.target)))
        elif spec.target in used and spec.target in weights:
            tensor, end = weights[spec.target], changes.get((False, spec.target))
            # Export calls tied weights by their last name.
            shared = find(tensor) if known or end is not None else []
            same = [n for n in shared if place(weights[n]) == place(tensor)] or [spec.target]
            named = [name for name in same if name in known]
            if end is not None and len(both := [name for name in shared if name in used]) > 1:
                raise refusal(both, SHARES_MEMORY)
            if end is not None or named:
                carried[call] = Carried((named or same)[0], end)
    return carried


def _is_idempotent(given: Any, value: Any) -> bool:
    """Whether an input's new value is all that is read of it, and a second call would keep it.

    Then a call gives the same with the changed input, as after a leading `ReLU(inplace=True)`.
    """
    # Export asserts an input's type, which reads no value.
    readers = sum(user.target is not _ASSERT_TYPE for user in given.users)
    op = getattr(value.target, "__name__", "").partition(".")[0]
    return op in _IDEMPOTENT and value.all_input_nodes == [given] and readers == 1
