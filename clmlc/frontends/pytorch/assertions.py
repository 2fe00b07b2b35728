"""A program's assertions on data, which become checks of the run."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from clmlc.errors import ModelError
from clmlc.frontends.pytorch import masks
from clmlc.frontends.pytorch.programs import op_type_of
from clmlc.graph import Node, constant, elementwise
from clmlc.ops.cast_and_select import cast
from clmlc.ops.guards import Guards
from clmlc.ops.movement import reshape

_ASSERTIONS = ("aten._assert_async", "aten._assert_scalar")
_ON_NUMBERS = {
    operator.add: "add", operator.sub: "subtract", operator.mul: "multiply",
    operator.neg: "negative", operator.mod: "floor_mod", operator.floordiv: "floor_divide",
    operator.eq: "equal", operator.ne: "not_equal", operator.lt: "less", operator.le: "less_equal",
    operator.gt: "greater", operator.ge: "greater_equal", operator.and_: "logical_and",
    operator.or_: "logical_or", torch.sym_not: "logical_not",
}  # fmt: skip


def is_assertion(call: Any) -> bool:
    return op_type_of(call.target) in _ASSERTIONS and not _is_of_storage(call.args[0])


def _is_of_storage(value: Any) -> bool:
    """Export asserts where in memory a view by a tensor's index starts. The index has a check."""
    if not isinstance(value, torch.fx.Node) or isinstance(value.meta.get("val"), torch.Tensor):
        return False
    is_offset = value.target is torch.ops.aten.sym_storage_offset.default
    return is_offset or any(map(_is_of_storage, value.all_input_nodes))


def tensors_behind(value: Any) -> Iterator[Any]:
    """The calls that make the tensors from which a condition is worked out in Python."""
    if isinstance(value, torch.fx.Node):
        if isinstance(value.meta.get("val"), torch.Tensor):
            yield value
        else:
            for source in value.all_input_nodes:
                yield from tensors_behind(source)


def guard(call: Any, resolve: Callable[[Any], Any], guards: Guards) -> None:
    def converted(value: Any) -> Node:
        if not isinstance(value, torch.fx.Node):
            return constant(value, "float32" if isinstance(value, float) else None)
        if isinstance(value.meta.get("val"), torch.Tensor):
            if not isinstance(tensor := resolve(value), Node):
                raise ModelError("Its condition is complex, or of a varying size.")
            return reshape(tensor, ())
        if value.target is torch.ops.aten._local_scalar_dense.default:
            return converted(value.args[0])
        if value.target is torch.ops.aten.sym_size.int:
            size = masks.size(resolve(value.args[0]), value.args[1])
            return size.node if isinstance(size, masks.Count) else constant(size)
        if value.target not in _ON_NUMBERS:
            raise ModelError(f"Its condition needs {value.target}, which is not supported.")
        operands = list(map(converted, value.args))
        if (
            value.target is operator.eq
            and not operands[0].type.is_float
            and masks.are_equal(*operands)
        ):
            return constant(True)
        kinds = {x.dtype if x.dtype == "bool" else x.type.is_float for x in operands}
        dtype = "bool" if kinds == {"bool"} else "float32" if True in kinds else "int64"
        return elementwise(_ON_NUMBERS[value.target], *(cast(x, dtype) for x in operands))

    text = f": {call.args[1]!r}" if call.args[1:] else ""
    guards.require(cast(converted(call.args[0]), "bool"), f"Its assertion does not hold{text}.")
