"""Fails a run in which float32, standing in for float64, would lose more than the last digits."""

import functools
from collections.abc import Sequence

import numpy as np

from clmlc.frontends.onnx.arithmetic import BROADCASTING
from clmlc.frontends.onnx.registry import OnnxNode
from clmlc.graph import Node, post_order
from clmlc.ops.elementwise import Cast, elementwise
from clmlc.ops.lengths import Padded

_WHOLE_LIMIT = 2**24
"""Below it, float32 holds every integer."""
_KEEP_WHOLE = {
    "Add", "Sub", "Sum", "Mul", "Pow", "Mod", "MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose",
    "ReduceSum", "ReduceProd", "ReduceSumSquare", "ReduceL1", "CumSum", "CumProd",
}  # fmt: skip
_MAY_GROW = _KEEP_WHOLE - {"Mod"} | {
    "Div", "Reciprocal", "Mean", "Exp", "Expm1", "Sinh", "Cosh", "Log1p", "Atanh", "ReduceMean",
    "ReduceL2", "ReduceLogSum",
}  # fmt: skip
_WITH_POLE = ("Div", "Reciprocal", "Log")
_REMEDY = "Kernels compute float64 in float32. Rescale that step, or compute it outside the model."
_PAST_INTEGERS = f"An integer reaches {_WHOLE_LIMIT:,}, where float32 has gaps. {_REMEDY}"


def check_doubles(node: OnnxNode, result: Padded) -> None:
    operands = [Padded.of(x).data for x in node.inputs if isinstance(x, Node | Padded)]
    y, doubles = result.data, [x for x in operands if x.dtype == "float64"]
    if not (doubles or y.dtype == "float64") or node.state.is_static(y):
        return
    with node.guards.only_if(result.is_real()):
        if node.op_type in ("Cast", "CastLike"):
            _check_cast(node, operands[0], y)
        elif node.op_type in _KEEP_WHOLE and doubles and all(_is_whole(node, x) for x in doubles):
            for x in (y, *filter(node.state.is_static, doubles)):
                _check_whole(node, x)
        elif doubles:
            _check_range(node, doubles, y)


def _check_cast(node: OnnxNode, x: Node, y: Node) -> None:
    if "float64" in (x.dtype, y.dtype) and ("int" in x.dtype or "int" in y.dtype):
        _check_whole(node, x if x.dtype == "float64" else y)


def _check_whole(node: OnnxNode, x: Node) -> None:
    node.guards.require(elementwise("less", elementwise("abs", x), _WHOLE_LIMIT), _PAST_INTEGERS)


def _check_range(node: OnnxNode, operands: Sequence[Node], y: Node) -> None:
    """Infinities and NaNs that float64 would also give pass, where the op shows which they are."""
    last, has_pole = operands[-1], node.op_type in _WITH_POLE
    if has_pole and not (isinstance(last.op, Cast) or node.state.is_static(last)):
        problem = f"Its operand is 0, or too small for float32. {_REMEDY}"
        node.guards.require(elementwise("not_equal", last, 0), problem)
    if node.op_type in _MAY_GROW and not _cannot_grow(node, last):
        excuses = [elementwise("equal", last, 0)] if has_pole else []
        if node.op_type in (*BROADCASTING, "Pow", "Reciprocal"):
            excuses += [elementwise("logical_not", _is_finite(x)) for x in operands]
        holds = functools.reduce(
            functools.partial(elementwise, "logical_or"), excuses, _is_finite(y)
        )
        node.guards.require(holds, f"Its result is not finite in float32. {_REMEDY}")


def _is_finite(x: Node) -> Node:
    return elementwise("less", elementwise("abs", x), np.inf)


def _cannot_grow(node: OnnxNode, last: Node) -> bool:
    """The usual stray step, a scale or a shift by a constant, then costs no check."""
    if node.op_type not in ("Add", "Sub", "Mul", "Div") or not last.is_constant:
        return False
    low, high = {"Mul": (0, 1), "Div": (1, np.inf)}.get(node.op_type, (0, 1e30))
    return bool(((low <= abs(last.value)) & (abs(last.value) <= high)).all())


def _is_whole(node: OnnxNode, root: Node) -> bool:
    """Whether it is made of integers alone. In doubt it is, which only adds a check."""
    whole = node.state.whole_doubles
    for x in post_order([root], lambda x: x in whole or x.dtype != "float64"):
        if x.is_constant:
            whole[x] = bool((np.floor(x.value) == x.value).all())
        elif x.op.name in ("divide", "mean", "sqrt", "exp", "log"):
            whole[x] = False
        else:
            of_integers = all(whole.get(arg, "float" not in arg.dtype) for arg in x.args)
            whole[x] = of_integers or x.op.name in ("floor", "ceil", "round")
    return whole[root]
