"""Converters for ops that read whole rows: reductions, softmax, running totals and sorting."""

import math

from clmlc.frontends.pytorch.registry import TorchNode, converts
from clmlc.graph import Node, elementwise
from clmlc.ops import movement, sorting
from clmlc.ops.cast_and_select import cast
from clmlc.ops.cumulative import cumulative
from clmlc.ops.layers import log_sum_exp
from clmlc.ops.reduction import arg_reduce, reduce, softmax

_REDUCTIONS = {"amax": "max", "amin": "min", "mean": "mean", "prod": "prod", "sum": "sum"}


def _axes(node: TorchNode) -> list[int] | None:
    """No axes mean all of them. A 0-d tensor may be given the axis 0."""
    dims = node.get("dim", [])
    return ([dims] if isinstance(dims, int) else list(dims) or None) if node[0].shape else None


def _reduce(function: str, node: TorchNode, x: Node) -> Node:
    return reduce(function, x, _axes(node), node.get("keepdim", False))


def _rows(x: Node) -> Node:
    return x if x.shape else movement.reshape(x, [1])


@converts(*_REDUCTIONS)
def _reduction(node: TorchNode) -> Node:
    return _reduce(_REDUCTIONS[node.name], node, node.promoted(0))


@converts("any", "all")
def _quantifier(node: TorchNode) -> Node:
    x = cast(node[0], "bool")
    return x if node.get("dim") == [] else _reduce("max" if node.name == "any" else "min", node, x)


@converts("argmax", "argmin")
def _position_of_extreme(node: TorchNode) -> Node:
    x = movement.reshape(node[0], [-1]) if _axes(node) is None else node[0]
    found = arg_reduce(node.name.removeprefix("arg"), x, node.get("dim", 0), False)
    return movement.reshape(found, node.shape)


@converts("max", "min")
def _extreme(node: TorchNode) -> Node | list[Node]:
    if "other" in node.arguments:
        return elementwise(f"{node.name}imum", node.promoted(0), node.promoted(1))
    extreme = _reduce(node.name, node, node[0])
    return [extreme, _position_of_extreme(node)] if "dim" in node.arguments else extreme


@converts("var", "var_mean")
def _variance(node: TorchNode) -> list[Node]:
    x = node[0]
    mean = reduce("mean", x, _axes(node), keepdims=True)
    count = x.type.size // max(mean.type.size, 1)
    freedom = count - node.get("correction", node.get("unbiased", 1))
    spread = _reduce("mean", node, (deviation := x - mean) * deviation)
    if freedom != count:
        spread *= count / freedom if freedom > 0 else math.inf
    return [spread, movement.reshape(mean, node.shape)]


@converts("linalg_vector_norm")
def _vector_norm(node: TorchNode) -> Node:
    x, order = node.promoted(0), node["ord"]
    if order == 2:
        return elementwise("sqrt", _reduce("sum", node, x * x))
    if order == 0:
        return _reduce("sum", node, cast(elementwise("not_equal", x, 0), x.dtype))
    sizes = elementwise("abs", x)
    if math.isinf(order):
        return _reduce("max" if order > 0 else "min", node, sizes)
    return elementwise("power", _reduce("sum", node, elementwise("power", sizes, order)), 1 / order)


@converts("_cdist_forward")
def _distances(node: TorchNode) -> Node:
    gaps = movement.unsqueeze(node[0], [-2]) - movement.unsqueeze(node[1], [-3])
    arguments = {"self": gaps, "ord": node["p"], "dim": -1}
    return _vector_norm(TorchNode(node.op_type, arguments, node.result, {}, node.guards))


@converts("logsumexp")
def _log_sum_exp(node: TorchNode) -> Node:
    return log_sum_exp(node.promoted(0), _axes(node), node["keepdim"])


@converts("_softmax", "_log_softmax")
def _softmax(node: TorchNode) -> Node:
    return movement.reshape(softmax(_rows(node[0]), node["dim"], "log" in node.name), node.shape)


@converts("cumsum", "cumprod")
def _running_total(node: TorchNode) -> Node:
    totals = cumulative(node.name.removeprefix("cum"), _rows(node.promoted(0)), node["dim"])
    return movement.reshape(totals, node.shape)


@converts("sort", "topk")
def _sort(node: TorchNode) -> list[Node]:
    x, axis = _rows(node[0]), node["dim"]
    largest = node["largest" if node.name == "topk" else "descending"]
    results = sorting.top_k(x, node.get("k", x.shape[axis]), axis, largest)
    return [movement.reshape(result, node.shape) for result in results]
