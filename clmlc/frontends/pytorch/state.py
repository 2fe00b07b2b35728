"""Finds what a call of a module changes, and puts it back."""

import functools
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from attrs import define

from clmlc.frontends.pytorch import variables

State = dict[str, Any]
"""Each value that a module holds or that its code names, by its path from `self`."""

_CONTAINERS = (dict, list, set, deque)
_RECORDS = (torch.nn.Module, types.SimpleNamespace)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_WRAPPERS = {
    types.FunctionType: ("__defaults__", "__kwdefaults__", "__dict__"),
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}
_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"training"}
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device)


def _is_own(kind: type) -> bool:
    return variables.is_own(kind.__module__)


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, type):
        data = {
            n: x for n, x in vars(value).items() if not hasattr(x, "__get__") and n[-2:] != "__"
        }
        return data if _is_own(value) else {}
    if isinstance(value, types.FunctionType):
        return variables.variables_of(value)
    if isinstance(value, torch.Tensor) or not (isinstance(value, _RECORDS) or _is_own(type(value))):
        return {}
    members = (vars(kind).items() for kind in type(value).__mro__ if "__slots__" in vars(kind))
    slots = [n for items in members for n, x in items if isinstance(x, types.MemberDescriptorType)]
    filled = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **filled}


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    attributes = _attributes(value)
    if isinstance(value, torch.nn.Module):
        for name in _REGISTRIES:
            attributes.update(attributes[name].items())
        attributes = {name: x for name, x in attributes.items() if name not in _BOOKKEEPING}
        hooks = [hook for name in _HOOKS for hook in vars(value)[name].values()]
        attributes |= {f"<hook {position}>": hook for position, hook in enumerate(hooks)}
    kinds = value.__mro__[1:] if isinstance(value, type) else type(value).__mro__
    attributes |= {f"<{kind.__qualname__}>": kind for kind in kinds if _is_own(kind)}
    attributes |= {name: getattr(value, name) for name in _WRAPPERS.get(type(value), ())}
    yield from ((f".{name}", part) for name, part in attributes.items())
    yield from _items(value)


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, (*_CONTAINERS, tuple)):
        yield from ((f"[{position}]", part) for position, part in enumerate(value))


@define(eq=False)
class Slot:
    """An attribute or an item, and what it holds."""

    value: Any
    step: str
    owner: "Slot | None" = None

    @property
    def steps(self) -> list[str]:
        return [*(self.owner.steps if self.owner else ()), self.step]

    @property
    def is_held(self) -> bool:
        """Whether attributes and items of plain objects alone lead to it, and no code."""
        owner = self.owner
        return not owner or (not isinstance(owner.value, (type, set, *_WRAPPERS)) and owner.is_held)

    def put(self, value: Any) -> None:
        """Goes past `__setattr__`, in which modules check kinds, and export takes notes."""
        assert self.owner
        self.value, holder, name = value, self.owner.value, self.step[1:]
        if self.step.startswith("."):
            is_module = isinstance(holder, torch.nn.Module)
            tables = [vars(holder)[n] for n in _REGISTRIES if is_module and name in vars(holder)[n]]
            if tables:
                tables[0][name] = value
            else:
                object.__setattr__(holder, name, value)
            return
        keys = holder if isinstance(holder, dict) else range(len(holder))
        key = next(key for key in keys if f"[{key!r}]" == self.step)
        if isinstance(holder, tuple):
            items = (*holder[:key], value, *holder[key + 1 :])
            self.owner.put(getattr(holder, "_make", type(holder))(items))
        else:
            holder[key] = value


def slots_of(module: Any) -> dict[str, Slot]:
    slots: dict[str, Slot] = {}
    seen: set[int] = set()
    pending = deque([("self", Slot(module, "self"))])
    # A method counts once some code names it, so those that train or load a model do not.
    named = {"forward", "__call__", "__getitem__", "__next__"}
    methods: dict[str, list[tuple[str, Slot]]] = defaultdict(list)
    while pending:
        path, slot = pending.popleft()
        slots[path], value = slot, slot.value
        # To change a tuple is to replace it, under each of its names.
        if not isinstance(value, _PLAIN) and (isinstance(value, tuple) or id(value) not in seen):
            parts = _parts(value) if id(value) not in seen else _items(value)
            seen.add(id(value))
            pending.extend((path + step, Slot(part, step, slot)) for step, part in parts)
            if isinstance(value, types.FunctionType):
                named |= variables.names_in(value)
            elif isinstance(value, type) and _is_own(value):
                for name, member in vars(value).items():
                    if type(member) in _WRAPPERS:
                        methods[name].append((f"{path}.{name}", Slot(member, f".{name}", slot)))
        if not pending:
            pending.extend(x for name in sorted(named & {*methods}) for x in methods.pop(name))
    return slots


