"""The typed graph. `clmlc.ops` defines what its nodes compute; `clmlc.ir` builds it."""

from clmlc.arrays import Array
from clmlc.graph.core import (
    Constant,
    Elementwise,
    Input,
    Kind,
    Node,
    Op,
    Pointwise,
    Prologue,
    as_nodes,
    constant,
    elementwise,
    post_order,
)
from clmlc.graph.function import Function, State, Status
from clmlc.graph.groups import Group
from clmlc.graph.types import Index, Operand, Shape, TensorType

__all__ = [
    "Array",
    "Constant",
    "Elementwise",
    "Function",
    "Group",
    "Index",
    "Input",
    "Kind",
    "Node",
    "Op",
    "Operand",
    "Pointwise",
    "Prologue",
    "Shape",
    "State",
    "Status",
    "TensorType",
    "as_nodes",
    "constant",
    "elementwise",
    "post_order",
]
