"""Inputs and outputs answer to their aliases too, and entries to their function's name."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from numpy.typing import NDArray

from clmlc.errors import InputError, OptionError, unknown
from clmlc.plan.types import Tensor

T = TypeVar("T")
Aliases = Mapping[str, Sequence[str]]
"""By the own name of every input, or of every output."""


def aliases_of(tensors: Iterable[Tensor]) -> Aliases:
    return {tensor.name: tensor.aliases for tensor in tensors}


def own_name(name: str, aliases: Aliases) -> str:
    """An own name goes before an alias. An unknown one stays as it is."""
    if name in aliases:
        return name
    return next((own for own, others in aliases.items() if name in others), name)


def by_own_names(given: Mapping[str, T], aliases: Aliases) -> dict[str, T]:
    sources: dict[str, str] = {}
    for name in given:
        if (first := sources.setdefault(own_name(name, aliases), name)) != name:
            raise InputError(f"{first!r} and {name!r} name the same tensor. Give only one.")
    return {own: given[name] for own, name in sources.items()}


def by_known_names(given: Mapping[str, T], tensors: Iterable[Tensor], role: str) -> dict[str, T]:
    """As `by_own_names`, but it refuses a name that none of the tensors has."""
    aliases = aliases_of(tensors)
    named = by_own_names(given, aliases)
    for name in named:
        if name not in aliases:
            known = [each for own, others in aliases.items() for each in (own, *others)]
            raise InputError(unknown(role, name, known))
    return named


def entries_named(name: str, names: Collection[str]) -> list[str]:
    """A function that has a list of shapes has the entries `NAME/SHAPE`."""
    if isinstance(name, str) and name in names:
        return [name]
    if found := [own for own in names if own.startswith(f"{name}/")]:
        return found
    raise OptionError(unknown("entry", name, names))


class _Outputs(dict[str, NDArray[Any]]):
    """Lists its own names, and finds an alias too."""

    aliases: Aliases

    def __getitem__(self, name: str) -> NDArray[Any]:
        return super().__getitem__(own_name(name, self.aliases))

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(own_name(name, self.aliases))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(own_name(name, self.aliases), default)


def by_name(tensors: Sequence[Tensor], arrays: Iterable[NDArray[Any]]) -> dict[str, NDArray[Any]]:
    named = {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}
    if not any(tensor.aliases for tensor in tensors):
        return named
    outputs = _Outputs(named)
    outputs.aliases = aliases_of(tensors)
    return outputs
