"""`x[t]` and `x[t] = y` for a 0-d tensor `t`, such as a position that is state.

Export makes a Python number of such an index. Here it stays a tensor.
"""

from typing import Any

import torch

from clmlc.frontends.pytorch.registry import Converter, TorchNode
from clmlc.graph import Node
from clmlc.ops import gather, scatter
from clmlc.ops.movement import move_axis, reshape, unsqueeze

_BASIC = (int, slice, type(None), type(...))


def _is_scalar(item: Any) -> bool:
    is_tensor = isinstance(item, torch.Tensor)
    return is_tensor and not item.ndim and item.dtype in (torch.int32, torch.int64)


def selected(x: Any, index: Any) -> tuple[Any, Any]:
    """A view and an index for `x[index]`, with no 0-d tensor left. Export cannot write by one."""
    items = index if isinstance(index, tuple) else (index,)
    others = [item for item in items if not _is_scalar(item)]
    if len(others) == len(items) or any(type(item) not in _BASIC for item in others):
        return x, index
    at = next(position for position, item in enumerate(items) if _is_scalar(item))
    before, after = ([i for i in part if i is not None] for part in (items[:at], items[at:]))
    axis = -len(after) if any(item is ... for item in before) else len(before)
    return selected(x.select(axis, items[at].item()), items[:at] + items[at + 1 :])


def is_index(call: Any) -> bool:
    """Whether it makes a number of a tensor, only to index with."""
    if call.target is not torch.ops.aten._local_scalar_dense.default:
        return False
    tensors = [user for user in call.users if isinstance(user.meta.get("val"), torch.Tensor)]
    return bool(tensors) and all(user.target in _CONVERTERS for user in tensors)


def converter_of(call: Any) -> Converter | None:
    index = call.args[-1] if call.target in _CONVERTERS else None
    return (
        _CONVERTERS[call.target] if isinstance(index, torch.fx.Node) and is_index(index) else None
    )


def _index(node: TorchNode) -> Node:
    return reshape(node.guards.indices(node["index"], node[0].shape[node["dim"]]), ())


def _select(node: TorchNode) -> Node:
    return gather.take(node[0], _index(node), node["dim"])


def _select_scatter(node: TorchNode) -> Node:
    rows, row = move_axis(node[0], node["dim"], 0), unsqueeze(node.promoted("src"), [0])
    written = scatter.scatter_nd(rows, reshape(_index(node), (1, 1)), row)
    return move_axis(written, 0, node["dim"])


_CONVERTERS: dict[Any, Converter] = {
    torch.ops.aten.select.int: _select,
    torch.ops.aten.select_scatter.default: _select_scatter,
}
