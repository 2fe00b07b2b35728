"""Exports modules so that all state is a buffer which the program changes in place."""

import inspect
import itertools
import random
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils import _pytree as pytree

from clmlc.errors import ModelError
from clmlc.frontends.pytorch import caches, scalar_indices
from clmlc.frontends.pytorch.keeping import Findings, Kept, install, is_like, next_values, refusal
from clmlc.frontends.pytorch.repeating import Call, changes_on_repeat, copied
from clmlc.frontends.pytorch.state import (
    State,
    differences,
    preserved,
    state_of,
    summary,
    tensors_in,
    version,
    weights_of,
)

Around = Callable[[int], AbstractContextManager[object]]
"""Gives the context for the work on one of several modules, by its position."""

STATE_NAMES = "clmlc_state_names"
"""In a program's `meta`: the state that each weight stands for, or None if its change is moot."""
_CARRIER = "clmlc_state_{}"
_CHANGES_INPUT = (
    "A call changes it, and only a write into a tensor, such as x.copy_(y), can be kept between "
    "runs. Do that, or work on a copy and return it if you need the new value."
)
_SETS_DATA = "A call changes it by `x.data = y`, which export cannot trace. Write `x.copy_(y)`."
_OPAQUE = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
"""What these hold shows only in the results."""
_IN_PLACE = re.compile(r".*[^_]_|__(setitem|i(add|sub|mul|truediv|pow))__")
_GET_DATA, _SET_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__


def declared_keywords(module: Any) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def trace(calls: Sequence[Call], state: Collection[str], around: Around) -> list[Any]:
    """A program for each call. Each round of tracing finds more state, until none is left."""
    for _, arguments in calls:
        caches.refuse_any(arguments, "an input")
    root = [module for module, _ in calls]
    findings = Findings(root, state)
    while True:
        kept = findings.kept()
        watches = [_Watch(root, call, kept, findings) for call in calls]
        programs = []
        for position, watch in enumerate(watches):
            with around(position):
                programs.append(watch.export())
        if any(program is None for program in programs):
            continue
        if not (lasting := _lasting_changes(root, kept, watches)):
            _name_state(programs, root, kept)
            return programs
        assigned = {path for watch in watches for path in watch.assigned}
        if not (assigned := assigned & findings.names.keys() - findings.optional):
            raise refusal(lasting)
        findings.optional |= assigned


def _lasting_changes(root: list[Any], kept: list[Kept], watches: list["_Watch"]) -> list[str]:
    """What is not kept, though a later call of the same module or of another could tell."""
    paths = {path for state in kept for path in state.paths}
    for watch in watches:
        if watch.changed and (found := changes_on_repeat(root, kept, watch.call)):
            return [path for path in watch.changed if path in found] or watch.changed
        # A table that grows with the shape has other formulas, and the same values.
        if others := [x for x in watches if x.changed and x.call[0] is not watch.call[0]]:
            found = changes_on_repeat(root, kept, watch.call, [other.call for other in others])
            if any(path in paths or path.startswith("result") for path in found):
                return [path for other in others for path in other.changed]
    return []


def _name_state(programs: list[Any], root: list[Any], kept: list[Kept]) -> None:
    carriers = {_CARRIER.format(position): state for position, state in enumerate(kept)}
    needed = {state.name for state in kept if not state.is_optional}
    for program in programs:
        placeholders = program.graph.find_nodes(op="placeholder")
        for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
            copies = [user for user in node.users if user.target is torch.ops.aten.clone.default]
            if spec.target in carriers and any(copy.users for copy in copies):
                needed.add(carriers[spec.target].name)
    names = {carrier: x.name if x.name in needed else None for carrier, x in carriers.items()}
    paths = {path for state in kept for path in state.paths}
    for program, module in zip(programs, root, strict=True):
        # Export also makes a write of each assignment to a buffer of the outermost module.
        moot = [name for name in module._buffers if f"self[{root.index(module)}].{name}" in paths]
        program.graph_module.meta[STATE_NAMES] = dict.fromkeys(moot) | names


class _MoreStateError(Exception):
    """Ends a trace that has found state which is not yet kept."""


