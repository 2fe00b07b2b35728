"""Restates an imported ONNX graph with its channels last, as TFLite models have them."""

from attrs import evolve

from clmlc.graph import Kind
from clmlc.graph.rewriting import rewrite
from clmlc.ops.movement import Concatenate, Transpose, reshape, transpose
from clmlc.ops.reduction import Reduce
from clmlc.ops.window import WindowOp

_LAST, _FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def with_channels_last(function):
    return rewrite(function, _moved)


def _is_moved(node):
    return isinstance(node.op, Transpose) and node.op.axes == _FIRST


def _last(node):
    if _is_moved(node):
        return node.args[0]
    return transpose(reshape(node, (1,) * (4 - node.type.rank) + node.shape), _LAST)


def _moved(node, uses):
    op = node.op
    if node.type.rank != 4:
        return None
    if isinstance(op, WindowOp):
        result = evolve(op, channels_last=True)(_last(node.args[0]), *node.args[1:])
    elif not any(map(_is_moved, node.args)):
        return None
    elif op.kind is Kind.ELEMENTWISE:
        result = op(*map(_last, node.args))
    elif isinstance(op, Concatenate):
        result = evolve(op, axis=_FIRST[op.axis])(*map(_last, node.args))
    elif isinstance(op, Reduce):
        result = evolve(op, axes=tuple(sorted(_FIRST[a] for a in op.axes)))(_last(node.args[0]))
    else:
        return None
    result.name, result.origins = f"{node.name}/last", node.origins
    return transpose(result, _FIRST)