def state_of(module: Any) -> State:
    return {path: slot.value for path, slot in slots_of(module).items()}


def tensors_in(state: Mapping[str, Any]) -> State:
    return {path: x for path, x in state.items() if isinstance(x, torch.Tensor)}


def weights_of(module: Any, path: str = "self") -> dict[str, Any]:
    return {
        f"{path}.{name}": tensor
        for named in (module.named_parameters, module.named_buffers)
        for name, tensor in named(remove_duplicate=False)
    }


def version(tensor: Any) -> int | None:
    """Counts the changes in place, also through views."""
    return None if tensor.is_inference() else int(tensor._version)


def summary(value: Any) -> object:
    """Of a value that is no tensor. The parts of an object have paths of their own."""
    if type(value) is np.ndarray:
        return value.shape, value.dtype, hash(value.tobytes())
    return repr(value) if isinstance(value, _PLAIN) else type(value)


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    return [path for path in {**first, **second} if first.get(path) != second.get(path)]


@contextmanager
def preserved(module: Any, *others: Any) -> Iterator[None]:
    """`torch.export` leaves new attributes behind, and changes to objects and to some tensors."""
    values = list({id(value): value for value in state_of([module, *others]).values()}.values())
    values += [vars(m)[n] for m in values if isinstance(m, torch.nn.Module) for n in _REGISTRIES]
    weights = {id(tensor) for tensor in weights_of(module).values()}
    attributes = [(x, _attributes(x)) for x in values if not isinstance(x, _PLAIN)]
    items = [
        (x, [*x.items()] if isinstance(x, dict) else [*x])
        for x in values
        if isinstance(x, _CONTAINERS)
    ]
    arrays = [(x, x.copy()) for x in values if type(x) is np.ndarray and x.flags.writeable]
    # Export gives the module stand-ins for its weights, and for no other tensors.
    tensors = [
        (x, version(x), x.untyped_storage().clone())
        for x in values
        if type(x) is torch.Tensor and x.layout == torch.strided and id(x) not in weights
    ]
    imported = set(sys.modules)
    try:
        yield
    finally:
        for tensor, first, storage in tensors:
            if first is None or version(tensor) != first:
                tensor.untyped_storage().copy_(storage)
        for array, content in arrays:
            array[...] = content
        for owner, saved in attributes:
            _restore_attributes(owner, saved)
        for container, held in items:
            _restore_items(container, held + _registered(container, imported))


def _registered(container: Any, imported: set[str]) -> list[tuple[Any, Any]]:
    """What a first import put in a table must stay, since no later import puts it back."""
    items = container.items() if isinstance(container, dict) else ()
    homes = ((key, x, str(getattr(x, "__module__", ""))) for key, x in items if callable(x))
    return [(key, x) for key, x, home in homes if home in sys.modules and home not in imported]


def _restore_attributes(owner: Any, saved: Mapping[str, Any]) -> None:
    plain: Any = type if isinstance(owner, type) else object
    is_function = isinstance(owner, types.FunctionType)
    now = _attributes(owner)
    for name in now.keys() - saved.keys():
        (variables.delete if is_function else plain.__delattr__)(owner, name)
    for name, value in saved.items():
        if name not in now or now[name] is not value:
            (variables.assign if is_function else plain.__setattr__)(owner, name, value)


def _restore_items(container: Any, saved: list[Any]) -> None:
    is_dict = isinstance(container, dict)
    now = [*container.keys(), *container.values()] if is_dict else container
    before = [pair[side] for side in (0, 1) for pair in saved] if is_dict else saved
    if [*map(id, now)] != [*map(id, before)]:
        container.clear()
        if isinstance(container, list | deque):
            container.extend(saved)
        else:
            container.update(dict(saved) if is_dict else saved)
