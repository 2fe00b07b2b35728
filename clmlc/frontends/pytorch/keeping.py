"""Decides which tensors of some modules are state, and what each is called.

Paths start at a list of all the modules of one compile, so what they share has one path.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from attrs import frozen

from clmlc.errors import ModelError
from clmlc.frontends.pytorch.aliasing import place, sharing
from clmlc.frontends.pytorch.state import Slot, State, slots_of, state_of, tensors_in

_NO_TENSOR = (
    "A call changes it, but only a tensor that the module holds can be kept between runs, with one "
    "shape and dtype from the start. Make it such a tensor, as with torch.zeros in __init__, or "
    "call eval() if only training changes it."
)
SHARES_MEMORY = (
    "A call changes it in place, and it shares memory with another tensor that the model holds. "
    "Give each its own with clone(), or hold only the whole and slice it in forward."
)
_MOST_NAMED = 8


def refusal(paths: Iterable[str], reason: str = _NO_TENSOR) -> ModelError:
    names = [re.sub(r"^self\[\d+\]", "self", path) for path in dict.fromkeys(paths)]
    listed = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
    return ModelError(f"The model has state: {listed}. {reason}")


@frozen(eq=False)
class Kept:
    """One tensor of state."""

    name: str
    paths: list[str]
    initial: Any
    is_written: bool
    """Whether some call changes it in place."""
    is_optional: bool
    """Whether it is only a cache, unless some call reads it."""

    def fits(self, value: object) -> bool:
        return is_like(value, self.initial)


def is_like(value: Any, tensor: Any) -> bool:
    return isinstance(value, torch.Tensor) and all(
        getattr(value, field) == getattr(tensor, field) for field in ("shape", "dtype", "layout")
    )


def install(root: list[Any], kept: Sequence[Kept], values: Sequence[Any]) -> None:
    slots = slots_of(root) if kept else {}
    for state, value in zip(kept, values, strict=True):
        # `self.weight += x` assigns it, and a module takes only a parameter there.
        value._is_param = isinstance(state.initial, torch.nn.Parameter)
        for path in state.paths:
            slots[path].put(value)


def next_values(kept: Sequence[Kept], after: State) -> list[Any]:
    """What a call has left in each state, if the next call would find it just as this one did."""
    for state in kept:
        if unfit := [path for path in state.paths if not state.fits(after.get(path))]:
            raise refusal(unfit)
    _check_unshared([state.paths for state in kept if state.is_written], tensors_in(after))
    for state in kept:
        if len({place(after[path]) for path in state.paths}) > 1:
            raise refusal(state.paths, SHARES_MEMORY)
    return [after[state.paths[0]] for state in kept]


def _check_unshared(groups: list[list[str]], tensors: State) -> None:
    find = sharing(tensors if groups else {})
    for paths in groups:
        if others := [path for path in find(tensors[paths[0]]) if path not in paths]:
            raise refusal([paths[0], *others], SHARES_MEMORY)


def _name(slot: Slot) -> str:
    """As in a state dict: `self[0].cache.keys[1]` is `cache.keys.1`."""
    return ".".join(s[1:] if s[0] == "." else s[1:-1].strip("'") for s in slot.steps[2:])


class Findings:
    """What is known to be state so far. Tracing adds to the sets of paths."""

    def __init__(self, root: list[Any], names: Collection[str]) -> None:
        slots = slots_of(root)
        self._root = root
        self._tensors = tensors_in({path: slot.value for path, slot in slots.items()})
        self.names = {
            path: _name(slots[path])
            for path, x in self._tensors.items()
            if slots[path].is_held and x.layout == torch.strided
        }
        """Of each path that can be state."""
        self._given = set(names)
        self.written: set[str] = set()
        self.assigned: set[str] = set()
        self.optional: set[str] = set()
        """Assigned too, but perhaps never read."""

    def kept(self) -> list[Kept]:
        if lost := sorted((self.written | self.assigned) - self.names.keys()):
            raise refusal(lost)
        aliases = defaultdict(list)
        for path in self.names:
            aliases[place(self._tensors[path])].append(path)
        # Entries share state by name, even where each has a tensor of its own.
        needed = self._given | {self.names[path] for path in self.written | self.assigned}
        named = needed | {self.names[path] for path in self.optional}
        kept = [
            Kept(
                name := self.names[paths[0]],
                paths,
                self._tensors[paths[0]],
                is_written=not self.written.isdisjoint(paths),
                is_optional=name not in needed and self.written.isdisjoint(paths),
            )
            for same in aliases.values()
            for paths in self._split(same, named)
        ]
        _check_unshared([state.paths for state in kept if state.is_written], self._tensors)
        self._check_names(kept)
        return kept

    def _split(self, paths: list[str], named: set[str]) -> list[list[str]]:
        """The names of one tensor stay together under a write, and part at an assignment."""
        if not self.written.isdisjoint(paths):
            return [sorted(paths, key=lambda path: self.names[path] not in self._given)]
        apart = [path for path in paths if path in self.assigned or path in self.optional]
        rest = [path for path in paths if path not in apart]
        groups = [[path] for path in rest if self.names[path] in named]
        if groups:
            groups[0] += [path for path in rest if self.names[path] not in named]
        return groups + [[path] for path in apart]

    def _check_names(self, kept: list[Kept]) -> None:
        """The tensors of one module must stay apart."""
        by_name = defaultdict(list)
        for state in kept:
            by_name[state.name].append(state)
        for name, states in by_name.items():
            for module in self._root if len(states) > 1 else ():
                own = set(map(id, state_of(module).values()))
                if len({id(state.initial) for state in states} & own) > 1:
                    paths = [f"self.{name}"]
                    raise refusal(paths, "Two tensors of one module go by that name. Rename one.")