class _Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Looks from inside the trace, since export undoes or misses some changes without a word.

    Each kept state rides in a buffer of its own, its carrier. The call gets a copy of that under
    all the state's names, and what it leaves there goes back into the carrier.
    """

    def __init__(self, root: list[Any], call: Call, kept: list[Kept], findings: Findings) -> None:
        super().__init__()
        self._root, self.call, self._kept, self._findings = root, call, kept, findings
        self.changed: list[str] = []
        """Paths that are not kept."""
        self.assigned: list[str] = []
        """Those of them where a tensor gave way to its like."""
        self._names = {id(tensor): name for name, tensor in self._weights_now().items()}
        self._depth = 0
        self._data: list[tuple[Any, Any]] = []

    def export(self) -> Any:
        """None if it has added to the findings."""
        module, arguments = self.call
        with (
            suppress(_MoreStateError),
            preserved(module, self._root),
            module.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True),
            module.register_forward_hook(self._after),
            register_module_buffer_registration_hook(self._as_traced),
        ):
            for position, state in enumerate(self._kept):
                module._buffers[_CARRIER.format(position)] = copied(state.initial)
            with self:
                return torch.export.export(module, *copied(arguments), strict=False)
        return None

    def _as_traced(self, module: Any, name: str, value: Any) -> Any:
        """Export fails where a buffer of the outermost module is assigned a plain attribute."""
        is_outermost = self._depth and module._buffers is self.call[0]._buffers
        is_real = value is not None and not isinstance(value, FakeTensor)
        return value.detach() if is_outermost and is_real else value

    def _weights_now(self) -> dict[str, Any]:
        each = (weights_of(module, f"self[{n}]") for n, module in enumerate(self._root))
        return {path: tensor for weights in each for path, tensor in weights.items()}

    def _before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        # A recurrent layer swaps the weights in its list for export's stand-ins.
        self._names |= {id(tensor): name for name, tensor in self._weights_now().items()}
        self._carriers = [module._buffers[_CARRIER.format(n)] for n in range(len(self._kept))]
        self._copies = [carrier.clone() for carrier in self._carriers]
        install(self._root, self._kept, self._copies)
        self._weights, self._state = self._weights_now(), state_of(self._root)
        self._marks = self._marked(self._state) | _random_states()
        names = itertools.chain(declared_keywords(module), itertools.count())
        given = dict(zip(names, args, strict=False)) | kwargs
        states = {name: state_of(value) for name, value in given.items()}
        self._inputs = {name: (state, self._laid_out(state)) for name, state in states.items()}
        self._traced = set(map(id, pytree.tree_leaves(given)))
        self._versions = {
            id(x): version(x)
            for state in (self._state, *states.values())
            for x in tensors_in(state).values()
        }

    def _after(self, module: Any, _: object, result: object) -> object:
        """Gives the result that export is to see."""
        self._depth -= 1
        if self._depth:
            return result
        self._check_inputs(result)
        after = state_of(self._root)
        self._note_changes(after)
        values = next_values(self._kept, after)
        for carrier, copy, value in zip(self._carriers, self._copies, values, strict=True):
            if value is not copy or version(copy) is None or self._is_written(copy):
                carrier.copy_(value.detach())
        if self.call[1][1].get("use_cache") is True:
            caches.refuse_any(result, "an output")
        return caches.left_out(result)

    def _check_inputs(self, result: object) -> None:
        """The program shows a write into an input, and no other change."""
        for name, (state, marks) in self._inputs.items():
            changed = differences(marks, self._laid_out(state_of(state["self"])))
            # A dict of features may gain some, and be the result.
            if isinstance(result, dict) and result is state["self"]:
                changed = [path for path in changed if path in marks]
            written = filter(self._is_written, tensors_in(state).values())
            if changed or not self._traced.issuperset(map(id, written)):
                raise _input_refusal(name)

    def _note_changes(self, after: State) -> None:
        kept = {path for state in self._kept for path in state.paths}
        changed = differences(self._marks, self._marked(after) | _random_states())
        self.changed = [path for path in changed if path not in kept]
        before, findings = tensors_in(self._state), self._findings
        written = {path for path, x in before.items() if self._is_written(x)}
        written -= {path for state in self._kept if state.is_written for path in state.paths}
        replaced = self._weights.keys() & self.changed
        if written or replaced:
            findings.written |= written
            findings.assigned |= replaced
            raise _MoreStateError
        self.assigned = [
            p for p in self.changed if p in before and is_like(after.get(p), before[p])
        ]
        self.changed += [path for path, x in self._state.items() if isinstance(x, _OPAQUE)]

    def _is_written(self, tensor: Any) -> bool:
        return version(tensor) != self._versions[id(tensor)]

    def _marked(self, state: State) -> dict[str, object]:
        return {
            path: self._names.get(id(x), id(x)) if isinstance(x, torch.Tensor) else summary(x)
            for path, x in state.items()
        }

    def _laid_out(self, state: State) -> dict[str, object]:
        return self._marked(state) | {
            f"{path}.shape": (x.shape, x.stride())
            for path, x in state.items()
            if isinstance(x, torch.Tensor) and x.layout == torch.strided
        }

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Export does not see what happens through `.data`."""
        if function == _GET_DATA and self._depth:
            self._data.append((args[0], args[0].detach()))
            return self._data[-1][1]
        if function == _SET_DATA and self._depth:
            return self._refuse_new_data(*args)
        if function is torch.Tensor.__setitem__ and self._depth:
            args = *scalar_indices.selected(*args[:2]), args[2]
        if self._depth and _writes_to_real(function, args):
            # Your tensor would keep this trace as its history, and need a gradient.
            with torch.no_grad():
                return function(*args, **kwargs or {})
        return function(*args, **kwargs or {})

    def _refuse_new_data(self, x: Any, data: Any) -> None:
        places = [(t.untyped_storage(), t.storage_offset(), t.shape, t.stride()) for t in (x, data)]
        if places[0] == places[1] or any(x is a and data is b for a, b in self._data):
            return
        for name, (state, _) in self._inputs.items():
            if any(value is x for value in state.values()):
                raise _input_refusal(name)
        if paths := [path for path, value in self._state.items() if value is x]:
            raise refusal(paths, _SETS_DATA)
        raise ModelError("torch.export cannot trace `x.data = y`. Write `x = y` instead.")


def _writes_to_real(function: Any, args: Sequence[Any]) -> bool:
    name = getattr(function, "__name__", "").partition(".")[0]
    if not (_IN_PLACE.fullmatch(name) and args and isinstance(x := args[0], torch.Tensor)):
        return False
    return not isinstance(x if x._base is None else x._base, FakeTensor)


def _random_states() -> dict[str, object]:
    return {"random": random.getstate(), "numpy.random": repr(np.random.get_state())}


def _input_refusal(name: object) -> ModelError:
    return ModelError(f"The module has state in its input {name!r}. {_CHANGES_INPUT}")
