"""Finds the tensors that share memory, be they real or export's stand-ins."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def _is_dense(tensor: Any) -> bool:
    """Whether it has elements, at strides that are known."""
    return (
        tensor.layout == torch.strided
        and not is_traceable_wrapper_subclass(tensor)
        and all(isinstance(extent, int) and extent for extent in tensor.shape)
    )


def _storage(tensor: Any) -> Hashable:
    storage = tensor.untyped_storage()
    return storage.device, storage._cdata if storage.device.type == "meta" else storage.data_ptr()


def place(tensor: Any) -> Hashable:
    """Equal for two names of the same elements."""
    if not _is_dense(tensor):
        return id(tensor)
    return _storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _addresses(tensor: Any) -> np.ndarray:
    """An array at the tensor's offsets from one fixed address. Its elements are never read."""
    size = tensor.element_size()
    layout = {
        "version": 3,
        "data": (size * tensor.storage_offset() + 64, True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(size * stride for stride in tensor.stride()),
    }
    return np.asarray(type("Layout", (), {"__array_interface__": layout})())


def _by_storage(tensors: Mapping[str, Any]) -> dict[Hashable, list[str]]:
    names = defaultdict(list)
    for name, tensor in tensors.items():
        if _is_dense(tensor):
            names[_storage(tensor)].append(name)
    return names


def on_shared_storage(tensors: Mapping[str, Any]) -> set[str]:
    return {name for names in _by_storage(tensors).values() if len(names) > 1 for name in names}


def sharing(tensors: Mapping[str, Any]) -> Callable[[Any], list[str]]:
    """Gives the names of those `tensors` that have an element in common with a given one."""
    by_storage = _by_storage(tensors)
    return lambda x: [
        name
        for name in (by_storage[_storage(x)] if _is_dense(x) else ())
        if np.shares_memory(_addresses(x), _addresses(tensors[name]))
    ]
